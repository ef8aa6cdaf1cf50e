"""The kernels behind `mm_bf16`, which came with flashinfer 0.6. One serves for every back end."""

import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import check
from fib_apply.cpu_backend._replacing import compute_capability, replace


@torch.no_grad()
def _multiply(a: Tensor, b: Tensor, bias: Tensor | None, pdl: bool, out: Tensor, *_: Any) -> None:
    check("b", b.T, (None, a.shape[1]), [a.dtype])
    out.copy_(a.float() @ b.float() + (0 if bias is None else bias.float()))


def patch() -> None:
    if function := getattr(sys.modules["flashinfer"], "mm_bf16", None):
        replace("flashinfer.utils", get_compute_capability=compute_capability)
        replace(
            function.__module__,
            bf16_gemm_sm100=_multiply,
            _get_stream_cache_buf=lambda *_: None,
            _cudnn_available_or_raise_for_backend=lambda backend: True,
        )
