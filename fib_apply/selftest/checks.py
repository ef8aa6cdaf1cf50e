"""What a worker does for the selftest. Each function is given `send`, and returns a result."""

import traceback
from collections.abc import Callable
from typing import Any

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.sweep import Sweep
from fib_apply.bench.harness.through_adapter import load_host
from fib_apply.bench.scheduling.jobs import Job, Point
from fib_apply.bench.scheduling.messages import Attempt, Order
from fib_apply.data import Definition, Trace, Workload
from fib_apply.evidence.records import optional_host
from fib_apply.log import summarise
from fib_apply.selftest.lanes import harness_of
from fib_apply.selftest.problems import OpProblem
from fib_apply.selftest.results import TOO_LARGE, Result, failure_in

Send = Callable[[Any], None]


def check(problem: OpProblem, number: int, send: Send) -> Result:
    """All of `run`'s checks of one configuration: eagerly, on edge cases, and in a graph."""
    op, form, case, kernel = problem
    load_host(optional_host(form))
    failures: list[Trace] = []

    def hear(message: Any) -> None:
        (failures.append if isinstance(message, Trace) else send)(message)

    point = Point(Workload(uuid="selftest", axes=op.axes(case), inputs={}), case)
    job = Job(Definition.model_validate(op.definition()), False, op, form, [point], kernel, None)
    sweep = _Untimed(job, Order(b"", BenchmarkConfig(num_trials=1), ()), hear)
    sweep.number = number
    remark = sweep.run().remark
    if failures:
        detail = failure_in(failures[0])
        excused = number and TOO_LARGE in detail
        return Result(status="unchecked" if excused else "failed", detail=detail)
    return Result(status="passed" if sweep.finished else "unchecked", detail=remark)


def concurrently(function: Callable[[OpProblem], None], problem: OpProblem, send: Send) -> Result:
    load_host(optional_host(problem.form))
    try:
        harness_of(problem).stock[0]()  # for which a host may compile
        timing.synchronize()
    except Exception as error:
        return Result(status="unchecked", detail=f"not measured: {summarise(error)}")
    send(Attempt(untrusted=True))
    try:
        function(problem)
    except Exception as error:
        return Result(status="failed", detail=f"{summarise(error)}\n{traceback.format_exc()}")
    return Result(status="passed")


class _Untimed(Sweep):
    number, finished = 0, False

    def _candidates(self) -> list[Any]:
        return [super()._candidates()[self.number]]

    def _time(self) -> None:
        self.finished = True
