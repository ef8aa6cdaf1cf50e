"""The rest of a Llama layer: cache append and the gated activations."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fib_apply.cpu_backend._compiled import FP8, HALF, CompiledModule, check, token_major
from fib_apply.cpu_backend._replacing import replace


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
    def silu_and_mul(self, out: Tensor, input: Tensor, pdl: bool) -> None:
        _gated(out, input, silu)

    def gelu_and_mul(self, out: Tensor, input: Tensor, pdl: bool) -> None:
        _gated(out, input, gelu)

    def gelu_tanh_and_mul(self, out: Tensor, input: Tensor, pdl: bool) -> None:
        _gated(out, input, lambda gate: gelu(gate, approximate="tanh"))


@torch.no_grad()
def _gated(out: Tensor, input: Tensor, activation: Callable[[Tensor], Tensor]) -> None:
    check("input", input, input.shape, HALF, contiguous=True)
    check("out", out, (*input.shape[:-1], input.shape[-1] // 2), [input.dtype], contiguous=True)
    gate, up = input.float().chunk(2, dim=-1)
    out.copy_(activation(gate) * up)


def patch() -> None:
    replace("flashinfer.page", get_page_module=PageModule)
    replace("flashinfer.activation", get_act_and_mul_module=lambda name: ActivationModule())
