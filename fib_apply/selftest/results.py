"""The selftest's tasks, and the journal of their results, from which it resumes."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic

from fib_apply.bench.scheduling.messages import DefinitionBundle, Ticket
from fib_apply.data import Trace, files

STAGES = ADAPTERS, KERNELS, CONCURRENCY, SHAPES = "adapters", "kernels", "concurrency", "shapes"
ABSENT, REFERENCE = "not installed", "the reference"
TOO_LARGE = "OutOfResources"  # some configurations are expected not to fit some ops


class Result(pydantic.BaseModel):
    name: str = ""  # its task's
    # "begun" is followed by another line, unless the run was killed or the machine went down.
    status: Literal["passed", "failed", "unchecked", "begun", "stopped"]
    detail: str = ""  # the first line says it all
    alone: bool = False  # whether it had its GPU to itself
    rough: bool = False  # whether others may have used it during a timing
    doubtful: bool = False  # a neighbour on that GPU may be the cause
    seconds: float = 0.0
    baseline: str = ""
    ratios: list[float] = []  # at each size, the baseline's GPU time over ours
    wins: int = 0  # sizes at which apply would substitute it, eagerly or in a graph


@dataclass(frozen=True)
class Task:
    stage: str
    subject: str
    work: bytes | Ticket | None  # a pickled function of `send`, or a job of `run`
    obstacle: str = ""  # why there is no work
    excluded: Sequence[dict[str, int]] = ()  # from a job's search
    kernel: str = ""

    @property
    def name(self) -> str:
        return f"{self.stage}/{self.subject}"


@dataclass(frozen=True)
class HostPlan:
    """One host's part of the selftest."""

    tasks: Sequence[Task]
    facts: dict[str, str]  # versions, and the GPU
    bundles: Sequence[DefinitionBundle] = ()  # the standard shapes that its jobs measure


class ResultFile:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.latest: dict[str, Result] = {}
        for _, line in files.read_lines(path) if path.exists() else ():
            with contextlib.suppress(ValueError):  # a kill may tear the last line
                result = Result.model_validate_json(line)
                self.latest[result.name] = result

    def add(self, result: Result) -> None:
        with self._lock:
            files.append_lines(self._path, [result.model_dump_json(exclude_defaults=True).encode()])
            self.latest[result.name] = result

    def final(self, task: Task) -> Result | None:
        result = self.latest.get(task.name)
        unsettled = not result or result.doubtful or result.status in ("begun", "stopped")
        return None if unsettled else result


def failure_in(trace: Trace) -> str:
    """Without its advice on replaying, which needs a dataset that holds the workload."""
    assert trace.evaluation and trace.evaluation.fib_apply
    log = trace.evaluation.log.partition("\nReplay it")[0]
    config = trace.evaluation.fib_apply.get("config")
    return f"{trace.evaluation.status.value}: {log}\nConfiguration: {config}"
