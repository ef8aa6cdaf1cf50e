"""The problems on which kernels and adapters are tried. An adapter's need its host imported."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fib_apply import hardware, ops, settings
from fib_apply.adapters.base import Adapter, Form, adapters
from fib_apply.bench.scheduling.planning import case_of
from fib_apply.data import Definition, TraceSet, Workload
from fib_apply.errors import Declined
from fib_apply.evidence.records import REFERENCE
from fib_apply.kernels.launch.catalog import Kernel, kernels_for
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case
from fib_apply.tracing.workloads import Origin

SERVERS_PAGE = 16  # tokens. The standard caches have pages of one, which some hosts do not take
USUAL_ROWS = 16
LLAMA_WIDTH, LLAMA_HEAD = 4096, ("head_dim", 128)
MOST_ELEMENTS = 1 << 27  # many workers check at once, and each may hold several copies


class OpProblem(NamedTuple):
    op: Op
    form: Form
    case: Case
    kernel: str


class Shape(NamedTuple):
    """A standard workload."""

    op: Op
    origin: Origin
    workload: Workload
    case: Case

    def called(self, op: Op, form: Form) -> "Shape":
        """The same size, for a like op in another form."""
        if (op, form) == (self.op, self.origin.form):
            return self
        origin = self.origin.model_copy(update={"op": op.constants, "form": form})
        fields = {"uuid": origin.uuid(self.case.rows), "axes": op.axes(self.case)}
        workload = self.workload.model_copy(update=fields | {"fib_apply": origin.field()})
        return Shape(op, origin, workload, self.case)


@functools.cache
def definition_of(op: Op) -> Definition:
    """The shipped one if there is one, so that the evidence can join it."""
    return _shipped().definitions.get(op.name) or Definition.model_validate(op.definition())


@functools.cache
def _shipped() -> TraceSet:
    return TraceSet.from_path(settings.SHIPPED_DATASET)


@functools.cache
def standard_shapes() -> list[Shape]:
    shipped, found = _shipped(), []
    for name in sorted(shipped.workloads):
        for workload in (each.workload for each in shipped.workloads[name]):
            origin = Origin.model_validate(workload.fib_apply)
            op = ops.from_constants(origin.op)
            found.append(Shape(op, origin, workload, case_of(op, workload, None, no_blob)))
    return found


def shapes_of(adapter: Adapter) -> list[Shape]:
    """With the back ends that its host has here.

    An adapter without any borrows another's: of each kind of op, the most like Llama 3 8B's.
    """
    usual = adapter.usual_forms()
    found = [
        each.called(adapter.nearest(each.op), each.origin.form._replace(backend=form.backend))
        for each in standard_shapes()
        if each.origin.form.adapter == adapter.name
        for form in usual
    ]
    first: dict[type[Op], Op] = {}
    for each in () if found else sorted(standard_shapes(), key=_unlike_llama):
        if (op := _served(adapter, each.op)) and first.setdefault(type(op), op) == op:
            found += [each.called(op, form) for form in usual]
    return [*{(each.op, each.origin.form, each.case): each for each in found}.values()]


def through(adapter: Adapter) -> list[OpProblem]:
    """One for each kind of op, form and kernel.

    On a GPU the op is a standard one if possible, since a host may take minutes to build another.
    """
    on_gpu, usual = torch.cuda.is_available(), adapter.usual_forms()
    standard = [
        (op, origin.form, case if on_gpu else op.ladder([op.size(case)], small=True)[0])
        for op, origin, _, case in sorted(shapes_of(adapter), key=_distance)
        if _elements(op, case) <= MOST_ELEMENTS
    ]
    samples = [
        (op, form, case)
        for kind in ops.kinds().values()
        for sample, case in kind.samples()
        if (op := _served(adapter, sample, as_it_is=True))
        for form in usual
    ]
    found: dict[Any, OpProblem] = {}
    for op, form, case in standard + samples if on_gpu else samples or standard:
        for kernel in kernels_for(op, adapter.kernel_operands(op)):
            found.setdefault((type(op), form, kernel.name), OpProblem(op, form, case, kernel.name))
    return [*found.values()]


def by_name(kernel: Kernel) -> list[OpProblem]:
    """Its ops' samples, which are held to their references. Only those for this GPU."""
    gpu, found = hardware.identify(hardware.default_index()), []
    for op, case in (each for kind in kernel.module.OPS for each in kind.samples()):
        with contextlib.suppress(Declined):
            foreign = gpu.arch.startswith("sm") and fp8.E4M3FNUZ in op.constants.values()
            if not foreign and kernel.serves(op) and kernel.usable(op, gpu):
                found.append(OpProblem(op, REFERENCE, case, kernel.name))
    return found


def is_adapted(kernel: Kernel) -> bool:
    return any(
        adapter.serves(op) and kernel in kernels_for(op, adapter.kernel_operands(op))
        for problem in by_name(kernel)
        for op in _variants(problem.op)
        for adapter in adapters().values()
    )


def _served(adapter: Adapter, op: Op, as_it_is: bool = False) -> Op | None:
    variants = sorted(_variants(op), key=lambda each: as_it_is and each != op)
    return next((adapter.nearest(each) for each in variants if adapter.serves(each)), None)


def _variants(op: Any) -> Iterator[Op]:
    if getattr(op, "page_size", 0) == 1:
        yield dataclasses.replace(op, page_size=SERVERS_PAGE)
    yield op


def _elements(op: Op, case: Case) -> int:
    definition = definition_of(op)
    sizes = definition.const_axes | op.axes(case)
    return sum(math.prod(sizes[x] for x in each.shape or ()) for each in definition.inputs.values())


def _unlike_llama(shape: Shape) -> int:
    return -sum(x == LLAMA_WIDTH or (n, x) == LLAMA_HEAD for n, x in shape.op.constants.items())


def _distance(shape: Shape) -> tuple[str, float, int]:
    size = shape.op.size(shape.case)
    return shape.op.name, abs(math.log(size.rows / USUAL_ROWS)), size.length


def no_blob(path: str) -> bytes:
    raise FileNotFoundError(path)
