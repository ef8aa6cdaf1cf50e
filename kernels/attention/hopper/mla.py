"""Latent attention for Hopper, in Gluon, for many heads or queries: 64 rows to a block.

The block's queries and two tiles of the cache fill shared memory. One warp group fetches, and one
scores a tile, while two others each mix half of the columns of the tile before. Work is divided as
in `attention/mla.py`, and merged by a second launch.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import mla_pieces as pieces
from fib_apply.kernels.attention.hopper.prefill import (
    COPIES,
    GROUP_THREADS,
    PLAIN,
    SWIZZLED,
    _claim,
    _release,
    _ring,
    _take,
    async_load,
)
from fib_apply.kernels.attention.mla_merge import ATTEND_UNSPECIALISED as UNSPECIALISED
from fib_apply.kernels.attention.mla_merge import BLIND, CKV, COUNTERS, KPE, rows_of

# Of the 128 for each thread that the configuration asks for. The mixing warps get the rest.
SCORE_REGISTERS, FETCH_REGISTERS = gl.constexpr(120), gl.constexpr(56)
# A row's `top` may lag this far behind its scores, in base 2. So most tiles shrink no output.
SLACK = gl.constexpr(8)
ONE = gl.constexpr(0x3F800000)  # the bits of 1.0
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
# The assembler allows no instruction more registers than a thread starts with.
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
STORES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))  # holds all 64 rows


@gluon.jit
def _fill(buffer, rows, live):  # type: ignore[no-untyped-def]
    """Rows that are not `live` become zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPIES))
    async_load(buffer, rows[:, None] + columns[None, :], live[:, None])


