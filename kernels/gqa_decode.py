"""Paged decode attention that divides a batch by tokens, on the device.

The grid depends on the batch size alone, so a captured launch stays right and balanced when
lengths change. Each program derives the same schedule from `indptr`: requests are cut into
splits of about equal length, numbered through the batch as slots. A program attends one slot
for one KV head. A request with several splits is merged by whichever finishes last, or by a
second launch.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.launcher import Config, Launch
from fib_apply.ops.gqa_decode import MOST_REQUESTS, GqaDecode

OPS = (GqaDecode,)
VECTOR = 8  # elements in a 16-byte load
QUERY_ROWS = 16  # the least that a matrix instruction takes
MERGE_PER_LANE = 64  # partial results that a lane holds at once
INDEX_TENSORS = ["lse", "indptr", "indices", "last_page_len", "counters"]
SCHEDULE = ["batch", "shares", "min_tiles", "max_splits"]
STRIDES = ["q_stride", "q_head_stride", "page_stride", "token_stride", "kv_head_stride", "v_offset"]


@triton.jit
def _extent(  # type: ignore[no-untyped-def]
    indptr, last_page_len, request, live, PAGE: tl.constexpr, WINDOW: tl.constexpr
):
    """Where a request's pages start, and the first and end positions that it attends."""
    first_page = tl.load(indptr + request, live, 0)
    pages = tl.load(indptr + request + 1, live, 0) - first_page
    end = tl.where(pages > 0, (pages - 1) * PAGE + tl.load(last_page_len + request, live, 0), 0)
    start = tl.maximum(end - WINDOW - 1, 0) if WINDOW >= 0 else end * 0
    return first_page, start, end


