"""A harness is one set of inputs, with the baseline's calls on them and a candidate's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.bench.checks.judging import Judge
from fib_apply.bench.harness.timing import Calls
from fib_apply.ops.sizes import Case

Tensors = dict[str, Tensor]


class NotRunnable(Exception):
    """The fault is the workload's or the reference's, and not the solution's."""


class Harness(ABC):
    baseline: str  # for messages
    # For timing, later calls differ from the first in their copies of the inputs, as layers do.
    stock: Calls
    ours: Calls = ()  # those of the one solution, if the harness was made for one
    destinations: Sequence[Tensor] = ()
    may_overwrite: Collection[str] = ()  # besides the inputs that the baseline overwrites
    may_return: Collection[str] = ()  # inputs that may be updated in place and returned
    primary = False  # whether a trace reports the errors that are found on it

    @abstractmethod
    def inputs(self) -> Tensors:
        """Every tensor that the first call reads."""

    @abstractmethod
    def results(self, returned: Any) -> Tensors:
        """All that a call wrote, given what it returned."""

    @abstractmethod
    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        """Raises Mismatch."""

    @abstractmethod
    def refill(self, seed: int) -> None:
        """Other values, at the same addresses."""

    def shorten(self, case: Case | None = None) -> None:  # noqa: B027
        """Change whatever lengths may change under a captured graph, by default to awkward ones."""

    def replays_well(self, replay: Callable[[], Any]) -> bool:
        return True

    def facts(self) -> dict[str, Any]:
        """For the evidence."""
        return {}


def default_device() -> torch.device:
    return hardware.torch_device(hardware.default_index())
