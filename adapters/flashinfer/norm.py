"""`flashinfer.norm.rmsnorm`, `fused_add_rmsnorm`, their `gemma_` forms, and `layernorm`."""

import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    BindKernel,
    Call,
    Function,
    Reading,
    Serve,
    Tensors,
    dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.compilable import Compilable
from fib_apply.adapters.flashinfer import WITH_NATIVE
from fib_apply.adapters.layers import IN_PLACE, NEW, OUT, Layer
from fib_apply.adapters.layouts import allocator
from fib_apply.adapters.norms import FusedNorm, Norm, PlainNorm
from fib_apply.ops.layernorm import LayerNorm
from fib_apply.ops.rmsnorm import GemmaFusedAddRMSNorm, GemmaRMSNorm
from fib_apply.ops.sizes import Size


class _Norm(Norm, Compilable):
    ignored = WITH_NATIVE

    def backend(self) -> str:
        return norm_backend()


class Plain(_Norm, PlainNorm):
    name = "rmsnorm"
    target = "flashinfer.norm:rmsnorm"

    def takes_heads(self) -> bool:
        return not torch.version.hip

    @staticmethod
    def read(input: Tensor, weight: Tensor, eps: float, out: Tensor | None) -> Reading:
        if out is None or out is input:
            flags = NEW if out is None else IN_PLACE
            return (input.shape, input.dtype, input.get_device(), eps, flags), None, (input, weight)
        return (input.shape, input.dtype, input.get_device(), eps, OUT), None, (input, weight, out)


class FusedAdd(_Norm, FusedNorm):
    name = "fused_add_rmsnorm"
    target = "flashinfer.norm:fused_add_rmsnorm"
    writes = ("input", "residual")

    @staticmethod
    def read(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Reading:
        key = (input.shape, input.dtype, input.get_device(), eps, NEW)
        return key, None, (input, residual, weight)


class Gemma(Plain):
    name = "gemma_rmsnorm"
    target = "flashinfer.norm:gemma_rmsnorm"
    op_class = GemmaRMSNorm

    def takes_heads(self) -> bool:
        return norm_backend() == "cute-dsl"


class GemmaFused(FusedAdd):
    name = "gemma_fused_add_rmsnorm"
    target = "flashinfer.norm:gemma_fused_add_rmsnorm"
    op_class = GemmaFusedAddRMSNorm


class LayerNormAdapter(Layer, Compilable):
    name = "layernorm"
    target = "flashinfer.norm:layernorm"
    op_class = LayerNorm
    stateless = True
    tensor_names = ("hidden_states",)  # no workload records the layout of the others

    @staticmethod
    def read(input: Tensor, gemma: Tensor, beta: Tensor, eps: float) -> Reading:
        return (input.shape, input.dtype, input.get_device(), eps), None, (input, gemma, beta)

    def describe(self, key: Any) -> Call:
        shape, dtype, device, eps = key
        require(not torch.version.hip, "the ROCm port has no kernel for it")
        require(len(shape) == 2, "input is not a matrix")
        require(shape.numel(), "input is empty")
        require(dtype == torch.bfloat16, "the dtype is not bfloat16")
        op = LayerNorm(dtype_name(dtype), shape[1], number(eps, "eps"))
        return Call(op, self.form(), Size(shape[0]), device)

    def check(self, call: Call, tensors: Tensors) -> None:
        x, gamma, beta = tensors
        require(x.is_contiguous(), "input is not contiguous")  # 0.5.3 ignores its strides
        require_like(gamma, "gamma", x.shape[1:], torch.float32, call.device)
        require_like(beta, "beta", x.shape[1:], torch.float32, call.device)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        example = torch.empty_like(tensors[0])
        launch, new = bind(*tensors, example), allocator(example)

        def serve(_: None, x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
            out = new()
            launch(x, gamma, beta, out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        return lambda _, *tensors: function(*tensors)[0].contiguous()

    def backend(self) -> str:
        return norm_backend()

    def constants(self, op: LayerNorm) -> tuple[float]:
        return (op.eps,)


def norm_backend() -> str:
    """Recent releases have two implementations, and choose one as they are imported."""
    return "cuda" if getattr(sys.modules["flashinfer.norm"], "_USE_CUDA_NORM", True) else "cute-dsl"


ADAPTERS = (Plain(), FusedAdd(), Gemma(), GemmaFused(), LayerNormAdapter())
