"""Paged decode attention that divides a batch by tokens, on the device.

Each KV head has the workers that `attention_splits` describes. The splits of a request are merged
by a second launch, or by whichever finishes last: with a `team` size, in two rounds. With
`heads`, a program attends so many neighbouring KV heads.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels import amd
from fib_apply.kernels.attention import attention_splits as splitting
from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import clamped_loop, decode_loop, heads_loop
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sinks import SinkDecode

OPS = (GqaDecode, SinkDecode)
VECTOR = 8  # elements in a 16-byte load
QUERY_ROWS = 16  # heads that a program attends: the least that a matrix instruction takes
MERGE_PER_LANE = 64  # partial results that a lane holds at once
CACHE_STRIDES = ("PAGE_STRIDE", "TOKEN_STRIDE", "HEAD_STRIDE", "V_OFFSET")
UNSPECIALISED = [
    *("lse", "indptr", "indices", "last_page_len", "counters"),
    *("batch", "shares", "min_tiles", "max_splits"),
]


@triton.jit
def _is_last(counter, expected):  # type: ignore[no-untyped-def]
    """Count this program in. The last of those expected leaves the counter at zero."""
    amd.await_stores()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit(do_not_specialize=[*UNSPECIALISED, "q_stride", "q_head_stride"])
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
    scale,
    v_scale,
    empty_lse,
    PAGE_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    V_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    ALIBI: tl.constexpr,
    LSE: tl.constexpr,
    SINKS: tl.constexpr,
    QUERIES: tl.constexpr,
    TOKENS: tl.constexpr,
    MERGE_HEADS: tl.constexpr,
    MERGE_STEP: tl.constexpr,
    TEAM: tl.constexpr,
    XCDS: tl.constexpr,
    CLAMPED: tl.constexpr,
    CACHE: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
    TOGETHER: tl.constexpr,
):
    """So many KV heads are attended TOGETHER, and then count as one of the KV_HEADS."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BLOCKS: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    # Programs go round the chiplets in turn. The blocks of one group read the same keys and
    # values, so they are numbered XCDS apart, and share one L2.
    program = tl.program_id(0)
    block = program // XCDS % BLOCKS
    unit = program // (XCDS * BLOCKS) * XCDS + program % XCDS
    worker, kv_head = unit // KV_HEADS, unit % KV_HEADS

    # The plan wrote the lengths before the launch ahead of this one, so reading them need not
    # wait for that launch. flashinfer's own kernel makes the same assumption.
    request = splitting.request_of(worker, indptr, batch, shares, min_tiles, PAGE, WINDOW, TOKENS)
    if request >= batch:
        return
    first_page, start, end = splitting.extent(indptr, last_page_len, request, PAGE, WINDOW)
    start, end, split, splits, first_slot = splitting.split_of(
        worker, request, start, end, indptr, batch, shares, min_tiles, max_splits,
        PAGE, WINDOW, TOKENS,
    )  # fmt: skip
    if split >= splits:
        return

    dims = tl.arange(0, DIM)
    member = block * QUERIES + tl.arange(0, QUERIES)
    if TOGETHER > 1:  # each head's queries begin a matrix instruction's rows
        rows: tl.constexpr = QUERIES // TOGETHER
        own: tl.constexpr = GROUP // TOGETHER
        member = tl.where(member % rows < own, member // rows * own + member % rows, GROUP)
    heads, live = kv_head * GROUP + member, member < GROUP
    # These strides come in units of 8 elements: seeing that, the compiler uses wide loads.
    q_at = (request.to(tl.int64) * q_stride + heads.to(tl.int64) * q_head_stride) * 8
    k += kv_head.to(tl.int64) * HEAD_STRIDE
    v += kv_head.to(tl.int64) * HEAD_STRIDE + V_OFFSET
    own_pages = indices + first_page
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    if SINKS:
        sinks = tiles.load_sinks(lse, heads, live, split)
    if TOGETHER > 1:
        top, totals, output = heads_loop.attend(
            q, q_at, live, k, v, own_pages, start, end, scale,
            PAGE, PAGE_STRIDE, TOKEN_STRIDE, HEAD_STRIDE // TOGETHER, TOGETHER, DIM, CAP, TOKENS,
        )  # fmt: skip
    elif CLAMPED:
        top, totals, output = clamped_loop.attend(
            q, q_at, heads, live, k, v, indices, first_page, start, end, scale,
            PAGE, PAGE_STRIDE, TOKEN_STRIDE, 0, 1, DIM, CAP, TOKENS, CACHE,
        )  # fmt: skip
    else:
        top, totals, output = decode_loop.attend(
            q, q_at, heads, live, k, v, own_pages, start, end, scale,
            PAGE, PAGE_STRIDE, TOKEN_STRIDE, HEADS, DIM, CAP, ALIBI, TOKENS, PTX,
        )  # fmt: skip
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    total = tl.sum(totals, 1)
    if SINKS:
        top, total, v_scale = tiles.absorb_sinks(sinks, top, total, v_scale)
    result, top = tiles.finish(top, total, output, end > start, v_scale, empty_lse)

    if splits == 1:
        tl.store(out + (request * HEADS + heads)[:, None] * DIM + dims, result, live[:, None])
        if LSE:
            tl.store(lse + request * HEADS + heads, top, live)
    else:
        partial_lse = partials + (shares + batch) * (HEADS * DIM)
        at = (first_slot + split) * HEADS + heads
        tl.store(partials + at[:, None] * DIM + dims, result, live[:, None])
        tl.store(partial_lse + at, top, live)
        if MERGE_STEP > 0:
            few = block * QUERIES + tl.arange(0, MERGE_HEADS)
            its, real = kv_head * GROUP + few, few < GROUP
            counters += kv_head * BLOCKS + block
            apart, carries_on = 1, splits > 1
            if TEAM > 0 and splits > TEAM:  # teams merge side by side, into their first slots
                slot = first_slot + split // TEAM * TEAM
                members = tl.minimum(first_slot + splits - slot, TEAM)
                carries_on = _is_last(counters + (batch + slot) * KV_HEADS * BLOCKS, members)
                if carries_on:
                    team, team_lse = splitting.merge(
                        partials, partial_lse, slot, members, its, real, HEADS, DIM, MERGE_STEP
                    )
                    tl.store(
                        partials + (slot * HEADS + its)[:, None] * DIM + dims, team, real[:, None]
                    )
                    tl.store(partial_lse + slot * HEADS + its, team_lse, real)
                apart, splits = TEAM, tl.cdiv(splits, TEAM)
            if carries_on:
                carries_on = _is_last(counters + request * KV_HEADS * BLOCKS, splits)
            if carries_on:
                merged, merged_lse = splitting.merge(
                    partials,
                    partial_lse,
                    first_slot,
                    splits,
                    its,
                    real,
                    HEADS,
                    DIM,
                    MERGE_STEP,
                    apart,
                )
                tl.store(out + (request * HEADS + its)[:, None] * DIM + dims, merged, real[:, None])
                if LSE:
                    tl.store(lse + request * HEADS + its, merged_lse, real)


@triton.jit(do_not_specialize=UNSPECIALISED)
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
    TOKENS: tl.constexpr,
    MERGE_HEADS: tl.constexpr,
    MERGE_STEP: tl.constexpr,
    PDL: tl.constexpr,
):
    """The second launch: a program for each request and few heads."""
    request = tl.program_id(1)
    _, start, end = splitting.extent(indptr, last_page_len, request, PAGE, WINDOW)
    splits, first_spare = splitting.splits_of(
        request, end - start, indptr, batch, shares, min_tiles, max_splits, PAGE, WINDOW, TOKENS
    )
    first_slot = request + first_spare
    if PDL:  # even with nothing to merge: whatever follows waits for this launch alone
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if splits > 1:
        heads = tl.program_id(0) * MERGE_HEADS + tl.arange(0, MERGE_HEADS)
        live = heads < HEADS
        partial_lse = partials + (shares + batch) * (HEADS * DIM)
        merged, merged_lse = splitting.merge(
            partials, partial_lse, first_slot, splits, heads, live, HEADS, DIM, MERGE_STEP
        )
        at = request * HEADS + heads
        tl.store(out + at[:, None] * DIM + tl.arange(0, DIM), merged, live[:, None])
        if LSE:
            tl.store(lse + at, merged_lse, live)


