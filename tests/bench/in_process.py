"""Jobs of one workload that run in this process, where a test can change what they meet."""

from fib_apply.adapters.base import adapters
from fib_apply.bench import BenchmarkConfig
from fib_apply.bench.harness.solution_run import SolutionRun
from fib_apply.bench.harness.sweep import Sweep
from fib_apply.bench.scheduling.jobs import Job, Point
from fib_apply.bench.scheduling.messages import Order
from fib_apply.data import Definition, Trace, Workload
from tests.bench.datasets import QUICKLY


def job_of(op, case, own=None):
    """Through the op's usual adapter. Without a solution, it is the shipped norm's."""
    form = next(each for each in adapters().values() if each.serves(op)).usual_forms()[0]
    points = [Point(Workload(uuid="w", axes=op.axes(case), inputs={}), case)]
    name = own.name if own else "fib_apply.rmsnorm"
    return Job(Definition(**op.definition()), True, op, form, points, name, own)


def run(job, history=(), **settings):
    """The outcome, and the new traces."""
    order, sent = Order(b"", BenchmarkConfig(**QUICKLY | settings), history), []
    arguments = job, order, sent.append
    outcome = (SolutionRun(*arguments, None) if job.solution else Sweep(*arguments)).run()
    return outcome, [each for each in sent if isinstance(each, Trace)]
