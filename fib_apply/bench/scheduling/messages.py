"""What the driver and a worker say to each other. A worker never sees the dataset's folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.data import Definition, Solution, Trace, Workload


@dataclass(frozen=True)
class Hello:
    device: str
    gpus: int
    rocm: bool
    memory_gib: int = 0


@dataclass(frozen=True)
class DefinitionBundle:
    """All that a dataset holds on one definition. The answer is a `JobList`."""

    definition: Definition
    workloads: Sequence[tuple[Workload, str | None]]  # each with why it is not runnable
    solutions: Sequence[Solution]
    counts: bytes
    least_rows: int = 0  # if given, ladders reach down to it, for smaller calls that are to come


@dataclass(frozen=True)
class Fetch:
    """Asks for a blob. The answer is its bytes, or the error of reading them."""

    path: str


@dataclass(frozen=True)
class Label:
    """One job: a solution, for one definition, called in one way."""

    definition: str
    form: str
    solution: str
    baseline: str

    def against_reference(self) -> "Label":
        return replace(self, form="reference", baseline="the reference")

    def __str__(self) -> str:
        return f"{self.solution} on {self.definition} ({self.form})"


@dataclass(frozen=True)
class Ticket:
    label: Label
    job: bytes  # pickled, so that the driver needs no torch
    shipped: bool
    points: int = 0


@dataclass(frozen=True)
class JobList:
    tickets: Sequence[Ticket]
    notes: Sequence[str]
    kernels: Sequence[str] = ()  # the names of all the shipped ones


@dataclass
class Order:
    """Do what is left of a job. The three after `history` say what has ended earlier workers."""

    job: bytes
    config: BenchmarkConfig
    history: Sequence[Trace]  # of this solution; whichever are current need no repeating
    excluded: list[Mapping[str, int]] = field(default_factory=list)  # configurations
    abandoned: list[int] = field(default_factory=list)  # points, whether or not they got a trace
    uncapturable: list[str] = field(default_factory=list)  # sides
    ahead: Sequence[bytes] = ()  # a shipped kernel's job itself, then those to compile meanwhile


@dataclass(frozen=True)
class Attempt:
    """Says what is about to run, and so what to do if the worker dies of it."""

    blames: Sequence[Trace] = ()  # the traces to record, if a solution's code is running
    point: int | None = None  # the point to abandon
    capturing: str = ""  # the side not to capture again
    untrusted: bool = False  # a dataset's reference is running

    @property
    def limited(self) -> bool:
        """In time. Other steps are not, since a host may compile for many minutes."""
        return bool(self.blames) or self.untrusted


@dataclass(frozen=True)
class Progress:
    done: float  # the share of this job


@dataclass(frozen=True)
class Outcome:
    """A job's last message. Ratios are the baseline's time over the best configuration's."""

    sizes: int = 0
    eager_wins: int = 0
    captured_wins: int = 0
    device_ratios: Sequence[float] = ()
    host_ratios: Sequence[float] = ()
    remark: str = ""
    worker_spent: bool = False  # after a device error, a process can run nothing more
    failures: int = 0
    by_reference: bool = False  # the host could not run the job, and the reference stood in


@dataclass(frozen=True)
class Death:
    """Stands for the answer of a worker that will give none."""

    cause: str
    timed_out: bool = False
