"""`flashinfer.norm.layernorm`."""

from collections.abc import Sequence
from typing import Any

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
    Reading,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.compilable import Compilable
from fib_apply.adapters.flashinfer.rmsnorm import norm_backend
from fib_apply.adapters.layouts import allocator, laid_out, layout_of
from fib_apply.ops.layernorm import LayerNorm
from fib_apply.ops.sizes import Case, Size


class LayerNormAdapter(Compilable):
    name = "layernorm"
    target = "flashinfer.norm:layernorm"
    op_class = LayerNorm
    stateless = True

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
        return Call(op, self.usual_forms()[0], Size(shape[0]), device)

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

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        return Snapshot(layout_of(hidden_states=tensors[0]), {"batch_size": call.size.rows})

    def usual_forms(self) -> Sequence[Form]:
        return [Form(self.name, (), norm_backend())]

    def setup(
        self, op: LayerNorm, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        laid = laid_out(inputs, case.layout)
        return CallSetup([((*laid.values(), op.eps), {})], laid, [], lambda out: {"output": out})


ADAPTERS = (LayerNormAdapter(),)