@triton.jit
def _splits(  # type: ignore[no-untyped-def]
    indptr,
    last_page_len,
    batch,
    shares,
    min_tiles,
    max_splits,
    BATCH: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """The number of splits of each request. They add up to less than `shares + batch`."""
    requests = tl.arange(0, BATCH)
    _, start, end = _extent(indptr, last_page_len, requests, requests < batch, PAGE, WINDOW)
    tiles = tl.cdiv(end - start, TOKENS)
    share = tl.maximum(tl.cdiv(tl.sum(tiles), shares), min_tiles)
    return tl.minimum(tl.maximum(tl.cdiv(tiles, share), 1), max_splits)


@triton.jit
def _merge(  # type: ignore[no-untyped-def]
    partials,
    partial_lse,
    first_slot,
    splits,
    heads,
    live,
    dims,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
):
    """Combine a request's splits, for some heads and dimensions. Returns output and LSE."""
    top = tl.full([heads.shape[0]], float("-inf"), tl.float32)
    total = tl.zeros([heads.shape[0]], tl.float32)
    output = tl.zeros([heads.shape[0], dims.shape[0]], tl.float32)
    for start in tl.range(0, splits, STEP, num_stages=1):
        split = start + tl.arange(0, STEP)
        at = (first_slot + split)[:, None] * HEADS + heads[None, :]
        mask = (split < splits)[:, None] & live[None, :]
        # Other programs wrote these, so they must not come from this unit's own cache.
        part = tl.load(
            partials + at[:, :, None] * DIM + dims, mask[:, :, None], 0.0, cache_modifier=".cg"
        )
        scores = tl.load(partial_lse + at, mask, 0.0, cache_modifier=".cg")
        scores = tl.where((split < splits)[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, shrink = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)
        output = output * shrink[:, None] + tl.sum(part * weights[:, :, None], 0)
        total = total * shrink + tl.sum(weights, 0)
        top = new_top
    return output / total[:, None], top + tl.log2(total)


@triton.jit(do_not_specialize=INDEX_TENSORS + SCHEDULE + STRIDES)
def _attend(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    out,
    partials,
    lse,
    indptr,
    indices,
    last_page_len,
    counters,
    batch,
    shares,
    min_tiles,
    max_splits,
    q_stride,
    q_head_stride,
    page_stride,
    token_stride,
    kv_head_stride,
    v_offset,
    scale,
    v_scale,
    empty_lse,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    LSE: tl.constexpr,
    BATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    MERGE_HEADS: tl.constexpr,
    MERGE_STEP: tl.constexpr,
    XCDS: tl.constexpr,
    PDL: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + 15) // 16
    # Programs go round the chiplets in turn. The blocks of one group read the same keys and
    # values, so they are numbered XCDS apart, and share one L2.
    program = tl.program_id(0)
    block = program // XCDS % BLOCKS
    unit = program // (XCDS * BLOCKS) * XCDS + program % XCDS
    slot, kv_head = unit // KV_HEADS, unit % KV_HEADS

    # The plan's lengths were written before the launch ahead of this one, so reading them
    # need not wait for it. flashinfer's own kernel makes the same assumption.
    counts = _splits(
        indptr, last_page_len, batch, shares, min_tiles, max_splits, BATCH, PAGE, WINDOW, TOKENS
    )
    ends = tl.cumsum(counts, 0)
    mine = (ends - counts <= slot) & (slot < ends)
    # One reduction carries three numbers; the extra 1 tells a slot that nobody owns.
    packed = ((tl.arange(0, BATCH) + 1) << 18) | (counts - 1) << 9 | (slot - ends + counts)
    found = tl.sum(tl.where(mine & (tl.arange(0, BATCH) < batch), packed, 0))
    request, splits, split = (found >> 18) - 1, (found >> 9 & 511) + 1, found & 511
    first_page, start, end = _extent(indptr, last_page_len, request, request >= 0, PAGE, WINDOW)
    tiles = tl.cdiv(end - start, TOKENS)
    each, spare = tiles // splits, tiles % splits
    start += (split * each + tl.minimum(split, spare)) * TOKENS
    end = tl.minimum(end, start + (each + (split < spare)) * TOKENS)
    if request < 0:
        return
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()

    dims = tl.arange(0, DIM)
    member = block * 16 + tl.arange(0, 16)
    heads, live = kv_head * GROUP + member, member < GROUP
    # Strides come in units of 8 elements: seeing that, the compiler uses wide loads.
    q_at = (request.to(tl.int64) * q_stride + heads.to(tl.int64) * q_head_stride) * 8
    queries = tl.load(q + q_at[:, None] + dims, live[:, None], 0.0)
    head_at = kv_head.to(tl.int64) * kv_head_stride
    v += v_offset.to(tl.int64) * 8
    indices += first_page

    top = tl.full([16], float("-inf"), tl.float32)
    total = tl.zeros([16], tl.float32)
    output = tl.zeros([16, DIM], tl.float32)
    for tile in range(start, end, TOKENS):
        position = tile + tl.arange(0, TOKENS)
        inside = position < end
        row = tl.load(indices + position // PAGE, inside, 0).to(tl.int64) * page_stride + head_at
        if PAGE > 1:
            row += (position % PAGE).to(tl.int64) * token_stride
        at = (row * 8)[:, None] + dims
        keys = tl.load(k + at, inside[:, None], 0.0)
        values = tl.load(v + at, inside[:, None], 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * scale  # in base 2
        if CAP > 0:
            scores = CAP * 1.4426950408889634 * (1 - 2 / (tl.exp2(scores * (2 / CAP)) + 1))
        scores = tl.where(inside[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        output = tl.dot(weights.to(values.dtype), values, output * shrink[:, None])
        total = total * shrink + tl.sum(weights, 1)
        top = new_top
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    total = tl.where(end > start, total, 1.0)
    output *= (v_scale / total)[:, None]
    top = tl.where(end > start, top + tl.log2(total), empty_lse)

    if splits == 1:
        tl.store(out + (request * HEADS + heads)[:, None] * DIM + dims, output, live[:, None])
        if LSE:
            tl.store(lse + request * HEADS + heads, top, live)
    else:
        partial_lse = partials + (shares + batch) * (HEADS * DIM)
        tl.store(partials + (slot * HEADS + heads)[:, None] * DIM + dims, output, live[:, None])
        tl.store(partial_lse + slot * HEADS + heads, top, live)
        if MERGE_STEP > 0:
            counter = counters + (request * KV_HEADS + kv_head) * BLOCKS + block
            tl.debug_barrier()  # every lane has stored before one of them counts
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1:
                tl.store(counter, 0)
                few = block * 16 + tl.arange(0, MERGE_HEADS)
                its, real = kv_head * GROUP + few, few < GROUP
                merged, merged_lse = _merge(
                    partials, partial_lse, slot - split, splits, its, real, dims, HEADS, DIM,
                    MERGE_STEP,
                )  # fmt: skip
                tl.store(out + (request * HEADS + its)[:, None] * DIM + dims, merged, real[:, None])
                if LSE:
                    tl.store(lse + request * HEADS + its, merged_lse, real)


@triton.jit(do_not_specialize=INDEX_TENSORS + SCHEDULE)
def _merge_splits(  # type: ignore[no-untyped-def]
    q,
    k,
    v,
    out,
    partials,
    lse,
    indptr,
    indices,
    last_page_len,
    counters,
    batch,
    shares,
    min_tiles,
    max_splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    LSE: tl.constexpr,
    BATCH: tl.constexpr,
    TOKENS: tl.constexpr,
    MERGE_HEADS: tl.constexpr,
    MERGE_STEP: tl.constexpr,
    PDL: tl.constexpr,
):
    """The second launch: a program for each request and few heads."""
    request = tl.program_id(1)
    counts = _splits(
        indptr, last_page_len, batch, shares, min_tiles, max_splits, BATCH, PAGE, WINDOW, TOKENS
    )
    requests = tl.arange(0, BATCH)
    found = tl.sum(tl.where(requests < request, counts << 10, (requests == request) * counts))
    first_slot, splits = found >> 10, found & 1023
    if PDL:  # even with nothing to merge: whatever follows waits for this launch alone
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if splits > 1:
        dims = tl.arange(0, DIM)
        heads = tl.program_id(0) * MERGE_HEADS + tl.arange(0, MERGE_HEADS)
        live = heads < HEADS
        partial_lse = partials + (shares + batch) * (HEADS * DIM)
        merged, merged_lse = _merge(
            partials, partial_lse, first_slot, splits, heads, live, dims, HEADS, DIM, MERGE_STEP
        )
        tl.store(out + (request * HEADS + heads)[:, None] * DIM + dims, merged, live[:, None])
        if LSE:
            tl.store(lse + request * HEADS + heads, merged_lse, live)


def supports(op: GqaDecode) -> bool:
    return op.head_dim in (64, 128, 256)


def launches(
    op: GqaDecode,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    *,
    cache_strides: tuple[int, int, int, int],
    sm_scale: float,
    v_scale: float = 1.0,
    empty_lse: float = -math.inf,
    write_lse: bool = True,
    most_tokens: int | None = None,
) -> list[Launch]:
    """`tensors` are the kernels' first ten parameters. `counters` must hold zeros.

    `cache_strides` are those of a page, a token and a head, then the distance from `v` to the
    first value. `most_tokens` trims the grid; a longer batch is slower for it, but still right.
    """
    q, partials, counters = tensors[0], tensors[4], tensors[9]
    batch, heads, dim = q.shape
    group = heads // op.num_kv_heads
    per_slot = op.num_kv_heads * triton.cdiv(group, QUERY_ROWS)
    tokens = max(config["tile_elements"] // dim, 16)
    shares = max(gpu.compute_units * config["programs_per_unit"] // per_slot, 1)
    shares = min(shares, batch * config["max_splits"])
    if most_tokens is not None:
        shares = min(shares, triton.cdiv(most_tokens, tokens * config["min_tiles"]))
    if batch > MOST_REQUESTS or batch * per_slot > len(counters):
        raise Declined("the batch is too large")
    if (shares + batch) * heads * (dim + 1) > len(partials):
        raise Declined("the wrapper's workspace is too small")

    lanes = config["num_warps"] * gpu.lanes
    schedule = {
        "HEADS": heads,
        "DIM": dim,
        "PAGE": op.page_size,
        "WINDOW": op.window_left,
        "LSE": write_lse,
        # Few classes of batch size, since each is another binary.
        "BATCH": next(size for size in (1, 32, 256, 1024, MOST_REQUESTS) if batch <= size),
        "TOKENS": tokens,
        "PDL": config.get("pdl", 0),
    }
    merge_heads = min(triton.next_power_of_2(group), QUERY_ROWS)
    one_launch = config["launches"] == 1
    xcds = config.get("xcds", 1) if group > QUERY_ROWS else 1
    constants = {
        **schedule,
        "KV_HEADS": op.num_kv_heads,
        "CAP": op.soft_cap,
        "MERGE_HEADS": merge_heads,
        "MERGE_STEP": max(lanes * MERGE_PER_LANE // (merge_heads * dim), 1) if one_launch else 0,
        "XCDS": xcds,
    }
    strides = (stride // VECTOR for stride in (*q.stride()[:2], *cache_strides))
    limits = (batch, shares, config["min_tiles"], min(config["max_splits"], 512))  # 9 bits
    scalars = (*limits, *strides, sm_scale * math.log2(math.e), v_scale, empty_lse)
    units = triton.cdiv((shares + batch - 1) * op.num_kv_heads, xcds) * xcds
    grid = (units * per_slot // op.num_kv_heads, 1, 1)
    steps = [Launch(_attend, grid, tensors, 5, scalars, constants, config)]
    if not one_launch:
        merge_heads = 1 if batch <= 32 else 4
        step = min(lanes * MERGE_PER_LANE // 2 // (merge_heads * dim), config["max_splits"])
        constants = {**schedule, "MERGE_HEADS": merge_heads, "MERGE_STEP": max(step, 1)}
        grid = (triton.cdiv(heads, merge_heads), batch, 1)
        steps.append(Launch(_merge_splits, grid, tensors, 5, limits, constants, config))
    return steps


def from_inputs(
    op: GqaDecode, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    q, k, v = inputs["q"], inputs["k_cache"], inputs["v_cache"]
    batch, heads, dim = q.shape
    out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, dtype=torch.float32)
    slots = batch + min(gpu.compute_units * config["programs_per_unit"], batch * 512)
    partials = lse.new_empty(slots * heads * (dim + 1))
    indptr, indices = inputs["kv_indptr"], inputs["kv_indices"]
    last = inputs["kv_last_page_len"] if op.page_size > 1 else indptr.new_ones(batch)
    tensors = (q, k, v, out, partials, lse, indptr, indices, last, indptr.new_zeros(batch * heads))
    page, token, head, _ = (k if op.layout == "NHD" else k.transpose(1, 2)).stride()
    steps = launches(
        op,
        config,
        gpu,
        tensors,
        cache_strides=(page, token, head, 0),
        sm_scale=inputs["sm_scale"],
        most_tokens=max(len(indices), 1) * op.page_size,
    )
    return steps, (out, lse)
