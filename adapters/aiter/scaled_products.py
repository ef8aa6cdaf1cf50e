"""aiter's products in fp8. `gemm_a8w8` is reached through `gemm_a8w8_CK`, which it calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.aiter.registered import Registered
from fib_apply.adapters.base import (
    Arguments,
    CallSetup,
    Copies,
    Form,
    Inputs,
    Reading,
    Tensors,
    require,
)
from fib_apply.adapters.scaled_products import ScaledProduct, reading
from fib_apply.ops.scaled_gemm import ROW, ScaledGemm
from fib_apply.ops.sizes import Case

MODULE = "aiter.ops.gemm_op_a8w8"


class ByRow(Registered, ScaledProduct):
    name = "aiter_gemm_a8w8"
    target = f"{MODULE}:gemm_a8w8_CK"
    scalings = (ROW,)
    takes_bias = True

    @staticmethod
    def read(
        XQ: Tensor,
        WQ: Tensor,
        x_scale: Tensor,
        w_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Reading:
        return reading((XQ, WQ, x_scale, w_scale), dtype, bias)

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        """It reads a row's scale by its address, whichever way the scales are turned."""
        require(all(each.is_contiguous() for each in tensors[2:4]), "a scale is not contiguous")
        return *tensors[:2], *(each.view(-1, 1) for each in tensors[2:4]), *tensors[4:]

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        return (*super().arguments(op, form, x)[0], x.get("bias"), op.torch_dtype), {}


class ShuffledByRow(ByRow):
    name = "aiter_gemm_a8w8_bpreshuffle"
    target = f"{MODULE}:gemm_a8w8_bpreshuffle"
    takes_bias, shuffled = False, True


class ByBlock(Registered, ScaledProduct):
    name = "aiter_gemm_a8w8_blockscale"
    target = f"{MODULE}:gemm_a8w8_blockscale"

    @staticmethod
    def read(
        XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype
    ) -> Reading:
        return reading((XQ, WQ, x_scale, w_scale), dtype)


class ShuffledByBlock(ByBlock):
    """It reads the input's scales column by column, whatever their strides say."""

    name = "aiter_gemm_a8w8_blockscale_bpreshuffle"
    target = f"{MODULE}:gemm_a8w8_blockscale_bpreshuffle"
    shuffled = turned_scales = True

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        a, b, a_scale, b_scale = tensors
        dense = a_scale.ndim == 2 and (a_scale.is_contiguous() or a_scale.T.is_contiguous())
        require(dense, "A_scale is not contiguous")
        return a, b, a_scale.as_strided(a_scale.shape, (1, len(a_scale))), b_scale

    def setup(self, op: Any, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        turned = {**inputs, "A_scale": inputs["A_scale"].T.contiguous().T}
        return super().setup(op, form, case, turned, copies)


class TritonByBlock(ScaledProduct):
    """SGLang's usual one on gfx942."""

    name = "aiter_triton_gemm_a8w8_blockscale"
    target = "aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale:gemm_a8w8_blockscale"
    padded_weights = turned_scales = True

    @staticmethod
    def read(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Reading:
        return reading((x, w, x_scale, w_scale), dtype)


ADAPTERS = (ByRow(), ShuffledByRow(), ByBlock(), ShuffledByBlock(), TritonByBlock())
