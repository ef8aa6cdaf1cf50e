"""vLLM's products: `wvSplitK` and `wvSplitKrc` for a few rows, and its Triton kernel for fp8."""

from collections.abc import Sequence
from dataclasses import replace
from threading import get_ident
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import Arguments, Call, Form, Inputs, Reading, require
from fib_apply.adapters.products import Product, product_call
from fib_apply.adapters.scaled_products import ScaledProduct, reading
from fib_apply.adapters.vllm import batch_invariant
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.scaled_gemm import BLOCK_SIZE, ScaledGemm
from fib_apply.ops.sizes import Case


class SplitKrc(Product):
    name = "vllm_wvsplitkrc"
    target = "vllm._custom_ops:wvSplitKrc"
    ignored = ("cu_count",)
    rows: ClassVar[range] = range(10, 129)  # those that vLLM sends here

    @staticmethod
    def read(a: Tensor, b: Tensor, bias: Tensor | None) -> Reading:
        key = (a.shape, b.shape, a.dtype, a.get_device(), bias is None, get_ident())
        return key, None, (a, b) if bias is None else (a, b, bias)

    def describe(self, key: Any) -> Call:
        shape, weights, dtype, device, plain, _ = key
        require(len(shape) == 2, "the input is not a matrix")
        require(shape[0] in self.rows, "vLLM's kernel is for another number of rows")
        return product_call(self.form(), shape, weights, dtype, device, plain)

    def runnable(self, form: Form, case: Case) -> Case:
        return replace(case, rows=min(max(case.rows, self.rows[0]), self.rows[-1]))

    def arguments(self, op: Gemm, form: Form, x: Inputs) -> Arguments:
        units = hardware.identify(x["A"].get_device()).compute_units
        return (x["A"], x["B"], units, x.get("bias")), {}


class SplitK(SplitKrc):
    """It takes the weights first."""

    name = "vllm_wvsplitk"
    target = "vllm._custom_ops:wvSplitK"
    rows = range(1, 6)

    @staticmethod
    def read(a: Tensor, b: Tensor, bias: Tensor | None) -> Reading:
        return SplitKrc.read(b, a, bias)

    def arguments(self, op: Gemm, form: Form, x: Inputs) -> Arguments:
        return super().arguments(op, form, {**x, "A": x["B"], "B": x["A"]})


class BlockScaled(ScaledProduct):
    name = "vllm_block_scaled_mm"
    target = "vllm.model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm"
    padded_weights = True  # as vLLM's are on ROCm
    turned_scales = True

    @staticmethod
    def read(
        A: Tensor,
        B: Tensor,
        As: Tensor,
        Bs: Tensor,
        block_size: Sequence[int],
        output_dtype: torch.dtype,
    ) -> Reading:
        return reading((A, B, As, Bs), output_dtype, option=tuple(block_size))

    def form_with(self, option: Any, flags: tuple[str, ...]) -> Form:
        require(option == (BLOCK_SIZE, BLOCK_SIZE), "the blocks are not 128 by 128")
        require(not batch_invariant(), "VLLM_BATCH_INVARIANT is set")
        return self.form(flags)

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        return (*super().arguments(op, form, x)[0], [BLOCK_SIZE, BLOCK_SIZE], op.torch_dtype), {}


ADAPTERS = (SplitK(), SplitKrc(), BlockScaled())
