"""Multi-head latent attention over a paged cache: decode and causal prefill.

One load of the latent cache serves as both keys and values. `mla_pieces` divides the work, and the
splits of a block are merged by whichever finishes last, or by a second launch. A configuration with
`hopper` uses Hopper's own kernel.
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
from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import clamped_loop, mla_merge
from fib_apply.kernels.attention import mla_pieces as pieces
from fib_apply.kernels.attention.mla_merge import (
    ATTEND_UNSPECIALISED,
    BLIND,
    CKV,
    COUNTERS,
    KPE,
    merge_rows,
    rows_of,
)
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8
from fib_apply.ops.mla import CKV_DIM, KPE_DIM, Mla, MlaDecode, MlaPrefill, Scratch
from fib_apply.ops.mla_fp8 import Fp8Mla, Fp8MlaDecode, Fp8MlaPrefill

OPS = (MlaDecode, Fp8MlaDecode, Fp8MlaPrefill, MlaPrefill)
VECTOR = 8  # elements in a 16-byte load
LARGEST_BATCH = 2048
CACHE_STRIDES = ("CKV_PAGE", "CKV_TOKEN", "KPE_PAGE", "KPE_TOKEN")


@triton.jit
def _columns(DIM: tl.constexpr, SLICES: tl.constexpr):  # type: ignore[no-untyped-def]
    if SLICES:
        WIDTH: tl.constexpr = DIM // SLICES
        columns = tl.arange(0, SLICES)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    else:
        columns = tl.arange(0, DIM)
    return columns


@triton.jit
def _by_row(values, SLICES: tl.constexpr):  # type: ignore[no-untyped-def]
    """Triton 3.4 adds no axes to a mask."""
    return values[None, :, None] if SLICES else values[:, None]


@triton.jit
def _load(rows, live, DIM: tl.constexpr, SLICES: tl.constexpr):  # type: ignore[no-untyped-def]
    """[rows, DIM], or [SLICES, rows, DIM / SLICES]. `live` is None for all rows."""
    at = rows[:, None] + _columns(DIM, SLICES)
    return tl.load(at) if live is None else tl.load(at, _by_row(live, SLICES), 0.0)


@triton.jit
def _load_strips(  # type: ignore[no-untyped-def]
    rows, live, STRIPS: tl.constexpr, SLICES: tl.constexpr, dtype: tl.constexpr
):
    """`ckv` as narrower tensors, which share their addresses: a lane then looks up fewer pages."""
    strips = ()  # type: tuple[Any, ...]
    for n in tl.static_range(STRIPS):
        strips += (_load(rows + n * (CKV // STRIPS), live, CKV // STRIPS, SLICES).to(dtype),)
    return strips


@triton.jit
def _score(queries, keys, SLICES: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.dot(queries, tl.permute(keys, 0, 2, 1) if SLICES else tl.trans(keys))


@triton.jit
def _prefetch(at, size):  # type: ignore[no-untyped-def]
    """So many bytes from each address, into NVIDIA's L2."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [at, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=ATTEND_UNSPECIALISED)
