"""flashinfer's rope module. Angles are computed in float64, where a GPU uses fast float32 maths."""

import math
from typing import Any

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check, require
from fib_apply.cpu_backend._replacing import replace


class RopeModule(CompiledModule):
    """Every kernel's first four arguments are q, k and their outputs."""

    def apply_rope_pos_ids_cos_sin_cache(self, *arguments: Any) -> None:
        *operands, cache, positions, interleave = arguments
        check("cos_sin_cache", cache, (None, None), [torch.float32], contiguous=True)
        check("pos_ids", positions, operands[0].shape[:1], _index_dtypes())
        _turn(operands, slice(None), cache[positions], interleave)

    def apply_rope_pos_ids(self, *arguments: Any) -> None:
        operands, (positions, rotary_dim, interleave, *scaling) = arguments[:4], arguments[4:]
        check("pos_ids", positions, operands[0].shape[:1], _index_dtypes())
        _turn(operands, slice(None), _cos_sin(positions, rotary_dim, *scaling), interleave)

    def apply_rope(self, *arguments: Any) -> None:
        operands, (indptr, offsets, rotary_dim, interleave, *scaling) = arguments[:4], arguments[4:]
        check("offsets", offsets, (None,), _index_dtypes())
        check("indptr", indptr, (len(offsets) + 1,), [offsets.dtype])
        for offset, start, end in zip(offsets, indptr, indptr[1:], strict=False):
            cos_sin = _cos_sin(offset + torch.arange(end - start), rotary_dim, *scaling)
            _turn(operands, slice(start, end), cos_sin, interleave)

    # These differ only in three more scaling arguments.
    apply_llama31_rope_pos_ids = apply_rope_pos_ids
    apply_llama31_rope = apply_rope


def _index_dtypes() -> list[torch.dtype]:
    """The ROCm port's kernels read any index as int32."""
    return [torch.int32] if torch.version.hip else [torch.int32, torch.int64]


def _cos_sin(positions: Tensor, width: int, scale: float, theta: float, *llama31: float) -> Tensor:
    frequencies = theta ** (-2 * torch.arange(width // 2, dtype=torch.float64) / width)
    scaled = frequencies / scale
    if llama31:
        low, high, old_context = llama31
        smooth = (old_context * frequencies / math.tau - low) / (high - low)
        scaled = scaled.lerp(frequencies, smooth.clamp(0, 1))
    angles = positions[:, None] * scaled
    return torch.cat([angles.cos(), angles.sin()], 1).float()


@torch.no_grad()
def _turn(operands: Any, tokens: slice, cos_sin: Tensor, interleave: bool) -> None:
    q, k, q_out, k_out = operands
    check("q", q, (None, None, None), HALF)
    check("k", k, (q.shape[0], None, q.shape[2]), [q.dtype])
    cos, sin = cos_sin.unsqueeze(1).chunk(2, dim=-1)
    width = cos_sin.shape[1]
    require(width <= q.shape[2], "head_dim must be >= rotary_dim")
    if interleave:
        first, second = slice(0, width, 2), slice(1, width, 2)
    else:
        first, second = slice(0, width // 2), slice(width // 2, width)
    for source, out in ((q, q_out), (k, k_out)):
        x = source[tokens].float()  # A copy, so `out` may be `source`.
        out[tokens, :, first] = x[..., first] * cos - x[..., second] * sin
        out[tokens, :, second] = x[..., second] * cos + x[..., first] * sin
        out[tokens, :, width:] = x[..., width:]


def patch() -> None:
    replace("flashinfer.rope", get_rope_module=RopeModule)
