"""Substitutes a shipped kernel whatever the evidence says, and counts the calls."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fib_apply import hardware
from fib_apply.adapters.base import Call, adapters
from fib_apply.api import Counts, stats
from fib_apply.apply.runtime import ApplyRuntime
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.dispatch import active
from fib_apply.dispatch.site import Choose


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
    declined: dict[str, int] = field(default_factory=dict)


class Forced(ApplyRuntime):
    """Apply as an application has it, with its checks and builds, but with a given choice."""

    def __init__(self, choose: Choose, dataset: str | None = None) -> None:
        super().__init__(dataset)
        self._choose = choose

    def __call__(self, call: Call) -> Choice:
        return self._choose(call)

    def rows_alike(self, call: Call) -> range:
        return range(call.size.rows, call.size.rows + 1)


def shipped(number: int = 0) -> Choose:
    """Chooses that configuration of this machine's search space, counting round if need be."""

    def choose(call: Call) -> Choice:
        from fib_apply.kernels.launch.catalog import kernels_for

        adapter = adapters().get(call.form.adapter)
        operands = adapter.kernel_operands(call.op) if adapter else ""
        for kernel in kernels_for(call.op, operands):
            space = kernel.space(hardware.identify(call.device).arch)
            candidate = Candidate(kernel.name, kernel.digest, space[number % len(space)])
            return Choice(candidate, candidate)
        return Choice()

    return choose


@contextlib.contextmanager
def choosing(choose: Choose, adapter: str = "") -> Iterator[Tally]:
    """Yields what afterwards holds the block's counts: of all calls, or of one adapter's."""

    def counts() -> Counts:
        none = Counts(hits=0, misses=0, declined={})
        return stats()["adapters"].get(adapter, none) if adapter else stats()

    before, tally = counts(), Tally()
    active.choosers.append(choose)
    active.refresh()
    try:
        yield tally
    finally:
        active.choosers.pop()
        active.refresh()
        after = counts()
        tally.hits = after["hits"] - before["hits"]
        tally.misses = after["misses"] - before["misses"]
        tally.declined = dict(Counter(after["declined"]) - Counter(before["declined"]))
