"""`flashinfer.bmm_fp8` with a batch of one, which is how servers call it for a linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Form, Inputs, Reading, Tensors, require
from fib_apply.adapters.scaled_products import ScaledProduct, as_matrix, reading
from fib_apply.ops.scaled_gemm import TENSOR, ScaledGemm


class BmmFp8(ScaledProduct):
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

    def form(self, option: Any, flags: tuple[str, ...]) -> Form:
        return Form(self.name, flags, str(option))

    def usual_forms(self) -> Sequence[Form]:
        return [self.form("cublas", ())]

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        a, b, a_scale, b_scale, *out = tensors
        require(all(x.ndim == 3 and len(x) == 1 for x in out), "out has an unexpected shape")
        return a[0], b[0].T, as_matrix(a_scale), as_matrix(b_scale), *(x[0] for x in out)

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        scales, out = (
            (x["A_scale"].view(()), x["B_scale"].view(())),
            x["C"][None] if "C" in x else None,
        )
        return (x["A"][None], x["B"].T[None], *scales, op.torch_dtype, out, form.backend), {}


ADAPTERS = (BmmFp8(),)