def supports(op: GqaDecode) -> bool:
    return op.head_dim in (64, 128, 256, 512)


def tiling(op: GqaDecode, config: Config, gpu: Gpu) -> tuple[int, Config]:
    """The tokens in a tile, and `config` with the registers that wide heads and fp8 casts need."""
    if op.kv_dtype == fp8.E4M3FNUZ and gpu.arch.startswith("sm"):
        raise Declined("NVIDIA GPUs have no e4m3fnuz")
    if op.head_dim > 256:
        config = {**config, "num_warps": max(config["num_warps"], 4)}
    if op.head_dim > 256 or op.kv_dtype:
        config = {name: value for name, value in config.items() if name != "waves_per_eu"}
    return max(config["tile_elements"] // op.head_dim, 16), config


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
    merge_heads = min(triton.next_power_of_2(group), QUERY_ROWS)
    per_slot = op.num_kv_heads * triton.cdiv(group, QUERY_ROWS)
    tokens, config = tiling(op, config, gpu)
    shares = max(gpu.compute_units * config["programs_per_unit"] // per_slot, 1)
    shares = min(shares, batch * config["max_splits"])
    if most_tokens is not None:
        shares = min(shares, triton.cdiv(most_tokens, tokens * config["min_tiles"]))
    team = config.get("team", 0)
    if (batch + (shares + batch if team else 0)) * per_slot > len(counters):
        raise Declined("the batch is too large")
    if (shares + batch) * heads * (dim + 1) > len(partials):
        raise Declined("the wrapper's workspace is too small")

    plain = group <= QUERY_ROWS and dim <= 128 and not (op.kv_dtype or op.alibi)
    together = math.gcd(config.get("heads", 1), op.num_kv_heads) if plain else 1
    config = {**config, "num_warps": config["num_warps"] * together}
    merge_heads *= together
    lanes = config["num_warps"] * gpu.lanes
    schedule = {
        "HEADS": heads,
        "DIM": dim,
        "PAGE": op.page_size,
        "WINDOW": op.window_left,
        "LSE": write_lse and not op.sinks,
        "TOKENS": tokens,
        "PDL": config.get("pdl", 0),
    }
    one_launch = config["launches"] == 1
    at_once = max(lanes * MERGE_PER_LANE // (merge_heads * dim), 1)
    xcds = config.get("xcds", 1) if group > QUERY_ROWS else 1
    constants = {
        **schedule,
        **dict(zip(CACHE_STRIDES, cache_strides, strict=True)),
        "HEAD_STRIDE": cache_strides[2] * together,
        "QUERIES": QUERY_ROWS * together,
        "KV_HEADS": op.num_kv_heads // together,
        "CAP": op.soft_cap,
        "ALIBI": op.alibi,
        "SINKS": op.sinks,
        "MERGE_HEADS": merge_heads,
        "MERGE_STEP": min(at_once, team or at_once) if one_launch else 0,
        "TEAM": team,
        "TOGETHER": together,
        "XCDS": xcds,
        "CLAMPED": bool(config.get("clamped")) and not op.alibi,
        "CACHE": ".cg" if config.get("streams") and group <= QUERY_ROWS else "",
        "PTX": gpu.arch.startswith("sm"),
    }
    strides = (stride // VECTOR for stride in q.stride()[:2])
    limits = (batch, shares, config["min_tiles"], config["max_splits"])
    scalars = (*limits, *strides, sm_scale * math.log2(math.e), v_scale, empty_lse)
    units = triton.cdiv((shares + batch - 1) * op.num_kv_heads, xcds) * xcds
    grid = (units * per_slot // op.num_kv_heads // together, 1, 1)
    steps = [Launch(_attend, grid, tensors, 5, scalars, constants, config)]
    if not one_launch:
        merge_heads = (1 if batch <= 32 else 4) * together
        at_once = min(lanes * MERGE_PER_LANE // 2 // (merge_heads * dim), config["max_splits"])
        constants = {**schedule, "MERGE_HEADS": merge_heads, "MERGE_STEP": max(at_once, 1)}
        grid = (triton.cdiv(heads, merge_heads), batch, 1)
        steps.append(Launch(_merge_splits, grid, tensors, 5, limits, constants, config))
    return steps


def from_inputs(
    op: GqaDecode, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    q, k, v = inputs["q"], fp8.as_stored(inputs["k_cache"]), fp8.as_stored(inputs["v_cache"])
    batch, heads, dim = q.shape
    out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, dtype=torch.float32)
    slots = batch + min(
        gpu.compute_units * config["programs_per_unit"], batch * config["max_splits"]
    )
    partials = lse.new_empty(slots * heads * (dim + 1))
    indptr, indices = inputs["kv_indptr"], inputs["kv_indices"]
    last = inputs["kv_last_page_len"] if op.page_size > 1 else indptr.new_ones(batch)
    counters = indptr.new_zeros(op.counters(batch))
    tensors = (q, k, v, out, partials, inputs.get("sinks", lse), indptr, indices, last, counters)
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
    return steps, (out,) if op.sinks else (out, lse)
