"""`flashinfer.mm_bf16` and `bmm_fp8`."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Call, Form, Inputs, Reading, Tensors, require
from fib_apply.adapters.products import OUT, Product, product_call
from fib_apply.adapters.scaled_products import ScaledProduct, as_matrix, reading
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.scaled_gemm import TENSOR, ScaledGemm

PDL = "pdl"


class MmBf16(Product):
    name = "mm_bf16"
    target = "flashinfer.gemm:mm_bf16"

    @staticmethod
    def read(
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        pdl: bool | None,
        out: Tensor | None,
        out_dtype: torch.dtype,
        backend: str,
    ) -> Reading:
        problem = (a.shape, b.shape, a.dtype, a.get_device(), bias is None)
        tensors = (a, b) if bias is None else (a, b, bias)
        key = (problem, out is None, pdl, out_dtype, backend, get_ident())
        return key, None, tensors if out is None else (*tensors, out)

    def serves(self, op: Any) -> bool:
        return super().serves(op) and op.dtype == "bfloat16"

    def weights(self, tensor: Tensor) -> Tensor:
        return tensor.T

    def describe(self, key: Any) -> Call:
        (shape, weights, dtype, device, plain), new, pdl, out_dtype, backend, _ = key
        require(dtype == out_dtype == torch.bfloat16, "the input or the output is not bfloat16")
        require(len(shape) == 2, "the input is not a matrix")
        # Which back end takes a bias or `pdl` differs by release. What it rejects gets no evidence.
        form = Form(self.name, (OUT,) * (not new) + (PDL,) * bool(pdl), str(backend))
        return product_call(form, shape, weights[::-1], dtype, device, plain)

    def check(self, call: Call, tensors: Tensors) -> None:
        for name, tensor in self.operands(call, tensors).items():
            require(tensor.is_contiguous(), f"{name} is not contiguous")
        super().check(call, tensors)

    def backend(self) -> str:
        return "cublaslt"  # the one that needs no further package

    def arguments(self, op: Gemm, form: Form, x: Inputs) -> Arguments:
        options = {"pdl": PDL in form.flags, "out": x.get("C"), "backend": form.backend}
        return (x["A"], x["B"].T, x.get("bias")), options


class BmmFp8(ScaledProduct):
    """With a batch of one, which is how servers call it for a linear layer."""

    name = "bmm_fp8"
    target = "flashinfer.gemm:bmm_fp8"
    scalings = (TENSOR,)

    @staticmethod
    def read(
        A: Tensor,
        B: Tensor,
        A_scale: Tensor,
        B_scale: Tensor,
        dtype: torch.dtype,
        out: Tensor | None,
        backend: str = "cublas",
    ) -> Reading:
        return reading((A, B, A_scale, B_scale), dtype, None, out, backend)

    def sizes(self, a: torch.Size, b: torch.Size) -> tuple[int, int, int]:
        require(len(a) == len(b) == 3 and a[0] == b[0] == 1, "the batch is not of one product")
        return super().sizes(a[1:], b[:0:-1])

    def form_with(self, option: Any, flags: tuple[str, ...]) -> Form:
        return Form(self.name, flags, str(option))

    def backend(self) -> str:
        return "cublas"

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        a, b, a_scale, b_scale, *out = tensors
        require(all(x.ndim == 3 and len(x) == 1 for x in out), "out has an unexpected shape")
        return a[0], b[0].T, as_matrix(a_scale), as_matrix(b_scale), *(x[0] for x in out)

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        scales = x["A_scale"].view(()), x["B_scale"].view(())
        out = x["C"][None] if "C" in x else None
        return (x["A"][None], x["B"].T[None], *scales, op.torch_dtype, out, form.backend), {}


ADAPTERS = (MmBf16(), BmmFp8())
