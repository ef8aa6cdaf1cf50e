"""Turns what a dataset holds on one definition into jobs."""

import contextlib
import dataclasses
import importlib.util
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
import torch

from fib_apply import ops
from fib_apply.adapters.base import Form, adapters
from fib_apply.bench.harness.inputs import Fetch, stored_inputs
from fib_apply.bench.harness.references import bound_op
from fib_apply.bench.harness.through_adapter import load_host, site_of
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.bench.scheduling.messages import Attempt, DefinitionBundle, JobList, Ticket
from fib_apply.data import Workload
from fib_apply.errors import Declined
from fib_apply.evidence.records import REFERENCE, optional_host
from fib_apply.log import summarise
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case
from fib_apply.tracing import workloads
from fib_apply.tracing.workloads import Origin

# The most frequent workloads are measured, and the ladder spans the others. A dataset's own
# solutions get more, since flashinfer-bench's apply knows only the exact sizes.
MOST_TRACED, MOST_FOR_OWN = 32, 128
# Interpreted kernels take about 30 ms a program.
MOST_INTERPRETED_ROWS, MOST_INTERPRETED_TOKENS = 16, 1024
MOST_INTERPRETED_WEIGHTS = 1 << 20
_COUNTS = pydantic.TypeAdapter(dict[str, dict[str, int]])


def plan(bundle: DefinitionBundle, fetch: Fetch, send: Callable[[Any], None]) -> JobList:
    planner = _Planner(bundle, fetch, send)
    try:
        jobs = planner.jobs()
    except (Exception, SystemExit) as error:  # its reference is somebody's code
        jobs = []
        planner.notes.append(f"{bundle.definition.name} is skipped: {summarise(error)}")
    tickets = [Ticket(x.label, pickle.dumps(x), x.solution is None, len(x.points)) for x in jobs]
    return JobList(tickets, planner.notes, planner.kernels)