@gluon.jit
def _uniform(value):  # type: ignore[no-untyped-def]
    """Tells the assembler that a warp's lanes agree, so that it keeps one copy of addresses."""
    same: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(same, "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def _fetch(shared, given, caches, block, start, end, HEADS: gl.constexpr, CACHE):  # type: ignore[no-untyped-def]
    """A ring's barrier also covers whatever these threads have begun to copy before."""
    nope, pe, latents, rotaries = shared[:4]
    TOKENS: gl.constexpr = rotaries[0].shape[1]
    step = gl.arange(0, TOKENS, gl.SliceLayout(1, COPIES))
    pages = tiles.pages_at(caches[2], start + step, end, CACHE[0])
    if start < end:
        within = gl.arange(0, pe.shape[0], gl.SliceLayout(1, COPIES))
        rows, live = block[0] + within, within < block[1]
        _fill(nope.index(0), rows_of(given[0], rows, given[1], given[2], HEADS), live)
        _fill(pe, rows_of(given[3], rows, given[4], given[5], HEADS), live)
    for turn in range(gl.cdiv(end - start, TOKENS)):
        position = start + turn * TOKENS + step
        latent_at = caches[0] + tiles.rows_at(pages, position, CACHE[0], CACHE[1], CACHE[2])
        rotary_at = caches[1] + tiles.rows_at(pages, position, CACHE[0], CACHE[3], CACHE[4])
        pages = tiles.pages_at(caches[2], position + TOKENS, end, CACHE[0])
        _fill(_claim(rotaries, turn)[0], rotary_at, position < end)
        latent, full = _claim(latents, turn)
        _fill(latent, latent_at, position < end)
        async_copy.mbarrier_arrive(full, increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _score(shared, bounds, scale, HEADS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Passes on each tile's weights, and in one more turn the rows' `top` and `total`."""
    nope, pe, latents, rotaries, weights_ring, factors, tops = shared
    ROWS: gl.constexpr = pe.shape[0]
    TOKENS: gl.constexpr = rotaries[0].shape[1]
    first_row, origin, causal = bounds[:3]
    start, end = _uniform(bounds[3]), _uniform(bounds[4])
    member = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    limits = gl.minimum(origin + causal * (member // HEADS), end) - start
    columns = gl.arange(0, TOKENS, gl.SliceLayout(0, SCORES))
    top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    blank = gl.zeros([ROWS, TOKENS], gl.float32, SCORES)
    weights, shrink, turns = blank, total, gl.cdiv(end - start, TOKENS)
    for turn in range(turns):
        latent, rotary = _take(latents, turn), rotaries[0].index(turn % 2)
        hopper.fence_async_shared()
        # Always 0, but a constant would have the compiler hold 32 addresses in registers.
        queries = nope.index((start + turn) >> 31)
        scoring = hopper.warpgroup_mma(
            queries, latent.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        scoring = hopper.warpgroup_mma(pe, rotary.permute((1, 0)), scoring, is_async=True)
        total = total * shrink + gl.sum(weights, 1)  # of the tile before, while this one is scored
        scores = hopper.warpgroup_mma_wait(0, (scoring,)) * scale
        seen = columns[None, :] < (limits - turn * TOKENS)[:, None]
        scores = gl.where(seen, scores, float("-inf"))
        peak = gl.max(scores, 1)
        rises = peak > top + SLACK
        shrink, top = gl.where(rises, gl.exp2(top - peak), 1.0), gl.where(rises, peak, top)
        weights = gl.exp2(scores - gl.where(top == float("-inf"), 0.0, top)[:, None])
        mix, full = _claim(weights_ring, turn)
        mix.store(weights.to(pe.dtype))
        factors.store(shrink)
        hopper.fence_async_shared()
        tl.debug_barrier()
        mbarrier.arrive(full)
        mbarrier.arrive(rotaries[2].index(turn % 2))
    _, full = _claim(weights_ring, turns)
    tops.store(top)
    factors.store(total * shrink + gl.sum(weights, 1))
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _mix(shared, results, block, turns, split, splits, HEADS: gl.constexpr, LSE: gl.constexpr):  # type: ignore[no-untyped-def]
    """It also stores the results, which need more registers than its warps have outside it."""
    nope, pe, latents, _, weights_ring, factors, tops = shared
    out, out_stride, out_head_stride, lse, empty_lse, partials, partial_lse, split_state = results
    ROWS: gl.constexpr = pe.shape[0]
    output = gl.zeros([ROWS, CKV], gl.float32, OUTPUT)
    for turn in range(turns):
        mix = _take(weights_ring, turn)
        if _uniform(gl.min(factors.load(EACH_WARP).to(gl.int32, bitcast=True), 0)) < ONE:
            output *= factors.load(gl.SliceLayout(1, OUTPUT))[:, None]
        output = hopper.warpgroup_mma(mix, latents[0].index(turn % 2), output)
        _release(latents, turn)
        mbarrier.arrive(weights_ring[2].index(0))
    _take(weights_ring, turns)
    top, total = [each.load(gl.SliceLayout(1, OUTPUT)) for each in (tops, factors)]
    blind = gl.where(splits == 1, empty_lse, BLIND)
    result, top = tiles.finish(top, total, output, top != float("-inf"), 1.0, blind)
    nope.index(0).store(result.to(pe.dtype))  # no other room is left for changing its layout
    tl.debug_barrier()
    result, top = nope.index(0).load(STORES), gl.convert_layout(top, gl.SliceLayout(1, STORES))
    within = gl.arange(0, ROWS, gl.SliceLayout(1, STORES))
    rows, live = block[0] + within, within < block[1]
    dims = gl.arange(0, CKV, gl.SliceLayout(0, STORES))[None, :]
    if splits == 1:
        at = rows_of(out, rows, out_stride, out_head_stride, HEADS)
        gl.store(at[:, None] + dims, result, live[:, None])
        if LSE:
            gl.store(lse + rows, top, live)
    else:
        place = block[2] * ROWS + within
        gl.store(partials + place[:, None] * CKV + dims, result, live[:, None])
        gl.store(partial_lse + place, top, live)
        if split == 0:
            gl.store(split_state + COUNTERS + rows, place * 256 + splits - 1, live)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend(  # type: ignore[no-untyped-def]
    q_nope, q_pe, ckv, kpe, out, partials, lse, qo_indptr, kv_indptr, indices, lengths,
    partial_lse, split_state, out_stride, out_head_stride, empty_lse, nope_stride,
    nope_head_stride, pe_stride, pe_head_stride, batch, causal, units, min_tiles, max_splits, scale,
    HEADS: gl.constexpr, ROWS: gl.constexpr, LSE: gl.constexpr, PDL: gl.constexpr,
    CKV_PAGE: gl.constexpr, CKV_TOKEN: gl.constexpr, KPE_PAGE: gl.constexpr,
    KPE_TOKEN: gl.constexpr, PE_OFFSET: gl.constexpr, KPE_OFFSET: gl.constexpr, PAGE: gl.constexpr,
    RAGGED: gl.constexpr, LAST_PAGE: gl.constexpr, BATCH: gl.constexpr, TOKENS: gl.constexpr,
):  # fmt: skip
    # Every warp finds the piece for itself.
    each = gl.arange(0, BATCH, gl.BlockedLayout([BATCH // 32], [32], [8], [0]))
    _, all_queries, all_keys = pieces.extent(
        qo_indptr, kv_indptr, lengths, each, each < batch, PAGE, RAGGED, LAST_PAGE
    )
    request, piece, share, slot = pieces.locate(
        gl.program_id(0), gl.cdiv(all_queries * HEADS, ROWS), gl.cdiv(all_keys, TOKENS), units,
        min_tiles, max_splits, True,
    )  # fmt: skip
    if PDL:  # even with nothing to do, since what follows may wait for this launch alone
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if _uniform(request) >= batch:
        return
    first_query, queries, keys = pieces.extent(
        qo_indptr, kv_indptr, lengths, request, request < batch, PAGE, RAGGED, LAST_PAGE
    )
    indices += gl.load(kv_indptr + request)
    splits = pieces.splits_of(gl.cdiv(keys, TOKENS), share, max_splits)
    split = piece % splits
    first_row, origin, start, end = pieces.span(
        piece, split, splits, queries, keys, causal, HEADS, ROWS, TOKENS
    )
    start, end = _uniform(start), _uniform(end)

    dtype: gl.constexpr = q_nope.dtype.element_ty
    nope = gl.allocate_shared_memory(dtype, [1, ROWS, CKV], SWIZZLED)
    pe = gl.allocate_shared_memory(dtype, [ROWS, KPE], SWIZZLED)
    latents = _ring(gl.allocate_shared_memory(dtype, [2, TOKENS, CKV], SWIZZLED), GROUP_THREADS, 1)
    rotaries = _ring(gl.allocate_shared_memory(dtype, [2, TOKENS, KPE], SWIZZLED), 1, 1)
    weights_ring = _ring(gl.allocate_shared_memory(dtype, [1, ROWS, TOKENS], SWIZZLED), 1, 1)
    factors, tops = [gl.allocate_shared_memory(gl.float32, [ROWS], PLAIN) for _ in (0, 1)]
    shared = (nope, pe, latents, rotaries, weights_ring, factors, tops)
    # Its first row, how many of the request's rows are left from there, and its slot.
    block = (first_query * HEADS + first_row, queries * HEADS - first_row, slot + piece)
    given = (q_nope, nope_stride, nope_head_stride, q_pe + PE_OFFSET, pe_stride, pe_head_stride)
    results = (out, out_stride, out_head_stride, lse, empty_lse, partials, partial_lse, split_state)
    CACHE: gl.constexpr = (PAGE, CKV_PAGE, CKV_TOKEN, KPE_PAGE, KPE_TOKEN)
    caches, turns = (ckv, kpe + KPE_OFFSET, indices), gl.cdiv(end - start, TOKENS)
    gl.warp_specialize(
        [
            (_mix, (shared, results, block, turns, split, splits, HEADS, LSE)),
            (_score, (shared, (first_row, origin, causal, start, end), scale, HEADS)),
            (_fetch, (shared, given, caches, block, start, end, HEADS, CACHE)),
        ],
        [4, 4],
        [SCORE_REGISTERS, FETCH_REGISTERS],
    )
