"""What the adapters of RMS norms share."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    BindKernel,
    Call,
    CallSetup,
    Copies,
    Form,
    Function,
    Inputs,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.layers import NEW, OUT, Layer
from fib_apply.adapters.layouts import allocator, layout_of
from fib_apply.errors import Declined, FailedInPlace
from fib_apply.log import summarise
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.sizes import Case, Size

PER_HEAD = "per_head"  # the input is [tokens, heads, width], and each head is a row of the op


class Norm(Layer):
    op_class: ClassVar[type[RMSNorm]]
    stateless = True

    def constants(self, op: RMSNorm) -> tuple[float]:
        return (op.eps,)

    def takes_heads(self) -> bool:
        return False

    def describe(self, key: Any) -> Call:
        shape, dtype, device, eps, flags = key
        if len(shape) == 3 and self.takes_heads():
            flags = (*flags, PER_HEAD)
        else:
            require(len(shape) == 2, "input is not a matrix")
        require(shape.numel(), "input is empty")
        op = self.op_class(dtype_name(dtype), shape[-1], number(eps, "eps"))
        return Call(op, self.form(flags), Size(shape[:-1].numel()), device)

    def check(self, call: Call, tensors: Tensors) -> None:
        rows, *heads, width = shape = tensors[0].shape
        for name, tensor in self.named(tensors).items():
            expected = (width,) if name == "weight" else shape
            require_like(tensor, name, expected, call.op.torch_dtype, call.device)
            if name != "weight" and heads:
                require(tensor[0].is_contiguous(), f"the heads of {name} are not adjacent")
            if name != "weight" and rows > 1:
                require(tensor.stride(0) >= shape[1:].numel(), f"the rows of {name} overlap")
                # Such rows would get narrow loads, which no evidence has timed.
                require(width % 8 or not tensor.stride(0) % 8, f"the rows of {name} are unaligned")

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        layout = layout_of(**self.named(tensors))
        if PER_HEAD in call.form.flags:
            layout.setdefault("hidden_states", {})["heads"] = tensors[0].shape[1]
        return Snapshot(layout, {"batch_size": call.size.rows})


class PlainNorm(Norm):
    op_class: ClassVar[type[RMSNorm]] = RMSNorm
    tensor_names = ("hidden_states", "weight", "out")

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        x, weight, *given = tensors
        in_place = "in_place" in call.form.flags
        example = given[0] if given else x if in_place else torch.empty_like(x)
        launch, new = bind(x, x, weight, example), allocator(example)

        def serve(_: None, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            if out is None:
                out = x if in_place else new()
            launch(x, x, weight, out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        if call.form.flags == NEW:  # the usual call, in which each step counts
            return lambda _, x, weight: function(x.contiguous(), weight)[0].contiguous()

        def serve(_: None, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            (result,) = function(x.contiguous().flatten(0, -2), weight)
            result = result.reshape(x.shape) if x.ndim == 3 else result
            if out is None and "in_place" not in call.form.flags:
                return result.contiguous()
            return (x if out is None else out).copy_(result)

        return serve

    def setup(self, op: Any, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        if PER_HEAD in form.flags:  # the traced number of heads need not divide a ladder's rows
            heads = math.gcd(case.rows, case.layout.get("hidden_states", {}).get("heads", 1))
            inputs = {**inputs, "hidden_states": inputs["hidden_states"].unflatten(0, (-1, heads))}
        return super().setup(op, form, case, inputs, copies)


class FusedNorm(Norm):
    """In place: the input gets the result, and the residual the sum."""

    op_class: ClassVar[type[RMSNorm]] = FusedAddRMSNorm
    tensor_names: ClassVar[tuple[str, ...]] = ("hidden_states", "residual", "weight")
    result_names = ("output", "residual")

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        launch = bind(*tensors, tensors[0])

        def serve(_: None, x: Tensor, residual: Tensor, weight: Tensor) -> None:
            launch(x, residual, weight, x)

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, x: Tensor, residual: Tensor, weight: Tensor) -> None:
            (result,) = function(x.contiguous(), residual.contiguous(), weight)
            residual.add_(x)
            x.copy_(result)

        return serve

    def works_in_place(self, call: Call, tensors: Tensors) -> bool:
        return call.form.flags != OUT and all(each.is_contiguous() for each in tensors)

    def with_in_place(self, first: Function, later: Function) -> Serve:
        has_run = False

        def serve(_: None, x: Tensor, residual: Tensor, weight: Tensor) -> None:
            nonlocal has_run
            if not has_run:  # on copies, so that the original can still take over
                rows, total = (torch.empty_like(each).copy_(each) for each in (x, residual))
                x.copy_(first(rows, total, weight)[0])
                residual.copy_(total)
                has_run = True
                return
            try:
                (result,) = later(x, residual, weight)
                if result is not x:
                    x.copy_(result)
            except Declined:  # which comes before the solution is entered
                raise
            except Exception as error:
                raise FailedInPlace(
                    f"a solution failed while it worked in place ({summarise(error)}), so the "
                    "input and the residual may be half written"
                ) from error

        return serve
