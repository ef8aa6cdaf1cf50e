"""The first stage of `fib-apply tune`. It needs no torch, so the command starts at once."""

import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fib_apply import settings
from fib_apply.bench.scheduling.workers import child_environment
from fib_apply.data import TraceSet
from fib_apply.data.counts import Counts
from fib_apply.data.trace_set import counts_of, recover
from fib_apply.errors import UserError
from fib_apply.tracing import steps
from fib_apply.tuning import command


class TracedRun(NamedTuple):
    earlier: Counts  # of the workloads that the dataset had before
    counts: Counts
    steps: list[steps.ReplayedStep]


def read_counts(root: Path) -> Counts:
    recover(root)  # a command that was killed may have written nothing itself
    return counts_of(TraceSet.from_path(root)) if root.exists() else {}


def counts_since(before: Counts, root: Path) -> Counts:
    """The workloads that are new, or were called again."""
    added = {key: now - before.get(key, Counter()) for key, now in read_counts(root).items()}
    return {key: count for key, count in added.items() if count or key not in before}


def trace(root: Path, arguments: Sequence[str], seconds: float | None, is_users: bool) -> TracedRun:
    """`arguments` are those of `fib-apply`. A user's command may fail and still be measured."""
    earlier = read_counts(root)
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            settings.TRACING: "1",
            settings.DATASET_PATH: str(root),
            settings.STEPS: folder,
        }
        program = [sys.executable, "-m", "fib_apply", *arguments]
        status = command.run(program, child_environment(**variables), seconds)
        run = TracedRun(earlier, counts_since(earlier, root), [*steps.read(Path(folder))])
    if not is_users and status != 0:
        raise UserError("the model's calls did not finish. Without a GPU, add --cpu.")
    failure = f"the command ended with status {status}" if status else ""
    if not run.counts:
        raise UserError(f"{failure or 'the command ended'} before any call was traced")
    if failure:
        print(f"fib-apply: {failure}. The calls that it made are measured.", file=sys.stderr)
    return run