class _Planner:
    def __init__(self, bundle: DefinitionBundle, fetch: Fetch, send: Callable[[Any], None]) -> None:
        self.bundle, self.fetch, self.send = bundle, fetch, send
        self.definition, self.small = bundle.definition, not torch.cuda.is_available()
        self.notes: list[str] = []
        self.kernels: list[str] = []
        if importlib.util.find_spec("triton"):
            from fib_apply.kernels.launch.catalog import kernels, kernels_for

            self.kernels, self._serving = [*kernels()], kernels_for
        else:
            self.notes.append("Triton is not installed, so the shipped kernels are left out")

    def jobs(self) -> list[Job | ReferenceJob]:
        traced = []
        for workload, _ in self.bundle.workloads:
            with contextlib.suppress(ValueError):  # which `_points` reports
                traced += [_origin(workload)[1]] if workload.fib_apply else []
        self.send(Attempt(untrusted=True))
        bound = bound_op(self.definition, dict.fromkeys(traced))
        self.send(Attempt())
        if not (bound or traced):
            return [*self._against_reference()]
        groups: dict[tuple[Op, Form], list[Point]] = defaultdict(list)
        for op, form, point in self._points(bound):
            # By name, calls have no layout, and only the definition's own maths can be asked for.
            if form != REFERENCE or (op == bound and _is_new(point, groups[op, form])):
                groups[op, form].append(point)

        jobs: list[Job | ReferenceJob] = []
        own = self.bundle.solutions
        for (op, form), seen in groups.items():
            common = self.definition, op == bound, op, form
            points = self._with_ladder(op, form, seen, MOST_TRACED)
            jobs += [Job(*common, points, name, None) for name in self._kernels_for(op, form)]
            if form == REFERENCE:
                continue
            if op == bound and own:
                points = self._with_ladder(op, form, seen, MOST_FOR_OWN)
                jobs += [Job(*common, points, each.name, each, self._runnable()) for each in own]
            elif own:
                self.notes.append(
                    f"the solutions of {self.definition.name} serve no adapted call: its "
                    f"reference is not the maths of the traced calls, {op}"
                )
        if own and not any(op == bound and form != REFERENCE for op, form in groups):
            jobs += self._against_reference()
        return jobs

    def _kernels_for(self, op: Op, form: Form) -> list[str]:
        if self.small and op.weight_elements > MOST_INTERPRETED_WEIGHTS:
            self.notes.append(
                "without a GPU, the shipped kernels are not measured on matrices of over "
                f"{MOST_INTERPRETED_WEIGHTS:,} elements"
            )
            return []
        operands = "" if form == REFERENCE else adapters()[form.adapter].kernel_operands(op)
        return [each.name for each in self._serving(op, operands)] if self.kernels else []

    def _against_reference(self) -> list[ReferenceJob]:
        listed = self.bundle.workloads
        self._note_skipped([f"it is not runnable ({reason})" for _, reason in listed if reason])
        runnable = self._runnable()
        if runnable and not self.bundle.solutions:
            self.notes.append(
                f"{self.definition.name} is skipped: it has no solutions, and no adapter computes "
                "its reference"
            )
        solutions = self.bundle.solutions if runnable else ()
        return [ReferenceJob(self.definition, runnable, each) for each in solutions]

    def _runnable(self) -> list[Point]:
        usable = (each for each, reason in self.bundle.workloads if not reason)
        return [*{each.model_dump_json(): Point(each) for each in usable}.values()]

    def _points(self, bound: Op | None) -> Iterator[tuple[Op, Form, Point]]:
        try:
            counts = _COUNTS.validate_json(self.bundle.counts)
        except ValueError:
            counts = {}
            self.notes.append(f"the call counts of {self.definition.name} cannot be read")
        skipped = []
        for workload, obstacle in self.bundle.workloads:
            try:
                origin, op = _origin(workload) if workload.fib_apply else (None, bound)
                if op is None:
                    raise ValueError("no adapter computes its reference")
                case = case_of(op, workload, obstacle, self.fetch)
            except (ValueError, LookupError, OSError) as error:
                skipped.append(f"it is not runnable ({error})")
                continue
            calls = sum(counts.get(workload.uuid, {}).values())
            point = Point(workload, case, origin.capacity if origin else 0, calls)
            for form in self._forms(op, origin):
                yield op, form, point
        self._note_skipped(skipped)

    def _forms(self, op: Op, origin: Origin | None) -> list[Form]:
        """How stock is called for a workload. Where it cannot be, the reference stands in."""
        serving = [each for each in adapters().values() if each.serves(op)]
        if not serving or (origin and origin.form == REFERENCE):
            return [REFERENCE]
        # Some adapters ask their host for their usual forms.
        form = origin.form if origin else Form(serving[0].name, (), "")
        if obstacle := load_host(optional_host(form)):
            self.notes.append(obstacle)
            return [REFERENCE]
        for forms in [[origin.form]] if origin else (each.usual_forms() for each in serving):
            with contextlib.suppress(Declined):
                site_of(forms[0])
                return [*forms]
        return [REFERENCE]

    def _note_skipped(self, reasons: list[str]) -> None:
        if reasons:
            self.notes.append(
                f"{len(reasons)} of {len(self.bundle.workloads)} workloads of "
                f"{self.definition.name} are skipped, the first because {reasons[0]}"
            )

    def _with_ladder(self, op: Op, form: Form, seen: list[Point], most: int) -> list[Point]:
        seen = sorted(seen, key=lambda point: -point.calls)
        traced = [op.size(point.case)._replace(capacity=point.capacity) for point in seen]
        if least := self.bundle.least_rows:
            traced += [size._replace(rows=least) for size in traced if size.rows > least]
        usual = seen[0].case
        points = {}
        for case in op.ladder(traced, self.small):
            case = dataclasses.replace(case, scalars=usual.scalars, layout=usual.layout)
            case = case if form == REFERENCE else adapters()[form.adapter].runnable(form, case)
            lengths, queries = map(workloads.runs_of, (case.lengths, case.queries))
            origin = Origin(
                op=op.constants, form=form, lengths=lengths, queries=queries, layout={**case.layout}
            )
            workload = Workload(uuid=origin.uuid(case.rows), axes=op.axes(case), inputs={})
            points[case] = Point(workload, case)
        real = [point for point in seen if not self.small or _is_small(point.case)][:most]
        if self.small and not all(_is_small(point.case) for point in seen):
            self.notes.append(
                f"without a GPU, workloads of over {MOST_INTERPRETED_ROWS} rows or "
                f"{MOST_INTERPRETED_TOKENS} tokens are measured only against the reference"
            )
        for point in real:
            points.pop(point.case, None)
        return sorted([*points.values(), *real], key=lambda point: op.size(point.case))


def case_of(op: Op, workload: Workload, obstacle: str | None, fetch: Fetch) -> Case:
    origin = _origin(workload)[0] if workload.fib_apply else None
    if origin and origin.lengths:
        lengths, queries = map(_expanded, (origin.lengths, origin.queries))
        return Case(len(lengths), lengths, layout=origin.layout, queries=queries)
    made_up = origin and not workload.inputs  # a standard one: the op makes its indices
    if obstacle and not made_up:
        raise ValueError(obstacle)
    case = op.case(workload.axes, stored_inputs(workload, fetch))
    if not case.rows:
        raise ValueError("the batch is empty")
    return dataclasses.replace(case, layout=origin.layout if origin else {})


def _origin(workload: Workload) -> tuple[Origin, Op]:
    try:
        origin = Origin.model_validate(workload.fib_apply)
        return origin, ops.from_constants(origin.op)
    except (ValueError, LookupError, TypeError):
        raise ValueError("this version of fib-apply cannot read how it was traced") from None


def _expanded(runs: list[tuple[int, int]]) -> tuple[int, ...]:
    return tuple(length for length, count in runs for _ in range(count))


def _is_new(point: Point, seen: list[Point]) -> bool:
    return all((each.case, each.capacity) != (point.case, point.capacity) for each in seen)


def _is_small(case: Case) -> bool:
    return case.rows <= MOST_INTERPRETED_ROWS and sum(case.lengths) <= MOST_INTERPRETED_TOKENS
