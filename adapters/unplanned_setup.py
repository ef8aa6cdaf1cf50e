"""Rebuilds a stock attention call that has no plan, from a workload."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import Arguments, CallSetup, Copies, Form, Inputs
from fib_apply.adapters.batches import (
    FRESH,
    INTERLEAVED,
    LONG,
    OUT,
    PACKED,
    RAGGED,
    SCALED,
    SHORT_SINKS,
    TABLE,
    Attention,
    Batch,
    Index,
)
from fib_apply.adapters.layouts import lay_out
from fib_apply.hardware import ALIGNMENT
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sizes import Case

SCALES = (0.5, 0.25)  # of keys and values


def without_empty_requests(case: Case) -> Case:
    """Servers give each query its own key, and the hosts' kernels rely on that."""
    queries = case.queries or (1,) * case.rows
    lengths = tuple(max(*pair) for pair in zip(case.lengths, queries, strict=True))
    return case if lengths == case.lengths else replace(case, lengths=lengths, pages=None)


def setup(
    addressing: str,
    arguments: Callable[[Batch, tuple[int, int]], Arguments],
    op: Attention,
    form: Form,
    case: Case,
    inputs: Inputs,
    copies: Copies,
) -> CallSetup:
    (q,), names = lay_out(inputs["q"], case.layout.get("q", {})), [*inputs][1:3]
    k, v = (fp8.as_stored(inputs[name]) for name in names)
    count = copies(k.nbytes + v.nbytes)
    if addressing == RAGGED:
        both = (lay_out(x, case.layout.get(n, {}), count) for n, x in (("k", k), ("v", v)))
        caches = [*zip(*both, strict=True)]
    elif PACKED in form.flags:
        caches = _packed(k, v, INTERLEAVED in form.flags, case.layout.get("k_cache", {}), count)
    else:
        caches = paged_cache.rebuilt(k, v, case.layout, count)
    index = _index(addressing, op, case, inputs)
    if LONG in form.flags:
        index = index._replace(lengths=index.lengths.long())
    if SCALED in form.flags or op.kv_dtype:
        k_scale, v_scale = (q.new_full((1,), each, dtype=torch.float32) for each in SCALES)
        index = index._replace(k_scale=k_scale, v_scale=v_scale)
    sinks = {"sinks": inputs["sinks"]} if op.sinks else {}
    if SHORT_SINKS in form.flags:
        sinks["sinks"] = inputs["sinks"].to(q.dtype)
    index = index._replace(**sinks)
    out = q.new_empty(*q.shape[:2], v.shape[-1]) if OUT in form.flags else None
    # Prefill says that a request may have two queries, or the host might decode instead.
    maxima = (max(2, *case.queries) if case.queries else 1, max(case.lengths))
    fresh = {}
    if FRESH in form.flags:
        for name, cache, scale in zip(("key", "value"), (k, v), index[4:6], strict=True):
            newest = _newest(cache, index, case).to(q.dtype) * (1 if scale is None else scale[0])
            (fresh[name],) = lay_out(newest, case.layout.get(name, {}))
    batches = (Batch(q, keys, values, out, index, (*fresh.values(),)) for keys, values in caches)
    calls = [arguments(each, maxima) for each in batches]

    def replan(shorter: Case) -> None:
        shorter = replace(without_empty_requests(shorter), layout=case.layout)
        tensors = paged_cache.table_within(k, op, shorter)
        for old, new in zip(index[:4], _index(addressing, op, shorter, tensors), strict=False):
            if old is not None:
                old[tuple(map(slice, new.shape))] = new

    def results(returned: Tensor | None) -> dict[str, Tensor]:
        return {"output": out if returned is None else returned}  # type: ignore[dict-item]

    held = {"q": q, **dict(zip(names, caches[0], strict=True)), **fresh, **sinks}
    destinations = [] if out is None else [out]
    return CallSetup(calls, held, destinations, results, None if case.queries else replan)


def _index(addressing: str, op: Attention, case: Case, inputs: Inputs) -> Index:
    query_starts, starts = inputs.get("qo_indptr"), inputs["kv_indptr"]
    if addressing != TABLE:
        return Index(query_starts, starts, inputs.get("kv_indices"), inputs.get("kv_last_page_len"))
    if isinstance(op, GqaDecode):
        query_starts = torch.arange(case.rows + 1).to(starts)
    pages = starts.diff()
    width = max(int(pages.max()), case.layout.get("block_table", {}).get("width", 1))
    table = starts.new_zeros(case.rows, width)
    table[torch.arange(width, device=starts.device) < pages[:, None]] = inputs["kv_indices"]
    return Index(query_starts, None, table, starts.new_tensor(case.lengths))


def _newest(cache: Tensor, index: Index, case: Case) -> Tensor:
    """What a cache holds at each query's own position."""
    own = [
        range(keys - count, keys) for count, keys in zip(case.queries, case.lengths, strict=True)
    ]
    request = [n for n, each in enumerate(own) for _ in each]
    position = index.indices.new_tensor([*itertools.chain(*own)])
    pages = index.indices[request, position // cache.shape[1]]
    return cache.view(torch.uint8)[pages, position % cache.shape[1]].view(cache.dtype)


def _packed(
    k: Tensor, v: Tensor, interleaved: bool, facts: Mapping[str, Any], copies: int
) -> list[tuple[Tensor, Tensor]]:
    (pages, page_size, heads, dim), vector = k.shape, ALIGNMENT // k.itemsize
    keys = lay_out(torch.unflatten(k, 3, (-1, vector)).permute(0, 2, 3, 1, 4), facts, copies)
    runs = torch.unflatten(v, 1, (-1, vector if interleaved else page_size)).permute(0, 3, 1, 4, 2)
    strides = [keys[0].stride(0), dim * page_size, page_size, 1]
    values = runs.reshape(pages, heads, dim, page_size)
    return [*zip(keys, lay_out(values, {**facts, "strides": strides}, copies), strict=True)]
