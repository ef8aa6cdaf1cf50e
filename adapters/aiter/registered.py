"""aiter's norms and dense product. Each is a torch op, called by a function without a signature."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from threading import get_ident
from typing import Any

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
    Tensors,
    require,
)
from fib_apply.adapters.layers import IN_PLACE, NEW, OUT
from fib_apply.adapters.layouts import laid_out, lay_out
from fib_apply.adapters.norms import FusedNorm, PlainNorm
from fib_apply.adapters.products import Product, product_call
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sizes import Case
from fib_apply.torch_internals import schema_of

_DTYPES = {5: torch.float16, 15: torch.bfloat16}  # as a schema numbers them


def _default(argument: Any) -> Any:
    value = argument.default_value
    return _DTYPES.get(value, value) if argument.name == "dtype" else value


class Registered(Adapter):
    def declared(self, original: Callable[..., Any]) -> Callable[..., Any]:
        kinds = {each.kind for each in inspect.signature(original).parameters.values()}
        if Parameter.VAR_POSITIONAL not in kinds:
            return original
        schema = schema_of(getattr(torch.ops.aiter, self.target.partition(":")[2]).default)
        parameters = [
            Parameter(
                each.name,
                Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=_default(each) if each.has_default_value() else Parameter.empty,
            )
            for each in schema.arguments
        ]

        def stub() -> None: ...

        stub.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return stub


class RmsNorm(Registered, PlainNorm):
    name = "aiter_rms_norm"
    target = "aiter.ops.rmsnorm:rms_norm"

    @staticmethod
    def read(input: Tensor, weight: Tensor, epsilon: float) -> Reading:
        return (input.shape, input.dtype, input.get_device(), epsilon, NEW), None, (input, weight)


class Norm2d(RmsNorm):
    name = "aiter_rmsnorm2d"
    target = "aiter.ops.rmsnorm:rmsnorm2d_fwd"


class AddNorm(Registered, FusedNorm):
    """vLLM calls it in place. Both servers also give it two tensors of its own to write."""

    name = "aiter_rmsnorm2d_with_add"
    target = "aiter.ops.rmsnorm:rmsnorm2d_fwd_with_add"
    tensor_names = (*FusedNorm.tensor_names, "out", "residual_out")
    writes, usual_flags = ("out", "residual_out"), OUT

    @staticmethod
    def read(
        out: Tensor,
        input: Tensor,
        residual_in: Tensor,
        residual_out: Tensor,
        weight: Tensor,
        epsilon: float,
    ) -> Reading:
        in_place = out is input and residual_out is residual_in
        key = (input.shape, input.dtype, input.get_device(), epsilon, IN_PLACE if in_place else OUT)
        tensors = (input, residual_in, weight)
        return key, None, tensors if in_place else (*tensors, out, residual_out)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        if call.form.flags == IN_PLACE:
            return super().with_kernel(call, bind, context, tensors)
        launch = bind(tensors[0], tensors[4], tensors[2], tensors[3])

        def serve(
            _: None, x: Tensor, residual: Tensor, weight: Tensor, out: Tensor, total: Tensor
        ) -> None:
            require(total.data_ptr() != x.data_ptr(), "residual_out is the input")
            launch(x, total.copy_(residual), weight, out)  # the kernel adds in place

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        if call.form.flags == IN_PLACE:
            return super().with_function(call, function)

        def serve(
            _: None, x: Tensor, residual: Tensor, weight: Tensor, out: Tensor, total: Tensor
        ) -> None:
            (result,) = function(x.contiguous(), residual.contiguous(), weight)
            torch.add(x, residual, out=total)
            out.copy_(result)

        return serve

    def setup(
        self, op: RMSNorm, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        laid = laid_out(inputs, case.layout)
        x, residual = laid["hidden_states"], laid["residual"]
        names = () if tuple(form.flags) == IN_PLACE else self.writes
        given = [lay_out(x, case.layout.get(name, {}))[0] for name in names]
        out, total = given or (x, residual)
        calls: list[Any] = [((out, x, residual, total, laid["weight"], op.eps), {})]
        return CallSetup(calls, laid, given, lambda _: {"output": out, "residual": total})


class TunedGemm(Registered, Product):
    name = "aiter_gemm_a16w16"
    target = "aiter.tuned_gemm:gemm_a16w16"

    @staticmethod
    def read(A: Tensor, B: Tensor, bias: Tensor | None, otype: torch.dtype | None) -> Reading:
        require(not getattr(B, "is_shuffled", False), "the weights are shuffled")
        key = (A.shape, B.shape, A.dtype, A.get_device(), bias is None, otype, get_ident())
        return key, None, (A, B) if bias is None else (A, B, bias)

    def describe(self, key: Any) -> Call:
        shape, weights, dtype, device, plain, otype, _ = key
        require(otype in (None, dtype), "the output has another dtype")
        require(len(shape) > 1, "the input is not a matrix")
        return product_call(self.form(), shape, weights, dtype, device, plain)


ADAPTERS = (RmsNorm(), Norm2d(), AddNorm(), TunedGemm())