def _attend(  # type: ignore[no-untyped-def]
    q_nope, q_pe, ckv, kpe, out, partials, lse, qo_indptr, kv_indptr, indices, lengths,
    partial_lse, split_state, out_stride, out_head_stride, empty_lse, nope_stride,
    nope_head_stride, pe_stride, pe_head_stride, batch, causal, units, min_tiles, max_splits, scale,
    pe_scale, v_scale,
    HEADS: tl.constexpr, ROWS: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr,
    CKV_PAGE: tl.constexpr, CKV_TOKEN: tl.constexpr, KPE_PAGE: tl.constexpr,
    KPE_TOKEN: tl.constexpr, PE_OFFSET: tl.constexpr, KPE_OFFSET: tl.constexpr, PAGE: tl.constexpr,
    RAGGED: tl.constexpr, LAST_PAGE: tl.constexpr, BATCH: tl.constexpr, TOKENS: tl.constexpr,
    SLICES: tl.constexpr, STRIPS: tl.constexpr, CLAMPED: tl.constexpr, EARLY: tl.constexpr,
    LANES: tl.constexpr, MERGE_ROWS: tl.constexpr, MERGE_STEP: tl.constexpr, XCDS: tl.constexpr,
):  # fmt: skip
    """`pe_scale` and `v_scale` are the constant None, unless the cache is fp8."""
    BYTES: tl.constexpr = ckv.dtype.element_ty.primitive_bitwidth // 8
    # The plan wrote the lengths before the launch ahead of this one, so reading them need not
    # wait for that launch.
    each = tl.arange(0, BATCH)
    _, all_queries, all_keys = pieces.extent(
        qo_indptr, kv_indptr, lengths, each, each < batch, PAGE, RAGGED, LAST_PAGE
    )
    all_blocks, all_tiles = tl.cdiv(all_queries * HEADS, ROWS), tl.cdiv(all_keys, TOKENS)
    program = tl.program_id(0)
    if XCDS > 1:  # Programs go round the chiplets. Neighbouring pieces share keys, and so an L2.
        turn, chiplet = program // XCDS, program % XCDS
        program = (turn // XCDS * XCDS + chiplet) * XCDS + turn % XCDS
    share = pieces.share_of(all_blocks, all_tiles, units, min_tiles, max_splits)
    all_pieces = all_blocks * pieces.splits_of(all_tiles, share, max_splits)
    request, piece, slot = pieces.locate(program, all_blocks, all_pieces)
    if request >= batch:
        return
    first_query, queries, keys = pieces.extent(
        qo_indptr, kv_indptr, lengths, request, request < batch, PAGE, RAGGED, LAST_PAGE
    )
    table, first_page = indices, tl.load(kv_indptr + request)
    indices += first_page
    q_pe, kpe = q_pe + PE_OFFSET, kpe + KPE_OFFSET
    splits = pieces.splits_of(tl.cdiv(keys, TOKENS), share, max_splits)
    split = piece % splits
    first_slot = slot + piece - split
    first_row, origin, start, end = pieces.span(
        piece, split, splits, queries, keys, causal, HEADS, ROWS, TOKENS
    )
    member = first_row + tl.arange(0, ROWS)
    rows, live = first_query * HEADS + member, member < queries * HEADS
    limits = tl.minimum(origin + causal * (member // HEADS), end)

    if EARLY:  # the first tile. L2 is coherent, so this need not wait either
        near, part = start + tl.arange(0, LANES) // 2, tl.arange(0, LANES) % 2
        wanted = near < tl.minimum(start + TOKENS, end)
        near_pages = tl.load(indices + near // PAGE, wanted, 0, cache_modifier=".cg")
        near_ckv = ckv + tiles.rows_at(near_pages, near, PAGE, CKV_PAGE, CKV_TOKEN)
        near_kpe = kpe + tiles.rows_at(near_pages, near, PAGE, KPE_PAGE, KPE_TOKEN)
        size = tl.where(wanted, tl.where(part == 0, BYTES * CKV, BYTES * KPE), 0)
        _prefetch(tl.where(part == 0, near_ckv, near_kpe), size)
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    if CLAMPED:  # a position past the end reads the last token again
        last = tl.maximum(end - 1, 0)
        pages = tiles.pages_at(indices, tl.minimum(start + tl.arange(0, TOKENS), last), end, PAGE)
        last = last.to(tl.uint32)
    else:
        pages = tiles.pages_at(indices, start + tl.arange(0, TOKENS), end, PAGE)
    nope_at = rows_of(q_nope, rows, nope_stride, nope_head_stride, HEADS)
    pe_at = rows_of(q_pe, rows, pe_stride, pe_head_stride, HEADS)
    nope = _load_strips(nope_at, live, STRIPS, SLICES, q_nope.dtype.element_ty)
    pe = _load(pe_at, live, KPE, SLICES)

    top = tl.full([ROWS], BLIND, tl.float32)
    totals = tl.zeros([ROWS, TOKENS], tl.float32)  # summed once, to spare the loop a barrier
    output = ()  # type: tuple[Any, ...]
    for n in tl.static_range(STRIPS):
        output += (tl.zeros(nope[n].shape, tl.float32),)
    for tile in range(start, end, TOKENS):
        position = tile + tl.arange(0, TOKENS)
        token = tl.minimum(position.to(tl.uint32), last) if CLAMPED else position
        latent_at = ckv + tiles.rows_at(pages, token, PAGE, CKV_PAGE, CKV_TOKEN)
        rotary_at = kpe + tiles.rows_at(pages, token, PAGE, KPE_PAGE, KPE_TOKEN)
        # Fetched a tile ahead, so that every pipeline stage holds keys.
        if CLAMPED:
            pages = clamped_loop.pages_at(table, first_page, token + TOKENS, last, PAGE)
        else:
            pages = tiles.pages_at(indices, position + TOKENS, end, PAGE)
        inside = None if CLAMPED else position < end
        latent = _load_strips(latent_at, inside, STRIPS, SLICES, pe.dtype)
        rotary = _load(rotary_at, inside, KPE, SLICES).to(pe.dtype)
        scores = _score(pe, rotary, SLICES) * (scale if pe_scale is None else pe_scale)
        for n in tl.static_range(STRIPS):  # scaled apart, or the compiler would chain them
            scores += _score(nope[n], latent[n], SLICES) * scale
        if SLICES:
            scores = tl.sum(scores, 0)
        scores = tl.where(position[None, :] < limits[:, None], scores, float("-inf"))
        top, weights, shrink = tiles.weigh(scores, 1.0, top, False)
        totals, rounded = totals * shrink[:, None] + weights, amd.rounded(weights, pe.dtype)
        if SLICES:
            rounded = tl.broadcast_to(rounded[None, :, :], SLICES, ROWS, TOKENS)
        mixed = ()  # type: tuple[Any, ...]
        for n in tl.static_range(STRIPS):
            mixed += (tl.dot(rounded, latent[n], output[n] * shrink[:, None]),)
        output = mixed
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    blind = tl.where(splits == 1, empty_lse, BLIND)
    gain = 1.0 if v_scale is None else v_scale
    factor, top = tiles.finish(top, tl.sum(totals, 1), 1.0, limits > start, gain, blind)

    whole, partial = tl.where(splits == 1, live, False), tl.where(splits > 1, live, False)
    place = first_slot * ROWS + tl.arange(0, ROWS)
    out_at = rows_of(out, rows, out_stride, out_head_stride, HEADS)
    partial_at = partials + (place + split * ROWS) * CKV
    for n in tl.static_range(STRIPS):
        columns = n * (CKV // STRIPS) + _columns(CKV // STRIPS, SLICES)
        tl.store(out_at[:, None] + columns, output[n] * factor, _by_row(whole, SLICES))
        tl.store(partial_at[:, None] + columns, output[n] * factor, _by_row(partial, SLICES))
    if LSE:
        tl.store(lse + rows, top, whole)
    tl.store(partial_lse + place + split * ROWS, top, partial)
    if MERGE_STEP == 0:
        if split == 0:
            tl.store(split_state + COUNTERS + rows, place * 256 + splits - 1, partial)
    elif splits > 1:
        amd.await_stores()
        if tl.atomic_add(split_state + first_slot, 1, sem="acq_rel") == splits - 1:
            tl.store(split_state + first_slot, 0)
            for first in tl.range(0, ROWS, MERGE_ROWS, num_stages=1):
                few = first + tl.arange(0, MERGE_ROWS)
                merge_rows(
                    out, partials, lse, partial_lse, out_stride, out_head_stride, empty_lse,
                    first_query * HEADS + first_row + few, first_row + few < queries * HEADS,
                    first_slot * ROWS + few, splits, HEADS, ROWS, LSE, MERGE_STEP,
                )  # fmt: skip


def supports(op: Mla) -> bool:
    return (op.head_dim_ckv, op.head_dim_kpe) == (CKV_DIM, KPE_DIM)


def launches(
    op: Mla,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    *,
    sm_scale: float,
    most_scores: int,
    empty_lse: float = -math.inf,
    write_lse: bool = True,
    as_defined: bool = False,
    cache_scales: tuple[float, float] = (1.0, 1.0),
) -> list[Launch]:
    """`tensors` are the kernels' first thirteen parameters: `Scratch` describes three of them.

    A packed query or cache is passed for both of its parts.
    Lengths are given as flashinfer's wrapper holds them, or else `as_defined` by the op.
    `most_scores` of one head trims the grid; a longer batch is slower for it, but still right.
    `cache_scales` multiply the two parts of a cache in fp8.
    """
    q_nope, q_pe, ckv, kpe, out, partials = tensors[:6]
    batch, (queries, heads, _) = len(tensors[8]) - 1, q_nope.shape
    rows, lanes = config["rows"], config["num_warps"] * gpu.lanes
    blocks = pieces.most_blocks(batch, queries, heads, rows)
    one_launch = config["launches"] == 1 or queries * heads > Scratch.NOTED_ROWS
    if one_launch and "hopper" in config:  # which cannot merge, and has a block for every unit
        config = {**config, "max_splits": 1}
    most_tiles = triton.cdiv(triton.cdiv(heads, rows) * most_scores, config["tokens"])
    useful = min(blocks * config["max_splits"], blocks + most_tiles // config["min_tiles"])
    units = min(gpu.compute_units * config["programs_per_unit"], useful)
    if batch > LARGEST_BATCH:
        raise Declined("the batch is too large")
    if isinstance(op, Fp8Mla):
        if "hopper" in config:
            raise Declined("Hopper's own kernel reads no fp8")
        if config["num_warps"] <= 2:  # which have no registers to spare for the casts
            config = {**config, "num_stages": 1, "strips": 1 if "slices" in config else 4}
    if op.cache_dtype == torch.float8_e4m3fnuz and gpu.arch.startswith("sm"):
        raise Declined("NVIDIA GPUs have no e4m3fnuz")
    slots = pieces.most_slots(units)
    if slots > Scratch.COUNTERS or slots * rows > min(len(partials) // CKV_DIM, len(tensors[11])):
        raise Declined("the wrapper's workspace is too small")

    xcds = config.get("xcds", 1) if heads > rows else 1
    common = {"HEADS": heads, "ROWS": rows, "LSE": write_lse, "PDL": config.get("pdl", 0)}
    constants = {
        **common,
        **dict(zip(CACHE_STRIDES, (*ckv.stride()[:2], *kpe.stride()[:2]), strict=True)),
        "PE_OFFSET": q_pe.shape[-1] - KPE_DIM,
        "KPE_OFFSET": kpe.shape[-1] - KPE_DIM,
        "PAGE": op.page_size,
        "RAGGED": op.causal or not as_defined,
        "LAST_PAGE": as_defined,
        "BATCH": max(triton.next_power_of_2(batch), 128),
        "TOKENS": config["tokens"],
        "SLICES": config.get("slices", 0),
        "STRIPS": config.get("strips", 1),
        "CLAMPED": config.get("clamped", 0),
        "EARLY": config.get("early", 0),
        "LANES": lanes,
        "XCDS": xcds,
        "MERGE_ROWS": 16,
        "MERGE_STEP": max(lanes // 64, 1) if one_launch else 0,
    }
    out_strides, *q_strides = (
        [stride // VECTOR for stride in each.stride()[:2]] for each in (out, q_nope, q_pe)
    )
    results = (*out_strides, empty_lse)
    limits = (batch, int(op.causal), units, config["min_tiles"], config["max_splits"])
    scales = [sm_scale * math.log2(math.e)]
    if isinstance(op, Fp8Mla):
        scales = [*(scales[0] * each for each in cache_scales), cache_scales[0]]
    else:
        constants |= {"pe_scale": None, "v_scale": None}
    scalars = (*results, *q_strides[0], *q_strides[1], *limits, *scales)
    grid = (triton.cdiv(pieces.most_pieces(blocks, units), xcds**2) * xcds**2, 1, 1)
    kernel: Any = _attend
    if "hopper" in config:
        from fib_apply.kernels.attention.hopper import mla as hopper

        kernel, grid = hopper.attend, (min(grid[0], gpu.compute_units), 1, 1)
    own = {name: constants[name] for name in kernel.arg_names if name in constants}
    steps = [Launch(kernel, grid, tensors, 6, scalars, own, config)]
    if not one_launch:
        # A few rows can have many splits each.
        few = queries * heads <= 256
        constants = {**common, "STEP": 16 if few else 8}
        config = {"num_warps": 1, "pdl": config.get("pdl", 0)}
        if gpu.arch.startswith("sm"):  # or its assembler spares registers by loading one at a time
            config = {**config, "num_warps": 4 if few else 2, "maxnreg": 128}
        grid = (queries * heads, 1, 1)
        steps.append(Launch(mla_merge.merge_splits, grid, tensors, 6, results, constants, config))
    return steps


def from_inputs(
    op: Mla, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    q_nope, indptr = inputs["q_nope"], inputs["kv_indptr"]
    out = q_nope.new_empty(q_nope.shape)
    lse = q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32)
    rows = pieces.most_slots(gpu.compute_units * config["programs_per_unit"]) * config["rows"]
    tensors = (
        *(
            q_nope,
            inputs["q_pe"],
            *(fp8.as_stored(inputs[name]) for name in ("ckv_cache", "kpe_cache")),
        ),
        *(out, q_nope.new_empty(rows * CKV_DIM), lse),
        *(inputs.get("qo_indptr", indptr), indptr, inputs["kv_indices"]),
        *(inputs.get("kv_last_page_len", indptr), lse.new_empty(rows)),
        indptr.new_zeros(Scratch.SPLIT_STATE),
    )
    most_scores = len(inputs["kv_indices"]) * op.page_size * (len(out) if op.causal else 1)
    steps = launches(
        op,
        config,
        gpu,
        tensors,
        sm_scale=inputs["sm_scale"],
        most_scores=most_scores,
        as_defined=True,
    )
    return steps, (out, lse)
