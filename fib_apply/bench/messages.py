"""What the driver and its worker say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fib_apply.data import Definition, Trace


@dataclass(frozen=True)
class Request:
    root: Path
    definitions: Sequence[str] = ()  # all, if empty
    solutions: Sequence[str] = ()
    warmup_runs: int = 10
    iterations: int = 50
    num_trials: int = 3
    timeout_seconds: float = 300


@dataclass(frozen=True)
class Label:
    """One job: a solution, for one definition, called in one way."""

    definition: str
    form: str
    solution: str


@dataclass(frozen=True)
class Plan:
    device: str
    jobs: Sequence[Label]
    definitions: Sequence[Definition]  # shipped ones that the dataset lacks
    notes: Sequence[str]


@dataclass(frozen=True)
class Order:
    job: int
    excluded: Sequence[Mapping[str, int]]  # configurations that have killed a worker


@dataclass(frozen=True)
class Attempt:
    """A solution's code is about to run. The trace is what to record if the worker dies of it."""

    blame: Trace | None  # None once only flashinfer's code and ours is running


@dataclass(frozen=True)
class Progress:
    done: float  # the share of this job


@dataclass(frozen=True)
class Outcome:
    """A job's last message. Ratios are flashinfer's time over the best configuration's."""

    sizes: int = 0
    eager_wins: int = 0
    captured_wins: int = 0
    device_ratios: Sequence[float] = ()
    host_ratios: Sequence[float] = ()
    remark: str = ""
    worker_spent: bool = False  # after a device error, a process can run nothing more
