"""`flashinfer.norm.rmsnorm` and `fused_add_rmsnorm`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    BindKernel,
    Call,
    Form,
    Function,
    Reading,
    Scene,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.sizes import Case, Size

NEW, OUT, IN_PLACE = (), ("out",), ("in_place",)


class _Norm(Adapter):
    op_class: ClassVar[type[RMSNorm]]
    # The tensors that `read` returns. Those that the definition has bear its names.
    tensor_names: ClassVar[tuple[str, ...]]

    def describe(self, key: Any) -> Call:
        shape, dtype, device, eps, flags = key
        require(len(shape) == 2, "input is not a matrix")
        require(shape.numel(), "input is empty")
        op = self.op_class(dtype_name(dtype), shape[1], number(eps, "eps"))
        return Call(op, Form(self.name, flags, _backend()), Size(shape[0]), device)

    def check(self, call: Call, tensors: Tensors) -> None:
        rows, width = shape = tensors[0].shape
        for name, tensor in zip(self.tensor_names, tensors, strict=False):
            expected = (width,) if name == "weight" else shape
            require_like(tensor, name, expected, call.op.torch_dtype, call.device)
            if name != "weight" and rows > 1:
                require(tensor.stride(0) >= width, f"the rows of {name} overlap")
                # Such rows would get narrow loads, which no evidence has timed.
                require(width % 8 or not tensor.stride(0) % 8, f"the rows of {name} are unaligned")

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        named = dict(zip(self.tensor_names, tensors, strict=False))
        return Snapshot(layout_of(**named), {"batch_size": call.size.rows})

    def usual_forms(self) -> Sequence[Form]:
        return [Form(self.name, NEW, _backend())]


class Plain(_Norm):
    name = "rmsnorm"
    target = "flashinfer.norm:rmsnorm"
    op_class = RMSNorm
    tensor_names = ("hidden_states", "weight", "out")

    @staticmethod
    def read(input: Tensor, weight: Tensor, eps: float, out: Tensor | None) -> Reading:
        if out is None or out is input:
            flags = NEW if out is None else IN_PLACE
            return (input.shape, input.dtype, input.get_device(), eps, flags), None, (input, weight)
        return (input.shape, input.dtype, input.get_device(), eps, OUT), None, (input, weight, out)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        x, weight, *given = tensors
        flags = call.form.flags
        example = given[0] if given else x if flags else torch.empty_like(x)
        launch, new = bind(x, x, weight, example), allocator(example)

        def serve(_: None, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            if out is None:
                out = x if flags else new()
            launch(x, x, weight, out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
            (result,) = function(x.contiguous(), weight)
            if call.form.flags == NEW:
                return result.contiguous()
            return (x if out is None else out).copy_(result)

        return serve

    def scene(
        self,
        op: RMSNorm,
        form: Form,
        case: Case,
        inputs: Mapping[str, Any],
        copies: Callable[[int], int],
    ) -> Scene:
        laid = _laid_out(inputs, case)
        x = laid["hidden_states"]
        given = lay_out(x, case.layout.get("out", {})) if form.flags == OUT else []
        out = given[0] if given else x if form.flags == IN_PLACE else None
        calls = [((x, laid["weight"], op.eps), {} if out is None else {"out": out})]
        return Scene(calls, laid, given, lambda returned: {"output": returned})


class Fused(_Norm):
    name = "fused_add_rmsnorm"
    target = "flashinfer.norm:fused_add_rmsnorm"
    op_class = FusedAddRMSNorm
    tensor_names = ("hidden_states", "residual", "weight")

    @staticmethod
    def read(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Reading:
        key = (input.shape, input.dtype, input.get_device(), eps, NEW)
        return key, None, (input, residual, weight)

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

    def scene(
        self,
        op: RMSNorm,
        form: Form,
        case: Case,
        inputs: Mapping[str, Any],
        copies: Callable[[int], int],
    ) -> Scene:
        laid = _laid_out(inputs, case)
        x, residual = laid["hidden_states"], laid["residual"]
        calls: list[Any] = [((x, residual, laid["weight"], op.eps), {})]
        return Scene(calls, laid, [], lambda _: {"output": x, "residual": residual})


def _laid_out(inputs: Mapping[str, Any], case: Case) -> dict[str, Tensor]:
    return {name: lay_out(value, case.layout.get(name, {}))[0] for name, value in inputs.items()}


def _backend() -> str:
    """Recent releases have two implementations, and choose one as they are imported."""
    return "cuda" if getattr(sys.modules["flashinfer.norm"], "_USE_CUDA_NORM", True) else "cute-dsl"


ADAPTERS = (Plain(), Fused())
