"""flashinfer's norm module. Plain torch code, so that torch.compile can trace through it."""

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check, require
from fib_apply.cpu_backend._replacing import replace


class NormModule(CompiledModule):
    def rmsnorm(self, out: Tensor, input: Tensor, weight: Tensor, eps: float, pdl: bool) -> None:
        # Only upstream has the per-head form.
        rank = 3 if input.ndim == 3 and torch.version.hip is None else 2
        _norm(out, input, weight, eps, rank, weight_bias=0.0)

    def gemma_rmsnorm(
        self, out: Tensor, input: Tensor, weight: Tensor, eps: float, pdl: bool
    ) -> None:
        _norm(out, input, weight, eps, 2, weight_bias=1.0)

    def fused_add_rmsnorm(
        self, input: Tensor, residual: Tensor, weight: Tensor, eps: float, pdl: bool
    ) -> None:
        _add_and_norm(input, residual, weight, eps, weight_bias=0.0)

    def gemma_fused_add_rmsnorm(
        self, input: Tensor, residual: Tensor, weight: Tensor, eps: float, pdl: bool
    ) -> None:
        _add_and_norm(input, residual, weight, eps, weight_bias=1.0)

    @torch.no_grad()
    def layernorm(
        self, out: Tensor, input: Tensor, gamma: Tensor, beta: Tensor, eps: float
    ) -> None:
        require(torch.version.hip is None, "the ROCm port has no layernorm")
        check("input", input, (None, None), [torch.bfloat16], contiguous=True)
        check("gamma", gamma, input.shape[1:], [torch.float32])
        check("beta", beta, input.shape[1:], [torch.float32])
        out.copy_(torch.nn.functional.layer_norm(input.float(), gamma.shape, gamma, beta, eps))


@torch.no_grad()
def _norm(
    out: Tensor, input: Tensor, weight: Tensor, eps: float, rank: int, weight_bias: float
) -> None:
    check("input", input, (None,) * rank, HALF)
    check("output", out, input.shape, [input.dtype])
    check("weight", weight, input.shape[-1:], [input.dtype])
    out.copy_(_normalised(input.float(), weight, eps, weight_bias))


@torch.no_grad()
def _add_and_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_bias: float
) -> None:
    check("input", input, (None, None), HALF)
    check("residual", residual, input.shape, [input.dtype])
    check("weight", weight, input.shape[-1:], [input.dtype])
    total = input.float() + residual.float()
    residual.copy_(total)
    input.copy_(_normalised(total, weight, eps, weight_bias))


def _normalised(x: Tensor, weight: Tensor, eps: float, weight_bias: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.float() + weight_bias)


def patch() -> None:
    # Without the flag, 0.7 prefers its CuTe kernels to the module.
    replace("flashinfer.norm", get_norm_module=NormModule, _USE_CUDA_NORM=True)
