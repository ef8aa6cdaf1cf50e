"""The second stage of `fib-apply tune`: measuring what the command called."""

from datetime import datetime, timezone
from pathlib import Path

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.workers import LocalWorker
from fib_apply.data import TraceSet
from fib_apply.errors import UserError
from fib_apply.report import terminal
from fib_apply.report.traced import traced_calls
from fib_apply.tuning import pruning, saving
from fib_apply.tuning.traced_run import TracedRun


def measure(
    root: Path, run: TracedRun, worker: LocalWorker
) -> tuple[dict[str, saving.Saving], list[saving.StepSaving]]:
    dataset, began = TraceSet.from_path(root), datetime.now(timezone.utc).isoformat()
    traced = [*traced_calls(dataset, run.counts)]
    pruning.drop_workloads(dataset, traced, run.earlier)
    config = BenchmarkConfig(definitions=sorted({name for name, _ in run.counts}))
    results = terminal.run_and_report(root, config, resume=True, worker=worker)
    if not any(outcome.sizes for _, outcome in results):
        raise UserError("no solution passed on the traced calls, or none could be measured")
    pruning.drop_evidence(dataset, traced, began)
    table = saving.table_of(root)
    return saving.estimate(table, traced), saving.estimate_steps(table, run.steps)
