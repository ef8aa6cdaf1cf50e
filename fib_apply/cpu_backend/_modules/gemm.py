"""The kernels behind `bmm_fp8`, and `mm_bf16` of flashinfer 0.6. Each serves every back end."""

import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import check
from fib_apply.cpu_backend._replacing import replace


@torch.no_grad()
def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, pdl: bool, out: Tensor, *_: Any) -> None:
    check("b", b.T, (None, a.shape[1]), [a.dtype])
    out.copy_(a.float() @ b.float() + (0 if bias is None else bias.float()))


@torch.no_grad()
def _multiply_fp8(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, *rest: Any
) -> None:
    bias = next((each.float() for each in rest[2:3] if each is not None), 0)
    out.copy_(a.float() @ b.float() * a_scale * b_scale + bias)


def patch() -> None:
    if function := getattr(sys.modules["flashinfer"], "bmm_fp8", None):
        replace("flashinfer.utils", get_compute_capability=lambda _: (8, 9))  # the first with fp8
        replace(
            function.__module__,
            bf16_gemm_sm100=_multiply,
            fp8_gemm_sm100=_multiply_fp8,
            _get_cache_buf=lambda *_: None,
            _get_stream_cache_buf=lambda *_: None,
            _cudnn_available_or_raise_for_backend=lambda backend: True,
        )
