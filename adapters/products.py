"""What the adapters of dense matrix products share."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    Arguments,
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
    require,
    require_like,
)
from fib_apply.adapters.layouts import allocator, laid_out, lay_out, layout_of
from fib_apply.errors import Declined
from fib_apply.ops.gemm import MOST_STRIDE, Gemm
from fib_apply.ops.sizes import Case, Size
from fib_apply.torch_internals import is_zero_tensor

OUT = "out"


class Product(Adapter):
    """`read` gives the input, the weights and any bias as tensors, then any `out`.

    A key names the thread. Each starts its own cuBLAS, so each needs a call that warms that up.
    """

    op_class = Gemm
    ignored: ClassVar[Sequence[str]] = ()

    def weights(self, tensor: Tensor) -> Tensor:
        """From the call's second tensor, the definition's `B`."""
        return tensor

    def operands(self, call: Call, tensors: Tensors) -> dict[str, Tensor]:
        """By the definition's names, and in its shapes."""
        a, b, *rest = tensors
        try:
            operands = {"A": a.view(call.size.rows, a.shape[-1]), "B": self.weights(b)}
        except RuntimeError:
            raise Declined("the rows of the input are not evenly spaced") from None
        names = ["bias"] * cast(Gemm, call.op).bias + ["C"]
        return operands | dict(zip(names, rest, strict=False))

    def check(self, call: Call, tensors: Tensors) -> None:
        op, rows = cast(Gemm, call.op), call.size.rows
        shapes = {"A": (rows, op.k), "B": (op.n, op.k), "bias": (op.n,), "C": (rows, op.n)}
        for name, tensor in self.operands(call, tensors).items():
            require_like(tensor, name, shapes[name], op.torch_dtype, call.device)
            lazy = tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor)
            require(not lazy, f"{name} does not hold its values")
            if name in "AB" and len(tensor) > 1:
                pitch = tensor.stride(0)
                require(op.k <= pitch < MOST_STRIDE, f"the rows of {name} are oddly spaced")
                # Such rows would get narrow loads, which no evidence has timed.
                require(op.k % 8 or not pitch % 8, f"the rows of {name} are unaligned")

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        operands, op = self.operands(call, tensors), cast(Gemm, call.op)
        example = operands["A"].new_empty(*tensors[0].shape[:-1], op.n)
        new, new_scratch, has_bias = allocator(example), None, op.bias

        def scratch(elements: int) -> Tensor:
            nonlocal new_scratch
            new_scratch = allocator(example.new_empty(elements, dtype=torch.float32))
            return new_scratch()

        a, b = operands["A"], operands["B"]
        launch = bind(a, b, operands.get("bias", b), operands.get("C", example), scratch)

        def serve(
            _: None, a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None
        ) -> Tensor:
            if not has_bias:
                bias, out = b, bias
            if out is None:
                out = new()
            # Scratch is new each time, so it belongs to the call's stream, or to its graph.
            launch(a, b, bias, out, new_scratch() if new_scratch else out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> Tensor:
            operands = self.operands(call, tensors)
            out = operands.pop("C", None)
            (result,) = function(*(each.contiguous() for each in operands.values()))
            if out is None:
                return result.contiguous().view(*tensors[0].shape[:-1], -1)
            return out.copy_(result)

        return serve

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        return Snapshot(layout_of(**self.operands(call, tensors)), {"M": call.size.rows})

    def setup(self, op: Gemm, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        laid = laid_out({name: x for name, x in inputs.items() if name != "B"}, case.layout)
        weights = lay_out(inputs["B"], case.layout.get("B", {}), copies(inputs["B"].nbytes))
        held = {**inputs, **laid, "B": weights[0]}
        given = {"C": laid["A"].new_empty(case.rows, op.n)} if OUT in form.flags else {}
        calls = [self.arguments(op, form, held | given | {"B": each}) for each in weights]
        return CallSetup(calls, held, [*given.values()], lambda returned: {"C": returned})

    def arguments(self, op: Gemm, form: Form, x: Inputs) -> Arguments:
        """Of the host's call, from the definition's tensors."""
        return (x["A"], x["B"], x.get("bias")), {}


def product_call(
    form: Form, shape: torch.Size, weights: torch.Size, dtype: torch.dtype, device: int, plain: bool
) -> Call:
    """From the shapes of the input and of `B`. A `plain` product has no bias."""
    require(len(weights) == 2 and shape[-1:] == weights[1:], "the shapes do not make a product")
    require(shape.numel() and weights.numel(), "an argument is empty")
    op = Gemm(dtype_name(dtype), weights[0], weights[1], not plain)
    return Call(op, form, Size(shape[:-1].numel()), device)
