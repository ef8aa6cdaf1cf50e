"""Builds the solutions that a call of `apply` has chosen, and holds them to its fallback."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fib_apply import builders, ranks
from fib_apply.adapters.base import Region, Serve
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.data import Definition
from fib_apply.dispatch import building, verifying
from fib_apply.dispatch.probation import Checks, Probation, Values
from fib_apply.dispatch.safeguards import Safeguards
from fib_apply.dispatch.saved_call import MOST_BYTES
from fib_apply.errors import Priority
from fib_apply.evidence.entry import Entry
from fib_apply.evidence.failures import switch_off


class Trial(Probation):
    def __init__(
        self,
        definition: Definition,
        entries: Sequence[Entry | None],
        device: int,
        checks: Callable[[Candidate], Checks],
        safeguards: Safeguards,
        baseline: str,
        choose_again: Callable[[], None],
    ) -> None:
        self._definition, self._safeguards = definition, safeguards
        self._baseline, self._choose_again = baseline, choose_again
        self._entries = {each.candidate: each for each in entries if each}
        choice = Choice(*(each.candidate if each else None for each in entries))
        super().__init__(definition.name, choice, device, checks, safeguards.period)

    def prepare(self, candidate: Candidate, values: Values) -> Serve:
        return serve_of(self._entries[candidate], values, wait=False)

    def judge(self, candidate: Candidate) -> verifying.Judge:
        """A function in plain torch rounds more often than the kernel that an op's rule is for."""
        entry = self._entries[candidate]
        given = {name: x for each in entry.everything for name, x in each.tolerances.items()}
        general, op = verifying.by_definition(self._definition, given), entry.op
        return lambda *pair: general(*pair) and (verifying.by_op(op) if op else general)(*pair)

    def raised(self, candidate: Candidate, error: Exception) -> None:
        switch_off(candidate, error)
        self._choose_again()

    def differed(self, candidate: Candidate, fault: str, values: Values) -> None:
        name = self._definition.name
        self._safeguards.bar(
            candidate, self._baseline, name, fault, lambda to: to.collect(name, values, {})
        )
        self._choose_again()

    def written(self, values: Values) -> list[Region]:
        """Inputs count too: a fallback may change one that a solution spares."""
        inputs = dict(zip(self._definition.inputs, values, strict=False))
        regions: list[Region] = [(each, ...) for each in values[len(inputs) :]]
        op = next(filter(None, (each.op for each in self._entries.values())), None)
        if op:  # whose names for the inputs may not be the definition's
            inputs = dict(zip(op.definition()["inputs"], inputs.values(), strict=False))
            regions += op.written(inputs)
        others = (x for name, x in inputs.items() if not (op and name in op.overwrites))
        return regions + [
            (x, ...) for x in others if isinstance(x, Tensor) and x.nbytes <= MOST_BYTES
        ]


def serve_of(entry: Entry, values: Values, wait: bool) -> Serve:
    """Takes the inputs, and perhaps the destinations, and returns what `apply` does."""
    count = len(entry.definition.inputs)
    function = entry.build(values[:count], wait)

    def serve(*values: Any) -> Any:
        if len(values) == count:
            results = function(*values)
            return results[0] if len(results) == 1 else results or None
        builders.fill(function, values[:count], values[count:])
        return None

    return serve


def draws(definition: Definition, entry: Entry) -> bool:
    """Then no two calls agree."""
    tokens = all(str(spec.dtype).startswith("int") for spec in definition.outputs.values())
    return entry.op.draws if entry.op else tokens and definition.op_type == "sampling"


def build_ahead(winners: Sequence[Entry], inputs: Values, device: int) -> None:
    """Begin their builds, for inputs like these. Among several ranks, wait for them now."""
    ops = {each.candidate: each.op for each in winners}

    def launches(candidate: Candidate, found: Callable[..., None]) -> None:
        from fib_apply.candidates.by_name import launches_of  # which imports Triton

        op = ops[candidate]
        assert op
        found(launches_of(candidate, op, inputs)[0])

    wait = ranks.several() or any(op and op.draws for op in ops.values())
    builds = building.start(ops, launches, device, Priority.ASKED if wait else Priority.LIKELY)
    ranks.wait(builds if wait else [])
