"""The kernels behind `SegmentGEMMWrapper`."""

import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check, require
from fib_apply.cpu_backend._replacing import replace


class SegmentModule(CompiledModule):
    def cutlass_segment_gemm(self, workspace: Tensor, problems: Any, *_: Any) -> None:
        _multiply(True, *problems)  # adds to out: its epilogue has a beta of 1

    def cutlass_segment_gemm_sm90(
        self, floats: Tensor, ints: Tensor, problems: Any, *_: Any
    ) -> None:
        _multiply(False, *problems)


def _arguments(*problems: Any) -> tuple[Any, ...]:
    """flashinfer makes seven tables of sizes and addresses. Here the first holds the tensors."""
    return (problems, *[None] * 6)


@torch.no_grad()
def _multiply(
    add: bool,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    column_major: bool,
    batch_size: int,
    indptr: Tensor,
    indices: Tensor,
) -> None:
    check("weights", weights, (None, None, None), [x.dtype], contiguous=True)
    weights = weights.transpose(1, 2) if column_major else weights
    check("x", x, (None, weights.shape[1]), HALF, contiguous=True)
    check("out", out, (len(x), weights.shape[2]), [x.dtype], contiguous=True)
    require(x.shape[1] % 8 == out.shape[1] % 8 == 0, "rows must be multiples of 16 bytes")
    for segment in range(batch_size):
        rows = slice(int(indptr[segment]), int(indptr[segment + 1]))
        if rows.stop > rows.start:
            matrix = weights[int(indices[segment]) if len(indices) else segment]
            out[rows] = x[rows].float() @ matrix.float() + (out[rows] if add else 0)


def patch() -> None:
    # The ROCm port has none.
    if wrapper := getattr(sys.modules["flashinfer"], "SegmentGEMMWrapper", None):
        replace(
            wrapper.__module__,
            determine_gemm_backend=lambda device: "sm80",
            launch_compute_sm80_group_gemm_args=_arguments,
            launch_compute_sm90_group_gemm_args=_arguments,
            get_gemm_module=SegmentModule,
            get_gemm_sm90_module=SegmentModule,
        )
