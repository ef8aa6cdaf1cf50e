"""The forms of a paged KV cache: a tuple of keys and values, or one tensor with both on axis 1.

Here a cache is a sequence of its one or two tensors. With pages of one token, they may lack
the token axis.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import require, require_like
from fib_apply.adapters.layouts import lay_out, layout_of
from fib_apply.hardware import ALIGNMENT
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.base import Op
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.sizes import Case

MOST_PAGES_TRACED = 1 << 22  # of a table whose used length the host does not know
Paged = AppendPagedKV | GqaDecode | PagedPrefill


def halves(cache: Sequence[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    """Keys and values, as views of four dimensions."""
    both = cache[0].unbind(1) if len(cache) == 1 else cache
    k, v = (half.unsqueeze(1 + layout.index("N")) if half.ndim == 3 else half for half in both)
    return k, v


def check(
    cache: Sequence[Tensor], op: Paged, device: int, dtype: torch.dtype | None = None
) -> None:
    """`dtype` is the cache's, if that is not the op's."""
    dtype = dtype or op.torch_dtype
    vector = ALIGNMENT // dtype.itemsize
    first, stacked = cache[0], len(cache) == 1
    require(first.ndim - stacked in (3, 4), "the cache has an unexpected shape")
    require(not stacked or first.shape[1] == 2, "the cache has an unexpected shape")
    k, v = halves(cache, op.layout)
    page = [op.page_size, op.num_kv_heads][:: 1 if op.layout == "NHD" else -1]
    for half in (k, v):
        require_like(half, "the cache", (len(k), *page, op.head_dim), dtype, device)
        require(not any(step % vector for step in half.stride()[:-1]), "the cache is unaligned")
    require(k.stride() == v.stride(), "keys and values differ in strides")
    require(not stacked or not first.stride(1) % vector, "the cache is unaligned")


def strides(cache: Sequence[Tensor], layout: str) -> tuple[int, int, int, int]:
    """Of a page, a token and a head, then where the values start in their tensor."""
    k, _ = halves(cache, layout)
    page, token, head, _ = (k if layout == "NHD" else k.transpose(1, 2)).stride()
    return page, token, head, cache[0].stride(1) if len(cache) == 1 else 0


def outline(cache: Sequence[Tensor], layout: str) -> dict[str, Any]:
    """For a workload's layout."""
    k, _ = halves(cache, layout)
    if len(cache) == 2:
        return layout_of(k_cache=k)
    page, *rest = k.stride()
    stacked = k.as_strided((len(k), 2, *k.shape[1:]), (page, cache[0].stride(1), *rest))
    return {"kv_cache": {}, **layout_of(kv_cache=stacked)}


def rebuilt(k: Tensor, v: Tensor, layout: Mapping[str, Any], copies: int) -> list[Any]:
    """Copies of the argument that `outline` described, holding `k` and `v`."""
    if "kv_cache" in layout:
        return lay_out(torch.stack([k, v], 1), layout["kv_cache"], copies)
    both = (lay_out(half, layout.get("k_cache", {}), copies) for half in (k, v))
    return list(zip(*both, strict=True))


def table_within(cache: Tensor, op: Op, case: Case) -> dict[str, Tensor]:
    """The index tensors of another case, on the device of `cache` and naming only its pages."""
    table = {name: each.to(cache.device) for name, each in op.index_tensors(case).items()}
    table["kv_indices"] %= len(cache)
    return table
