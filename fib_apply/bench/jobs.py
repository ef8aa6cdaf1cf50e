"""Turns a dataset into jobs: which solution to measure, how it is called, and at which sizes."""

import dataclasses
import importlib.util
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fib_apply import ops, settings
from fib_apply.adapters.base import Form, adapters
from fib_apply.bench.messages import Label, Request
from fib_apply.bench.references import bound_op
from fib_apply.data import Definition, SafetensorsInput, ScalarInput, Solution, TraceSet, Workload
from fib_apply.errors import UserError
from fib_apply.log import summarise
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case
from fib_apply.tracing import workloads
from fib_apply.tracing.workloads import Origin

MOST_TRACED = 32  # the most frequent workloads are measured; the ladder spans the others
# Interpreted kernels take about 30 ms a program.
SMALL_ROWS, SMALL_TOKENS = 16, 1024


class Point(NamedTuple):
    workload: Workload
    case: Case
    capacity: int = 0
    calls: int = 0


@dataclasses.dataclass(frozen=True)
class Job:
    definition: Definition
    agrees: bool  # whether the definition's reference is this op's maths
    op: Op
    form: Form
    points: Sequence[Point]
    name: str
    solution: Solution | None  # None for a shipped kernel

    @property
    def label(self) -> Label:
        return Label(
            self.definition.name, " ".join([self.form.backend, *self.form.flags]), self.name
        )


class Planner:
    def __init__(self, request: Request, small: bool) -> None:
        self.request, self.small = request, small
        self.dataset = TraceSet.from_path(request.root)
        self.notes = [str(problem) for problem in self.dataset.problems]
        self.borrowed: list[Definition] = []
        self._kernels: dict[str, Any] = {}
        if importlib.util.find_spec("triton"):
            from fib_apply.kernels.catalog import kernels

            self._kernels = kernels()
        else:
            self.notes.append("Triton is not installed, so the shipped kernels are left out")

    def jobs(self) -> list[Job]:
        dataset, request = self.dataset, self.request
        sources = dict.fromkeys(dataset.workloads, dataset)
        if not sources or set(request.definitions) - set(sources):
            shipped = TraceSet.from_path(settings.SHIPPED_DATASET)
            sources = dict.fromkeys(shipped.workloads, shipped) | sources
            if not request.definitions:
                self.notes.append("the dataset has no workloads, so the standard ones are measured")
        if unknown := set(request.definitions) - set(sources):
            raise UserError(f"{request.root} has no workloads for {', '.join(sorted(unknown))}")
        known = {*self._kernels, *(s.name for each in dataset.solutions.values() for s in each)}
        if unknown := set(request.solutions) - known:
            raise UserError(f"{request.root} has no solution named {', '.join(sorted(unknown))}")
        jobs = []
        for name in sorted(set(request.definitions) or sources):
            try:
                jobs += self._jobs_for(name, sources[name])
            except Exception as error:  # its reference is somebody's code
                self.notes.append(f"{name} is skipped: {summarise(error)}")
        return [job for job in jobs if job.name in request.solutions or not request.solutions]

    def _jobs_for(self, name: str, source: TraceSet) -> list[Job]:
        definition = self.dataset.definitions.get(name) or source.definitions.get(name)
        if definition is None:
            raise ValueError("its definition is absent")
        if name not in self.dataset.definitions:
            self.borrowed.append(definition)
        listed = [trace.workload for trace in source.workloads[name]]
        traced = (ops.from_constants(each.fib_apply["op"]) for each in listed if each.fib_apply)
        bound = bound_op(definition, dict.fromkeys(traced))
        groups: dict[tuple[Op, Form], list[Point]] = defaultdict(list)
        for op, form, point in self._points(definition, listed, source, bound):
            groups[op, form].append(point)

        jobs = []
        for (op, form), seen in groups.items():
            points = self._with_ladder(op, form, seen)
            solutions: dict[str, Solution | None]
            solutions = {each: None for each, kernel in self._kernels.items() if kernel.serves(op)}
            own = self.dataset.solutions.get(name, [])
            if op == bound:
                solutions |= {solution.name: solution for solution in own}
            elif own:
                self.notes.append(
                    f"the solutions of {name} are skipped: its reference is not the maths of the "
                    f"traced calls, {op}"
                )
            jobs += [Job(definition, op == bound, op, form, points, *s) for s in solutions.items()]
        return jobs

    def _points(
        self, definition: Definition, listed: list[Workload], source: TraceSet, bound: Op | None
    ) -> Iterator[tuple[Op, Form, Point]]:
        assert source.root is not None
        counts = workloads.read_counts(workloads.counts_path(source.root, definition))
        skipped = []
        for workload in listed:
            origin = Origin.model_validate(workload.fib_apply) if workload.fib_apply else None
            op = ops.from_constants(origin.op) if origin else bound
            if op is None:
                skipped.append("no adapter computes its reference")
                continue
            try:
                case = _case(op, origin, definition, workload, source)
            except (ValueError, LookupError) as error:
                skipped.append(f"it is not runnable ({error})")
                continue
            calls = sum(counts.get(workload.uuid, {}).values())
            point = Point(workload, case, origin.capacity if origin else 0, calls)
            adapter = next(each for each in adapters().values() if each.op_class is type(op))
            for form in [origin.form] if origin else adapter.usual_forms():
                yield op, form, point
        if skipped:
            self.notes.append(
                f"{len(skipped)} of {len(listed)} workloads of {definition.name} are skipped, "
                f"the first because {skipped[0]}"
            )

    def _with_ladder(self, op: Op, form: Form, seen: list[Point]) -> list[Point]:
        seen = sorted(seen, key=lambda point: -point.calls)
        traced = [op.size(point.case)._replace(capacity=point.capacity) for point in seen]
        usual = seen[0].case
        points = {}
        for case in op.ladder(traced, self.small):
            case = dataclasses.replace(case, scalars=usual.scalars, layout=usual.layout)
            runs = workloads.runs_of(case.lengths)
            origin = Origin(op=op.constants, form=form, lengths=runs, layout={**case.layout})
            workload = Workload(uuid=origin.uuid(case.rows), axes=op.axes(case), inputs={})
            points[case] = Point(workload, case)
        real = [point for point in seen if not self.small or _is_small(point.case)][:MOST_TRACED]
        for point in real:
            points.pop(point.case, None)
        return sorted([*points.values(), *real], key=lambda point: op.size(point.case))


def _case(
    op: Op, origin: Origin | None, definition: Definition, workload: Workload, source: TraceSet
) -> Case:
    if origin and origin.lengths:
        lengths = tuple(length for length, count in origin.lengths for _ in range(count))
        return Case(len(lengths), lengths, layout=origin.layout)
    if reason := source.why_not_runnable(definition.name, workload):
        raise ValueError(reason)
    stored: dict[str, Any] = {}
    for name, spec in workload.inputs.items():
        if isinstance(spec, ScalarInput):
            stored[name] = spec.value
        elif isinstance(spec, SafetensorsInput):
            stored[name] = source.get_workload_blob_tensor(spec.path)[spec.tensor_key]
    case = op.case(workload.axes, stored)
    if not case.rows:
        raise ValueError("the batch is empty")
    return dataclasses.replace(case, layout=origin.layout if origin else {})


def _is_small(case: Case) -> bool:
    return case.rows <= SMALL_ROWS and sum(case.lengths) <= SMALL_TOKENS
