"""The two stages of `fib-apply tune`: tracing a command, and measuring what it called."""

import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from fib_apply import settings
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.workers import LocalWorker, child_environment
from fib_apply.data import TraceSet
from fib_apply.errors import UserError
from fib_apply.report import terminal
from fib_apply.report.traced import Counts, traced_calls
from fib_apply.tracing import steps
from fib_apply.tuning import command, pruning, saving


class TracedRun(NamedTuple):
    earlier: Counts  # of the workloads that the dataset had before
    counts: Counts
    steps: list[steps.Step]


def trace(root: Path, arguments: Sequence[str], seconds: float | None, is_users: bool) -> TracedRun:
    """`arguments` are those of `fib-apply`. A user's command may fail and still be measured."""
    earlier = saving.read_counts(root)
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            settings.TRACING: "1",
            settings.DATASET_PATH: str(root),
            settings.STEPS: folder,
        }
        program = [sys.executable, "-m", "fib_apply", *arguments]
        status = command.run(program, child_environment(**variables), seconds)
        run = TracedRun(earlier, saving.counts_since(earlier, root), [*steps.read(Path(folder))])
    if not is_users and status != 0:
        raise UserError("the model's calls did not finish. Without a GPU, add --cpu.")
    failure = f"the command ended with status {status}" if status else ""
    if not run.counts:
        raise UserError(f"{failure or 'the command ended'} before any call was traced")
    if failure:
        print(f"fib-apply: {failure}. The calls that it made are measured.", file=sys.stderr)
    return run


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
