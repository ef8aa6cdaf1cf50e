"""A job: which solution to measure, against what, and at which sizes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from fib_apply.adapters.base import Form
from fib_apply.bench.scheduling.messages import Label
from fib_apply.data import Definition, Solution, Workload
from fib_apply.evidence.records import REFERENCE, baseline_of, reference_op
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case, Size


class Point(NamedTuple):
    workload: Workload
    case: Case = Case(1)
    capacity: int = 0
    calls: int = 0


@dataclasses.dataclass(frozen=True)
class Job:
    """Through an adapter, against its host. A shipped kernel's form may be REFERENCE."""

    definition: Definition
    agrees: bool  # whether the definition's reference is this op's maths
    op: Op
    form: Form
    points: Sequence[Point]
    name: str
    solution: Solution | None  # None for a shipped kernel
    as_given: Sequence[Point] = ()  # for a `ReferenceJob`, should stock turn out not to run

    @property
    def label(self) -> Label:
        form = " ".join([self.form.backend, *self.form.flags])
        return Label(self.definition.name, form, self.name, baseline_of(self.form))

    @property
    def constants(self) -> dict[str, Any]:
        return self.op.constants

    def size(self, point: Point) -> Size:
        return self.op.size(point.case)


@dataclasses.dataclass(frozen=True)
class ReferenceJob:
    """Against the definition's reference, on its workloads as they are."""

    definition: Definition
    points: Sequence[Point]
    solution: Solution
    form = REFERENCE

    @property
    def label(self) -> Label:
        return Label(self.definition.name, REFERENCE.backend, self.solution.name, "the reference")

    @property
    def constants(self) -> dict[str, Any]:
        return reference_op(self.definition)

    def size(self, point: Point) -> Size:
        return Size(1)
