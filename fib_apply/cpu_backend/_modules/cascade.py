"""The module behind flashinfer's merging of attention states."""

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import HALF, CompiledModule, check, require
from fib_apply.cpu_backend._replacing import replace


class CascadeModule(CompiledModule):
    @torch.no_grad()
    def merge_states(self, v: Tensor, s: Tensor, v_merged: Tensor, s_merged: Tensor) -> None:
        check("v", v, (None,) * 4, HALF, contiguous=True)
        check("s", s, v.shape[:3], [torch.float32], contiguous=True)
        require(v.shape[3] in (64, 128, 256, 512), f"Unsupported head_dim: {v.shape[3]}")
        top = s.amax(1, keepdim=True)
        weights = (s - top).nan_to_num(-torch.inf).exp2()
        total = weights.sum(1)
        v_merged.copy_((v * weights[..., None]).sum(1) / total.clamp(min=1)[..., None])
        s_merged.copy_(top[:, 0] + total.log2())

    def merge_state(
        self, v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, *merged: Tensor
    ) -> None:
        check("v_a", v_a, (None,) * 3, HALF, contiguous=True)
        check("v_b", v_b, v_a.shape, [v_a.dtype], contiguous=True)
        for s in (s_a, s_b):
            check("s", s, v_a.shape[:2], [torch.float32], contiguous=True)
        self.merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1), *merged)

    @torch.no_grad()
    def merge_state_in_place(
        self, v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None
    ) -> None:
        merged = torch.empty_like(v), torch.empty_like(s)
        self.merge_state(v, s, v_other, s_other, *merged)
        rows = slice(None) if mask is None else mask.bool()
        v[rows], s[rows] = merged[0][rows], merged[1][rows]


def patch() -> None:
    replace("flashinfer.cascade", get_cascade_module=CascadeModule)
