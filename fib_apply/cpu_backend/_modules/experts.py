"""The kernel behind `cutlass_fused_moe`, for SwiGLU without biases, plain or in blocks of fp8."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._replacing import replace, torch_without_cuda
from fib_apply.ops import fp8
from fib_apply.ops.fused_experts import UP_FIRST, fused_experts


@torch.no_grad()
def _run(
    out: Tensor, x: Tensor, ids: Tensor, shares: Tensor, *rest: Any, **options: Any
) -> list[Tensor]:
    up_gate, first_bias, down, second_bias, dtype, scales = rest[:6]
    blocks = options["use_deepseek_fp8_block_scale"]
    plain = first_bias is None and second_bias is None and bool(scales) == blocks
    if (
        not plain
        or any(map(torch.is_tensor, rest[6:]))
        or options["activation_type"].name != "Swiglu"
    ):
        raise NotImplementedError("the CPU back end has only the plain expert layer")
    rounding = (fp8.E4M3FN, 448.0) if blocks else None
    maths = str(dtype).removeprefix("torch."), "silu", UP_FIRST, 1.0, rounding
    out.copy_(fused_experts(x, ids, shares, up_gate, down, *maths, *(scales or ())))
    return [out, ids.new_empty(1), shares.new_empty(len(down), len(x)), ids.new_empty(len(down))]


def patch() -> None:
    if function := getattr(sys.modules["flashinfer"], "cutlass_fused_moe", None):
        view = torch_without_cuda()
        view.cuda.get_device_capability = lambda: (9, 0)
        replace(
            function.__module__,
            torch=view,
            get_compute_capability=lambda _: (9, 0),
            is_cuda_version_at_least=lambda _: True,
            device_support_pdl=lambda _: False,
            get_cutlass_fused_moe_module=lambda _: SimpleNamespace(cutlass_fused_moe=_run),
        )
