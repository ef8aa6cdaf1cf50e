"""The second stage of `fib-apply tune`: measuring what the command called."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.workers import Worker, local_workers
from fib_apply.data import TraceSet
from fib_apply.errors import UserError
from fib_apply.report import terminal
from fib_apply.report.traced import traced_calls
from fib_apply.tuning import pruning, saving
from fib_apply.tuning.traced_run import TracedRun

MOST_SHARED_WEIGHTS = 1 << 30  # of an op whose checks fit in one worker's share of the memory


@contextlib.contextmanager
def ready_workers() -> Iterator[list[Worker]]:
    """They hold no GPU memory until they are given work."""
    with tempfile.TemporaryDirectory() as locks, contextlib.ExitStack() as stack:
        yield local_workers(stack, locks)


def measure(
    root: Path, run: TracedRun, workers: Sequence[Worker]
) -> tuple[dict[str, saving.Saving], list[saving.StepSaving]]:
    dataset, began = TraceSet.from_path(root), datetime.now(timezone.utc).isoformat()
    traced = [*traced_calls(dataset, run.counts)]
    pruning.drop_workloads(dataset, traced, run.earlier)
    config = BenchmarkConfig(definitions=sorted({name for name, _ in run.counts}))
    # A dataset's own code cannot be relied on to give way, and a check of it must not be paused.
    large = any(each.call.op.weight_elements > MOST_SHARED_WEIGHTS for each in traced)
    if large or any(dataset.solutions.get(name) for name, _ in run.counts):
        workers = ()
    results = terminal.run_and_report(root, config, resume=True, workers=workers)
    if not any(outcome.sizes for _, outcome in results):
        raise UserError("no solution passed on the traced calls, or none could be measured")
    pruning.drop_evidence(dataset, traced, began)
    table = saving.table_of(root)
    return saving.estimate(table, traced), saving.estimate_steps(table, run.steps)
