"""What the adapters of products in fp8 share."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any, ClassVar, cast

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
    Reading,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    fp8_name,
    require,
    require_like_but_for_strides,
)
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.adapters.products import OUT
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.gemm import MOST_STRIDE
from fib_apply.ops.scaled_gemm import BLOCK, ROW, TENSOR, ScaledGemm
from fib_apply.ops.sizes import Case, Size


def reading(
    operands: Tensors,
    dtype: torch.dtype | None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    option: Any = None,
) -> Reading:
    """`operands` are the input, the weights and the scales of each. As in `Product`, keys name
    the thread."""
    a, b, _, b_scale = operands
    shapes, given = (a.shape, b.shape, b_scale.shape), (bias is not None, out is not None)
    key = (shapes, a.dtype, dtype, a.get_device(), given, option, get_ident())
    return key, None, operands + (bias,) * given[0] + (out,) * given[1]  # type: ignore[return-value]


class ScaledProduct(Adapter):
    op_class = ScaledGemm
    ignored: ClassVar[Sequence[str]] = ()
    scalings: ClassVar[Sequence[str]] = (BLOCK,)  # blocks, or any of the others
    takes_bias: ClassVar[bool] = False
    shuffled: ClassVar[bool] = False
    padded_weights: ClassVar[bool] = False  # whether the host heeds the stride between their rows
    turned_scales: ClassVar[bool] = False  # whether the input's blocks' scales may lie by column

    def serves(self, op: Op) -> bool:
        if not isinstance(op, ScaledGemm):
            return False
        alike = op.scaling in self.scalings and op.shuffled == self.shuffled
        return alike and (self.takes_bias or not op.bias)

    def sizes(self, a: torch.Size, b: torch.Size) -> tuple[int, int, int]:
        """M, N and K, from the shapes of the call's input and weights."""
        require(len(a) == len(b) == 2 and a[1] == b[1], "the shapes do not make a product")
        return a[0], b[0], b[1]

    def form_with(self, option: Any, flags: tuple[str, ...]) -> Form:
        return self.form(flags)

    def describe(self, key: Any) -> Call:
        (a, b, b_scale), kind, dtype, device, (bias, out), option, _ = key
        rows, n, k = self.sizes(a, b)
        require(rows and n and k, "an argument is empty")
        scaling = BLOCK if BLOCK in self.scalings else TENSOR if b_scale.numel() == 1 else ROW
        require(scaling in self.scalings, f"the weights are scaled by {scaling}")
        require(self.takes_bias or not bias, "bias was given")
        op = ScaledGemm(dtype_name(dtype), n, k, bias, scaling, self.shuffled, fp8_name(kind))
        return Call(op, self.form_with(option, (OUT,) * out), Size(rows), device)

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        """Views of the call's tensors, from the same addresses, in the definition's shapes."""
        return tensors

    def operands(self, call: Call, tensors: Tensors) -> dict[str, Tensor]:
        op = cast(ScaledGemm, call.op)
        names = ["A", "B", "A_scale", "B_scale", *["bias"] * op.bias, "C"]
        return dict(zip(names, self.as_defined(op, tensors), strict=False))

    def check(self, call: Call, tensors: Tensors) -> None:
        op = cast(ScaledGemm, call.op)
        shapes, kind = op.shapes(call.size.rows), getattr(torch, op.fp8_dtype)
        for name, tensor in self.operands(call, tensors).items():
            dtype = kind if name in "AB" else torch.float32 if "scale" in name else op.torch_dtype
            require_like_but_for_strides(tensor, name, shapes[name], dtype, call.device)
            dense = tensor.is_contiguous()
            if name == "B" and self.padded_weights:
                pitch, step = tensor.stride()
                dense = step == 1 and pitch % 16 == 0 and op.k <= pitch < MOST_STRIDE
            elif name == "A_scale" and self.turned_scales:
                dense = dense or tensor.T.is_contiguous()
            require(dense, f"{name} is not contiguous")

    def result_shape(self, call: Call, tensors: Tensors) -> Sequence[int]:
        return *tensors[0].shape[:-1], cast(ScaledGemm, call.op).n

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        op, operands = cast(ScaledGemm, call.op), self.operands(call, tensors)
        example = tensors[0].new_empty(self.result_shape(call, tensors), dtype=op.torch_dtype)
        new, new_scratch = allocator(example), None
        has_bias, has_out = op.bias, operands.pop("C", None) is not None

        def scratch(elements: int) -> Tensor:
            nonlocal new_scratch
            new_scratch = allocator(example.new_empty(elements, dtype=torch.float32))
            return new_scratch()

        launch = bind([*operands.values()], example, scratch)

        def serve(
            _: None, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *rest: Tensor
        ) -> Tensor:
            out = rest[-1] if has_out else new()
            shared = new_scratch() if new_scratch else out
            launch(a, b, out, shared, a_scale, b_scale, rest[0] if has_bias else out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> Tensor:
            operands = self.operands(call, tensors)
            out = operands.pop("C", None)
            require(operands["B"].is_contiguous(), "a solution would need a copy of the weights")
            (result,) = function(*(fp8.as_declared(x.contiguous()) for x in operands.values()))
            result = result.contiguous().view(self.result_shape(call, tensors))
            return result if out is None else tensors[-1].copy_(result)

        return serve

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        return Snapshot(layout_of(B=self.operands(call, tensors)["B"]), {"M": call.size.rows})

    def setup(
        self, op: ScaledGemm, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        held = {name: fp8.as_stored(each) for name, each in inputs.items()}
        weights = lay_out(held["B"], case.layout.get("B", {}), copies(held["B"].nbytes))
        held["B"] = weights[0]
        out = held["A"].new_empty(case.rows, op.n, dtype=op.torch_dtype)
        given = {"C": out} if OUT in form.flags else {}
        calls = [self.arguments(op, form, held | given | {"B": each}) for each in weights]
        return CallSetup(calls, held, [*given.values()], lambda c: {"C": c.view(case.rows, op.n)})

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        """Of the host's call, from the definition's tensors."""
        return (x["A"], x["B"], x["A_scale"], x["B_scale"]), {"dtype": op.torch_dtype}


def as_matrix(scale: Tensor) -> Tensor:
    """A whole tensor's scale comes with any number of axes."""
    return scale.view(1, 1) if scale.numel() == 1 else scale
