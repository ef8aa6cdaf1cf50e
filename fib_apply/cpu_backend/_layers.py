"""The rest of a Llama layer: rotary embedding, cache append and the gated activation."""

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import FP8, HALF, CompiledModule, check, token_major


class RopeModule(CompiledModule):
    @torch.no_grad()
    def apply_rope_pos_ids_cos_sin_cache(
        self,
        q: Tensor,
        k: Tensor,
        q_out: Tensor,
        k_out: Tensor,
        cos_sin_cache: Tensor,
        positions: Tensor,
        interleave: bool,
    ) -> None:
        check("q", q, (None, None, None), HALF)
        check("k", k, (q.shape[0], None, q.shape[2]), [q.dtype])
        check("cos_sin_cache", cos_sin_cache, (None, None), [torch.float32], contiguous=True)
        check("pos_ids", positions, q.shape[:1], [torch.int32, torch.int64])
        cos, sin = cos_sin_cache[positions].unsqueeze(1).chunk(2, dim=-1)
        width = cos_sin_cache.shape[1]
        if interleave:
            first, second = slice(0, width, 2), slice(1, width, 2)
        else:
            first, second = slice(0, width // 2), slice(width // 2, width)
        for source, out in ((q, q_out), (k, k_out)):
            x = source.float()  # A copy, so `out` may be `source`.
            out[..., first] = x[..., first] * cos - x[..., second] * sin
            out[..., second] = x[..., second] * cos + x[..., first] * sin
            out[..., width:] = x[..., width:]


class PageModule(CompiledModule):
    @torch.no_grad()
    def append_paged_kv_cache(
        self,
        keys: Tensor,
        values: Tensor,
        requests: Tensor,
        positions: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        indices: Tensor,
        indptr: Tensor,
        last_page_len: Tensor,
        layout: int,
    ) -> None:
        check("append_key", keys, (None, None, None), [k_cache.dtype])
        k_cache, v_cache = token_major(k_cache, v_cache, layout, keys.shape[2], HALF + FP8)
        _, page_size, heads, _ = k_cache.shape
        check("append_key", keys, (None, heads, None), [k_cache.dtype])
        check("append_value", values, keys.shape, [k_cache.dtype])
        check("batch_indices", requests, keys.shape[:1], [torch.int32])
        check("positions", positions, keys.shape[:1], [torch.int32])
        check("kv_indices", indices, (None,), [torch.int32])
        check("kv_indptr", indptr, (len(last_page_len) + 1,), [torch.int32])
        pages, slots = indices[indptr[requests] + positions // page_size], positions % page_size
        k_cache[pages, slots] = keys
        v_cache[pages, slots] = values


class ActivationModule(CompiledModule):
    @torch.no_grad()
    def silu_and_mul(self, out: Tensor, input: Tensor, pdl: bool) -> None:
        check("input", input, input.shape, HALF, contiguous=True)
        check("out", out, (*input.shape[:-1], input.shape[-1] // 2), [input.dtype], contiguous=True)
        gate, up = input.float().chunk(2, dim=-1)
        out.copy_(torch.nn.functional.silu(gate) * up)
