"""Causal prefill over vLLM's packed cache, whose layout `clamped_loop.py` describes.

A request of several queries may bring its newest keys and values in tensors of their own, which
count in place of the cache's. Rows and workers are those of `prefill_schedule`; nothing is split.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fib_apply.hardware import Gpu
from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import clamped_loop
from fib_apply.kernels.attention import prefill_schedule as schedule
from fib_apply.kernels.attention.prefill import refusal as refusal
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.sinks import SinkPagedPrefill

OPS = (PagedPrefill, SinkPagedPrefill)
OPERANDS = "packed"
UNSPECIALISED = [
    *("starts", "table", "lengths", "k_scale", "v_scale", "lse", "batch", "rows", "table_stride"),
    *("q_stride", "q_head_stride", "k_stride", "k_head_stride", "v_stride", "v_head_stride"),
]


@triton.jit
def _absorb(  # type: ignore[no-untyped-def]
    state, query, keys, values, scale, own, position, end,
    WINDOW: tl.constexpr, ON_EDGE: tl.constexpr,
):  # fmt: skip
    scores, values = tl.dot(query, tl.trans(keys.to(query.dtype))), values.to(query.dtype)
    if ON_EDGE:
        scores = tl.where(tiles.visible(own, position, end, True, WINDOW), scores, float("-inf"))
    return tiles.absorb(scores, scale, values, state[0], state[1], state[2], True)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _attend(  # type: ignore[no-untyped-def]
    q, k, v, out, new_k, new_v, starts, table, lengths, k_scale, v_scale, lse,
    batch, rows, table_stride, q_stride, q_head_stride, k_stride, k_head_stride, v_stride,
    v_head_stride, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, RUN: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, FRESH: tl.constexpr,
    SCALED: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """Strides of q and of the new keys come in units of 8 elements, which keeps loads wide."""
    kv_head, slot = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    if PDL:  # first, since the launch ahead of this one may be writing the lengths
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    worker = schedule.first_worker(batch, rows, GROUP, ROWS) - 1 - slot  # the longest first
    request = schedule.request_of(worker, (starts, 0, 0, batch), tl.arange(0, 32), GROUP, ROWS, 1)
    first_row, length = tl.load(starts + request), tl.load(lengths + request)
    queries = tl.load(starts + request + 1) - first_row
    tile_row = (worker - schedule.first_worker(request, first_row, GROUP, ROWS)) * ROWS
    if (tile_row < 0) | (tile_row >= queries * GROUP):
        return

    row, prefix = tile_row + tl.arange(0, ROWS), length - queries
    own, live = prefix + row // GROUP, row < queries * GROUP
    token, head = (first_row + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    q_at = (token * q_stride + head.to(tl.int64) * q_head_stride) * 8
    query = tiles.load_rows(q, q_at, live, DIM, q.dtype.element_ty)
    if SINKS:
        sinks = tiles.load_sinks(lse, head, live, 0)
    start, end = schedule.keys_of(tile_row, queries, length, GROUP, ROWS, True, WINDOW)
    clear = prefix + tile_row // GROUP + 1 if WINDOW < 0 else start * 0  # every row sees these
    cached = tl.where(queries > 1, tl.maximum(prefix, 0), end) if FRESH else end
    top, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    state = top, total, tl.zeros([ROWS, DIM], tl.float32)
    step, scale = tl.arange(0, TOKENS), scale * tiles.LOG2E

    if cached > start:
        X: tl.constexpr = 128 // k.dtype.element_ty.primitive_bitwidth
        k += kv_head.to(tl.int64) * HEAD_STRIDE
        v += kv_head.to(tl.int64) * HEAD_STRIDE
        factor = scale * tl.load(k_scale) if SCALED else scale
        begin, first_page = start // CHUNK * CHUNK, request * table_stride
        edge = begin + tl.maximum(tl.minimum(clear, cached) - begin, 0) // TOKENS * TOKENS
        last = ((cached - 1) // CHUNK * CHUNK).to(tl.uint32)
        chunks = step.to(tl.uint32) // CHUNK * CHUNK
        pages = clamped_loop.pages_at(table, first_page, begin.to(tl.uint32) + chunks, last, PAGE)
        for on_edge in tl.static_range(0 if WINDOW < 0 else 1, 2):
            for block in range(edge if on_edge else begin, cached if on_edge else edge, TOKENS):
                chunk = tl.cast(block, tl.uint32) + chunks
                k_at, v_at = clamped_loop.packed_places(
                    pages, tl.minimum(chunk, last), PAGE, PAGE_STRIDE, RUN, CHUNK, DIM, X
                )
                pages = clamped_loop.pages_at(table, first_page, chunk + TOKENS, last, PAGE)
                position, keys, values = block + step, tl.load(k + k_at), tl.load(v + v_at)
                if on_edge:  # the rest of a chunk may hold NaN
                    held = (position >= start) & (position < cached)
                    values = tl.where(held[:, None], values.to(query.dtype), 0.0)
                state = _absorb(
                    state, query, keys, values, factor, own, position, cached, WINDOW, on_edge
                )
        if SCALED:
            state = state[0], state[1], state[2] * tl.load(v_scale)

    if FRESH:
        begin = tl.maximum(start, cached)
        edge = begin + tl.maximum(clear - begin, 0) // TOKENS * TOKENS
        new_k += kv_head.to(tl.int64) * k_head_stride * 8
        new_v += kv_head.to(tl.int64) * v_head_stride * 8
        for on_edge in tl.static_range(0 if WINDOW < 0 else 1, 2):
            for block in range(edge if on_edge else begin, end if on_edge else edge, TOKENS):
                position = block + step
                # A position past the end reads the last token again, which is then hidden.
                at = (tl.minimum(position, end - 1) + (first_row - prefix)).to(tl.int64)
                keys = tiles.load_rows(new_k, at * k_stride * 8, None, DIM, query.dtype)
                values = tiles.load_rows(new_v, at * v_stride * 8, None, DIM, query.dtype)
                state = _absorb(
                    state, query, keys, values, scale, own, position, end, WINDOW, on_edge
                )
    top, total, output = state
    kept = 1.0
    if SINKS:
        top, total, kept = tiles.absorb_sinks(sinks, top, total, kept)
    result, top = tiles.finish(top, total, output, top != float("-inf"), kept, float("-inf"))
    place = token * (GROUP * KV_HEADS) + head
    tl.store(out + place[:, None] * DIM + tl.arange(0, DIM), result, live[:, None])
    if LSE:
        tl.store(lse + place, top, live)


def supports(op: PagedPrefill) -> bool:
    plain = op.causal and op.layout == "NHD" and not (op.alibi or op.masked or op.soft_cap)
    return plain and op.head_dim in (64, 128, 256)


def launches(
    op: PagedPrefill,
    config: Config,
    gpu: Gpu,
    tensors: Sequence[Tensor | None],
    scalars: Sequence[float],
    *,
    v_run: int,
    room: tuple[int, int] | None = None,
) -> list[Launch]:
    """The kernel's own, of which the new keys and values, the scales and the LSE may be None.

    With `room`, each call supplies its scalars: for up to so many requests and queries.
    """
    q, k, _, out, new_k, _, _, _, _, k_scale, _, lse = tensors
    assert q is not None and k is not None and out is not None
    group, (requests, queries) = op.num_qo_heads // op.num_kv_heads, room or scalars[:2]
    wide = op.head_dim > 128  # which takes smaller tiles, in as much memory
    rows = min(config["rows"], 16 * config["num_warps"]) if wide else config["rows"]
    tokens = max(config["tokens"] >> wide, 16)
    constants = {
        **{"GROUP": group, "KV_HEADS": op.num_kv_heads, "DIM": op.head_dim},
        **{"WINDOW": op.window_left, "PAGE": k.shape[3]},
        **{"PAGE_STRIDE": k.stride(0), "HEAD_STRIDE": k.stride(1)},
        **{"RUN": v_run, "CHUNK": math.gcd(v_run, tokens), "ROWS": rows, "TOKENS": tokens},
        **{"FRESH": new_k is not None, "SCALED": k_scale is not None},
        **{"LSE": lse is not None and not op.sinks, "SINKS": op.sinks},
        "PDL": config.get("pdl", 0),
    }
    grid = (int(queries * group + requests * (rows - 1)) // rows * op.num_kv_heads, 1, 1)
    given = [q if each is None else each for each in tensors]
    return [Launch(_attend, grid, given, 6, scalars, constants, config, bool(room))]


def from_inputs(
    op: PagedPrefill, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[Tensor, ...]]:
    """A cache whose pages hold one token each is packed already, so it is read as such."""
    q, starts, firsts, pages = (inputs[x] for x in ("q", "qo_indptr", "kv_indptr", "kv_indices"))
    k, v = (fp8.as_stored(inputs[name]).flatten(0, 1) for name in op.cache_names)
    size, out = op.page_size, q.new_empty(q.shape)
    lengths = ((firsts.diff() - 1) * size + inputs.get("kv_last_page_len", 1)).clamp(min=0)
    position = torch.arange(max(len(pages) * size, 1), dtype=torch.int32, device=q.device)
    places = (firsts[:-1, None] + position // size).clamp(max=len(pages))
    table = torch.cat([pages, pages.new_zeros(1)])[places] * size + position % size
    row = torch.arange(len(q), dtype=torch.int32, device=q.device)
    request = torch.searchsorted(starts[1:], row, right=True)
    newest = table[request, (row - starts[request + 1] + lengths[request]).clamp(min=0)]
    new_k, new_v = (each.view(torch.uint8)[newest].view(k.dtype).to(q.dtype) for each in (k, v))
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    small = (starts, table, lengths, None, None, inputs.get("sinks", lse))
    tensors = (q, k[:, :, None, None], v, out, new_k, new_v, *small)
    strides = (step // 8 for each in (q, new_k, new_v) for step in each.stride()[:2])
    scalars = (len(lengths), len(q), table.stride(0), *strides, inputs["sm_scale"])
    steps = launches(op, config, gpu, tensors, scalars, v_run=1)
    return steps, (out,) if op.sinks else (out, lse)
