"""The interface of an adapter for a chain of calls, which one kernel replaces in a graph.

It has no function of the host's to wrap. Its original makes the separate calls, given an op and its
inputs in the definition's order, and returns the new results.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    BindKernel,
    Call,
    CallSetup,
    Copies,
    Form,
    Function,
    Inputs,
    Reading,
    Serve,
    Snapshot,
    Tensors,
    adapters,
    require,
)
from fib_apply.adapters.layouts import allocator, laid_out, lay_out, layout_of
from fib_apply.errors import Declined
from fib_apply.ops.fused import Fused
from fib_apply.ops.sizes import Case, Size

Functions = Sequence[Callable[..., Any]]  # one for each part, called as the host's is


class Step(NamedTuple):
    """One call of a chain. Tracing does not know its result."""

    adapter: Adapter
    call: Call
    tensors: Tensors
    result: Tensor | None = None


class Chain(Adapter):
    """A call's details are its op. Its context, if any, puts the launch into a graph's node."""

    op_class: ClassVar[type[Fused]]
    scratch: ClassVar[int] = 0  # how many float32 elements its kernel needs

    @abstractmethod
    def join(self, *steps: Step) -> tuple[Fused, Tensors]:
        """The op and the inputs of calls of its `parts`. Declines calls that are not its chain."""

    @abstractmethod
    def separately(self, functions: Functions, op: Any, inputs: Tensors) -> list[Tensor]: ...

    @abstractmethod
    def operands(self, op: Any, inputs: Tensors, new: Sequence[Tensor]) -> Tensors:
        """The kernel's. `new` holds the new results, and then any scratch memory."""

    def existing(self, steps: Sequence[Step]) -> list[Tensor]:
        """The first of the new results, which earlier calls have returned or the last is given."""
        return []

    def returned(self, last: Step, results: Sequence[Tensor]) -> Tensor | None:
        """What the last call gives its caller."""
        return results[-1]

    @staticmethod
    def read(op: Fused, inputs: Tensors) -> Reading:
        return (op, len(inputs[0]), inputs[0].get_device()), None, inputs

    def backend(self) -> str:
        return "+".join(dict.fromkeys(adapters()[n].usual_forms()[0].backend for n in self.parts))

    def describe(self, key: Any) -> Call:
        op, rows, device = key
        return Call(op, self.form(), Size(rows), device, op)

    def check(self, call: Call, tensors: Tensors) -> None:
        for name, tensor in named(call.details, tensors).items():
            require(tensor.is_contiguous(), f"{name} is not contiguous")

    def with_kernel(self, call: Call, bind: BindKernel, context: Any, tensors: Tensors) -> Serve:
        op: Fused = call.details
        examples = [tensors[0].new_empty(call.size.rows, width) for width in op.new_widths]
        if self.scratch:
            examples.append(tensors[0].new_empty(self.scratch, dtype=torch.float32))
        launch, makers = bind(*self.operands(op, tensors, examples)), [*map(allocator, examples)]

        def serve(merge: Any, *inputs: Tensor) -> list[Tensor]:
            if merge:
                new = _apart(op, inputs, merge.existing, makers)
                merge.replace(lambda: launch(*self.operands(op, inputs, new)))
            else:
                new = [make() for make in makers]
                launch(*self.operands(op, inputs, new))
            return new[: len(op.new_widths)]

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        raise Declined("only a shipped kernel can take the place of captured launches")

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        layout = layout_of(**named(call.details, tensors))
        return Snapshot(layout, {call.details.row_axis: call.size.rows})

    def setup(self, op: Fused, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        laid = laid_out({name: x for name, x in inputs.items() if name != "B"}, case.layout)
        matrices: list[Any] = [None]
        if "B" in inputs:
            matrices = lay_out(inputs["B"], case.layout.get("B", {}), copies(inputs["B"].nbytes))
        given = [tuple(laid.get(name, b) for name in inputs) for b in matrices]
        held = {name: x for name, x in named(op, given[0]).items() if x.is_floating_point()}
        calls: list[Any] = [((op, each), {}) for each in given]
        return CallSetup(calls, held, [], lambda new: outputs(op, given[0], new))


def named(op: Fused, inputs: Tensors) -> dict[str, Tensor]:
    return dict(zip(op.names[0], inputs, strict=True))


def outputs(op: Fused, inputs: Tensors, new: Sequence[Tensor]) -> dict[str, Tensor]:
    """After a call, by the definition's names. An op overwrites its leading inputs."""
    return dict(zip(op.names[1], [*inputs[: len(op.overwrites)], *new], strict=True))


def require_same(written: Tensor | None, read: Tensor) -> None:
    """That a call reads what an earlier one wrote, where that is known."""
    if written is not None:
        first, second = (
            (x.data_ptr(), x.dtype, x.shape, x.squeeze().stride()) for x in (written, read)
        )
        require(first == second, "the calls do not feed one another")


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they may share a byte. The q and k of one product's rows do not."""
    a, b = sorted((a, b), key=Tensor.data_ptr)
    gap, pitch = b.data_ptr() - a.data_ptr(), a.stride(0) * a.itemsize
    if gap >= _extent(a):
        return False
    alike = a.ndim > 1 and b.ndim > 1 and pitch == b.stride(0) * b.itemsize
    return not (alike and _extent(a, 1) <= gap <= pitch - _extent(b, 1))


def _extent(tensor: Tensor, first_axis: int = 0) -> int:
    axes = zip(tensor.shape[first_axis:], tensor.stride()[first_axis:], strict=True)
    return (1 + sum((size - 1) * step for size, step in axes)) * tensor.itemsize


def _apart(
    op: Fused, inputs: Tensors, existing: Sequence[Tensor], makers: Sequence[Callable[[], Tensor]]
) -> list[Tensor]:
    """The new tensors. One kernel does all at once, so nothing that it writes may be another's."""
    given, new, spurned = [*inputs, *existing], [*existing], []
    for written, other in itertools.product([*inputs[: len(op.overwrites)], *existing], given):
        require(written is other or not overlap(written, other), "the calls' tensors overlap")
    for make in makers[len(existing) :]:
        new.append(make())
        # The caller may have freed what an earlier call read. Holding that block gets another.
        while any(overlap(new[-1], each) for each in given):
            spurned.append(new[-1])
            new[-1] = make()
    return new
