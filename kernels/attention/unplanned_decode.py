"""Paged decode for calls that have no plan: all that it needs is read on the device.

It keeps nothing between calls, so any stream or graph may launch it. Each program reads every
request's length, and so finds its own piece of work. A second launch merges split requests.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.attention import attention_splits as splitting
from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import clamped_loop, decode_loop
from fib_apply.kernels.attention.gqa_decode import MERGE_PER_LANE, QUERY_ROWS, VECTOR, tiling
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sinks import SinkDecode

OPS = (GqaDecode, SinkDecode)
OPERANDS = "unplanned"
BATCHES = (64, 256, 1024)  # a binary serves up to so many requests
UNSPECIALISED = [
    *("lse", "starts", "indices", "lengths", "k_scale", "v_scale"),
    *("batch", "table_stride", "q_stride", "q_head_stride"),
]


@triton.jit
def _schedule(  # type: ignore[no-untyped-def]
    starts, lengths, batch, shares,
    TABLE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, TOKENS: tl.constexpr,
    BATCH: tl.constexpr, MIN_TILES: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """For all requests: their `starts`, their lengths, their splits, and the first of those.

    There are at most `batch + shares` splits. A request without a query has none.
    """
    request = tl.arange(0, BATCH)
    live = request < batch
    start = tl.load(starts + request, live, 0)
    count = tl.load(starts + request + 1, live, 0) - start
    if TABLE:
        live &= count == 1
        length = tl.load(lengths + request, live, 0)
    elif PAGE > 1:
        length = tl.where(count > 0, (count - 1) * PAGE + tl.load(lengths + request, live, 0), 0)
    else:
        length = count
    reach = tl.cdiv(tl.minimum(length, WINDOW + 1) if WINDOW >= 0 else length, TOKENS)
    share = tl.maximum(tl.cdiv(tl.sum(reach), shares), MIN_TILES)
    splits = tl.where(live, tl.minimum(tl.maximum(tl.cdiv(reach, share), 1), MAX_SPLITS), 0)
    return start, length, splits, tl.cumsum(splits, 0) - splits


@triton.jit
def _pick(values, mine):  # type: ignore[no-untyped-def]
    return tl.sum(tl.where(mine, values, 0))


@triton.jit(do_not_specialize=UNSPECIALISED)
def _attend(  # type: ignore[no-untyped-def]
    q, k, v, out, partials, lse, starts, indices, lengths, k_scale, v_scale,
    batch, table_stride, q_stride, q_head_stride, scale,
    TABLE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, TOKENS: tl.constexpr,
    BATCH: tl.constexpr, MIN_TILES: tl.constexpr, MAX_SPLITS: tl.constexpr, SHARES: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr,
    KV_HEADS: tl.constexpr, QUERIES: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    V_RUN: tl.constexpr, V_CHUNK: tl.constexpr, SCALED: tl.constexpr, PTX: tl.constexpr,
    CLAMPED: tl.constexpr, CACHE: tl.constexpr, PEELED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    program = tl.program_id(0)
    kv_head, block = program % KV_HEADS, program // KV_HEADS % BLOCKS
    slot, shares = program // (KV_HEADS * BLOCKS), tl.minimum(batch * MAX_SPLITS, SHARES)
    if PDL:  # first, since the launch ahead of this one may be writing the lengths
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    firsts, ends, counts, slots = _schedule(
        starts, lengths, batch, shares, TABLE, PAGE, WINDOW, TOKENS, BATCH, MIN_TILES, MAX_SPLITS
    )
    mine = (slots <= slot) & (slot < slots + counts)
    splits = _pick(counts, mine)
    if splits == 0:
        return
    request, first, end = _pick(tl.arange(0, BATCH), mine), _pick(firsts, mine), _pick(ends, mine)
    split, row = slot - _pick(slots, mine), first if TABLE else request
    first_page = request * table_stride if TABLE else first
    # Tiles are dealt out evenly, so that no split is empty.
    begin = tl.maximum(end - WINDOW - 1, 0) if WINDOW >= 0 else end * 0
    reach = tl.cdiv(end - begin, TOKENS)
    start = begin + reach * split // splits * TOKENS
    end = tl.minimum(end, begin + reach * (split + 1) // splits * TOKENS)

    member = block * QUERIES + tl.arange(0, QUERIES)
    heads, live = kv_head * GROUP + member, member < GROUP
    # These strides come in units of 8 elements: seeing that, the compiler uses wide loads.
    q_at = (row.to(tl.int64) * q_stride + heads.to(tl.int64) * q_head_stride) * 8
    k += kv_head.to(tl.int64) * HEAD_STRIDE
    v += kv_head.to(tl.int64) * HEAD_STRIDE
    factor = tl.load(v_scale) if SCALED else 1.0
    scale *= tiles.LOG2E
    if SCALED:
        scale *= tl.load(k_scale)
    if SINKS:
        sinks = tiles.load_sinks(lse, heads, live, split)
    if CLAMPED:
        top, totals, output = clamped_loop.attend(
            q, q_at, heads, live, k, v, indices, first_page, start, end, scale,
            PAGE, PAGE_STRIDE, TOKEN_STRIDE, V_RUN, V_CHUNK, DIM, CAP, TOKENS, CACHE, PEELED,
        )  # fmt: skip
    else:
        top, totals, output = decode_loop.attend(
            q, q_at, heads, live, k, v, indices + first_page, start, end, scale,
            PAGE, PAGE_STRIDE, TOKEN_STRIDE, HEADS, DIM, CAP, ALIBI, TOKENS, PTX,
        )  # fmt: skip
    total = tl.sum(totals, 1)
    if SINKS:
        top, total, factor = tiles.absorb_sinks(sinks, top, total, factor)
    result, top = tiles.finish(top, total, output, end > start, factor, float("-inf"))

    dims = tl.arange(0, DIM)
    if splits == 1:
        tl.store(out + (row * HEADS + heads)[:, None] * DIM + dims, result, live[:, None])
        if LSE:
            tl.store(lse + row * HEADS + heads, top, live)
    else:
        at = slot * HEADS + heads
        tl.store(partials + at[:, None] * DIM + dims, result, live[:, None])
        tl.store(partials + (shares + batch) * (HEADS * DIM) + at, top, live)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _merge_splits(  # type: ignore[no-untyped-def]
    q, k, v, out, partials, lse, starts, indices, lengths, k_scale, v_scale,
    batch, table_stride, q_stride, q_head_stride, scale,
    TABLE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, TOKENS: tl.constexpr,
    BATCH: tl.constexpr, MIN_TILES: tl.constexpr, MAX_SPLITS: tl.constexpr, SHARES: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr,
    MERGE_HEADS: tl.constexpr, MERGE_STEP: tl.constexpr,
):  # fmt: skip
    """A program for each request and few heads."""
    request, shares = tl.program_id(1), tl.minimum(batch * MAX_SPLITS, SHARES)
    firsts, _, counts, slots = _schedule(
        starts, lengths, batch, shares, TABLE, PAGE, WINDOW, TOKENS, BATCH, MIN_TILES, MAX_SPLITS
    )
    mine = tl.arange(0, BATCH) == request
    splits, first_slot = _pick(counts, mine), _pick(slots, mine)
    row = _pick(firsts, mine) if TABLE else request
    if PDL:  # even with nothing to merge: whatever follows waits for this launch alone
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if splits > 1:
        heads = tl.program_id(0) * MERGE_HEADS + tl.arange(0, MERGE_HEADS)
        live, at = heads < HEADS, row * HEADS + heads
        partial_lse = partials + (shares + batch) * (HEADS * DIM)
        merged, merged_lse = splitting.merge(
            partials, partial_lse, first_slot, splits, heads, live, HEADS, DIM, MERGE_STEP
        )
        tl.store(out + at[:, None] * DIM + tl.arange(0, DIM), merged, live[:, None])
        if LSE:
            tl.store(lse + at, merged_lse, live)


def supports(op: GqaDecode) -> bool:
    return op.head_dim in (64, 128, 256, 512)


def launches(
    op: GqaDecode,
    config: Config,
    gpu: Gpu,
    tensors: Sequence[Tensor],
    operands: Sequence[Tensor | None],
    scalars: tuple[int, int, int, int, float],
    scratch: Callable[[int], Tensor],
    *,
    cache_strides: Sequence[int],
    v_run: int = 0,
) -> list[Launch]:
    """`tensors` are q, k, v and out. `scratch(count)` gives float32 memory for each launch.

    `operands` are the kernels' next six, of which the LSE and the scales may be None. If `indices`
    is a block table, `starts` are those of the queries, and `lengths` count tokens. Otherwise they
    are a page table's `indptr` and `last_page_len`. With a table, each launch is supplied its
    scalars, since the table's stride may change.

    `cache_strides` are those of a page, a token and a head. With `v_run`, the cache is packed.
    """
    lse, _, indices, _, k_scale, _ = operands
    assert indices is not None
    batch, heads, dim, table = scalars[0], op.num_qo_heads, op.head_dim, indices.ndim == 2
    if batch > BATCHES[-1]:
        raise Declined("the batch is too large")
    tokens, config = tiling(op, config, gpu)
    per_slot = op.num_kv_heads * triton.cdiv(heads // op.num_kv_heads, QUERY_ROWS)
    most_shares = max(gpu.compute_units * config["programs_per_unit"] // per_slot, 1)
    shares = min(most_shares, batch * config["max_splits"])
    partials = scratch((shares + batch) * heads * (dim + 1))
    every = (*tensors, partials, *(partials if each is None else each for each in operands))
    merge_heads = 1 if batch <= 32 else 4
    at_once = config["num_warps"] * gpu.lanes * MERGE_PER_LANE // 2 // (merge_heads * dim)
    constants = {
        **dict(zip(("PAGE_STRIDE", "TOKEN_STRIDE", "HEAD_STRIDE"), cache_strides, strict=True)),
        "TABLE": table,
        "PAGE": op.page_size,
        "WINDOW": op.window_left,
        "TOKENS": tokens,
        "BATCH": next(most for most in BATCHES if batch <= most),
        "MIN_TILES": config["min_tiles"],
        "MAX_SPLITS": config["max_splits"],
        "SHARES": most_shares,
        "HEADS": heads,
        "DIM": dim,
        "LSE": lse is not None and not op.sinks,
        "SINKS": op.sinks,
        "PDL": config.get("pdl", 0),
        "KV_HEADS": op.num_kv_heads,
        "QUERIES": QUERY_ROWS,
        "CAP": op.soft_cap,
        "ALIBI": op.alibi,
        "V_RUN": v_run,
        "V_CHUNK": math.gcd(v_run or 1, tokens),
        "CLAMPED": bool(v_run or config.get("clamped")) and not op.alibi,
        "PEELED": bool(v_run and config.get("peeled")) and op.window_left < 0,
        # Past the caches, unless several programs read the same keys.
        "CACHE": ".cg" if config.get("streams") and per_slot == op.num_kv_heads else "",
        "SCALED": k_scale is not None,
        "PTX": gpu.arch.startswith("sm"),
        "MERGE_HEADS": merge_heads,
        "MERGE_STEP": max(min(at_once, config["max_splits"]), 1),
    }

    def launch(kernel: Any, *grid: int) -> Launch:
        own = {name: constants[name] for name in kernel.arg_names if name in constants}
        return Launch(kernel, (grid[0], grid[1], 1), every, 5, scalars, own, config, table)

    return [
        launch(_attend, (shares + batch) * per_slot, 1),
        launch(_merge_splits, triton.cdiv(heads, merge_heads), batch),
    ]


def from_inputs(
    op: GqaDecode, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[Tensor, ...]]:
    q, k, v = inputs["q"], fp8.as_stored(inputs["k_cache"]), fp8.as_stored(inputs["v_cache"])
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    table = inputs["kv_indptr"], inputs["kv_indices"], inputs.get("kv_last_page_len")
    steps = launches(
        op,
        config,
        gpu,
        (q, k, v, out),
        (inputs.get("sinks", lse), *table, None, None),
        (len(q), 0, q.stride(0) // VECTOR, q.stride(1) // VECTOR, inputs["sm_scale"]),
        lse.new_empty,
        cache_strides=(k if op.layout == "NHD" else k.transpose(1, 2)).stride()[:3],
    )
    return steps, (out,) if op.sinks else (out, lse)
