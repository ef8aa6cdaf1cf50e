"""A solution that may serve the calls of `apply`, with its measurements by their axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fib_apply import builders
from fib_apply.adapters.base import require
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition
from fib_apply.data.runnable import is_index
from fib_apply.evidence import ranges
from fib_apply.evidence.currency import Finding
from fib_apply.evidence.definitions import known_op
from fib_apply.evidence.records import Evidence
from fib_apply.ops.base import Op
from fib_apply.ops.rows import RowOp

Point = tuple[int, ...]
# The benchmark drops the pages that a call does not use, so their number says nothing.
_UNMEASURED_AXES = ("num_pages",)


class Entry:
    """A solution of the dataset's, or one configuration of a shipped kernel in one sweep."""

    def __init__(
        self, definition: Definition, candidate: Candidate, findings: Sequence[Finding]
    ) -> None:
        self.definition, self.candidate, self.first = definition, candidate, findings[0].evidence
        self.left_out = ""  # why a ban or the settings bar it, if they do
        # A graph may be replayed with other indices, and so with any smaller problem.
        self._indexed = any(is_index(name, spec) for name, spec in definition.inputs.items())
        axes, op = axes_of(definition), None if candidate.solution else self.op
        # For each axis, whether the time depends on it.
        self._counted = [not isinstance(op, RowOp) or axis == op.row_axis for axis in axes]
        self.measured: dict[Point, list[Evidence]] = {}
        for _, evidence, trace in findings:
            sizes = trace["workload"]["axes"]
            if all(axis in sizes for axis in axes):
                point = self._masked([sizes[axis] for axis in axes])
                self.measured.setdefault(point, []).append(evidence)
        self.everything = [each for cell in self.measured.values() for each in cell]

    @functools.cached_property
    def op(self) -> Op | None:
        """The op that the definition is, if it is one."""
        return known_op(self.first.op)

    def build(self, inputs: Sequence[Any], wait: bool) -> builders.Function:
        """For calls with inputs of these shapes. Without `wait`, it may raise `Building`."""
        if self.candidate.solution:
            self.candidate.require_reach(inputs)
            fields = {**self.definition.model_dump(), "fib_apply": {"op": self.first.op}}
            overwritten = {name for each in self.everything for name in each.overwrites}
            return builders.copying(self.candidate.function(fields, wait), fields, overwritten)
        from fib_apply.candidates.by_name import function_of  # which imports Triton

        assert self.op
        require(all(x.numel() for x in inputs if isinstance(x, Tensor)), "an input is empty")
        return function_of(self.candidate, self.op, inputs, wait)

    def support(self, point: Point, captured: bool) -> ranges.Support | None:
        """The nearest measurements on each side, and all smaller ones that a graph could meet."""
        point, up_to = self._masked(point), captured and self._indexed
        if point in self.measured and not up_to:
            return ranges.Support(self.measured[point], False)
        below = [each for each in self.measured if _within(each, point)]
        above = [each for each in self.measured if _within(point, each)]
        # Having failed anywhere, it is trusted only exactly where it passed.
        if not (below and above and all(each.device for each in self.everything)):
            return None
        points = {*(below if up_to else [max(below, key=_volume)]), min(above, key=_volume)}
        return ranges.Support([each for at in points for each in self.measured[at]], up_to)

    def _masked(self, point: Sequence[int]) -> Point:
        return tuple(size * counts for size, counts in zip(point, self._counted, strict=True))


def axes_of(definition: Definition) -> list[str]:
    """Those of a point."""
    return [axis for axis in definition.var_axes if axis not in _UNMEASURED_AXES]


def _within(smaller: Point, larger: Point) -> bool:
    return all(map(int.__le__, smaller, larger))


def _volume(point: Point) -> int:
    return math.prod(size + 1 for size in point)
