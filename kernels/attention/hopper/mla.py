"""Latent attention for Hopper, in Gluon, for many heads or queries: 64 rows to a block.

The block's queries and two tiles of the cache fill shared memory. One warp group scores a tile,
while two others each mix half of the columns of the tile before. Work is divided as in
`attention/mla.py`, and merged by a second launch.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import mla_pieces as pieces
from fib_apply.kernels.attention.hopper.prefill import (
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

SCORE_REGISTERS = gl.constexpr(104)  # of the 168 for each thread that the configuration asks for
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))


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
def _fetch(tiles_ring, rotaries, turn, caches, pages, position, end, CACHE):  # type: ignore[no-untyped-def]
    """The ring's barrier also covers whatever these threads have begun to copy before."""
    latent_at = caches[0] + tiles.rows_at(pages, position, CACHE[0], CACHE[1], CACHE[2])
    rotary_at = caches[1] + tiles.rows_at(pages, position, CACHE[0], CACHE[3], CACHE[4])
    _fill(tiles_ring[0].index(turn % 2), latent_at, position < end)
    _fill(rotaries.index(turn % 2), rotary_at, position < end)
    async_copy.mbarrier_arrive(tiles_ring[1].index(turn % 2), increment_count=False)


@gluon.jit
def _score(shared, nope, pe, sums, bounds, scale, HEADS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Passes on each tile's weights, and leaves the rows' `top` and `total` in `sums`."""
    tiles_ring, rotaries, weights_ring, shrinks = shared
    ROWS: gl.constexpr = pe.shape[0]
    TOKENS: gl.constexpr = rotaries.shape[1]
    first_row, origin, causal = bounds[:3]
    start, end = _uniform(bounds[3]), _uniform(bounds[4])
    member = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    limits = gl.minimum(origin + causal * (member // HEADS), end) - start
    columns = gl.arange(0, TOKENS, gl.SliceLayout(0, SCORES))
    top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    blank = gl.zeros([ROWS, TOKENS], gl.float32, SCORES)
    for turn in range(gl.cdiv(end - start, TOKENS)):
        latent, rotary = _take(tiles_ring, turn), rotaries.index(turn % 2)
        hopper.fence_async_shared()
        # Always 0, but a constant would have the compiler hold 32 addresses in registers.
        queries = nope.index((start + turn) >> 31)
        scoring = hopper.warpgroup_mma(
            queries, latent.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        scoring = hopper.warpgroup_mma(pe, rotary.permute((1, 0)), scoring, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, (scoring,)) * scale
        seen = columns[None, :] < (limits - turn * TOKENS)[:, None]
        top, weights, shrink = tiles.weigh(gl.where(seen, scores, float("-inf")), 1.0, top, True)
        mix, full = _claim(weights_ring, turn)
        mix.store(weights.to(pe.dtype))
        shrinks.store(shrink)
        hopper.fence_async_shared()
        tl.debug_barrier()
        mbarrier.arrive(full)
        total = total * shrink + gl.sum(weights, 1)
    sums[0].store(top)
    sums[1].store(total)


@gluon.jit
def _mix(shared, caches, indices, start, end, CACHE):  # type: ignore[no-untyped-def]
    """These warps are a tile's last readers, so they also fetch the one that takes its place."""
    tiles_ring, rotaries, weights_ring, shrinks = shared
    TOKENS: gl.constexpr = rotaries.shape[1]
    step = gl.arange(0, TOKENS, gl.SliceLayout(1, COPIES))
    ROWS: gl.constexpr = shrinks.shape[0]
    output = gl.zeros([ROWS, CKV], gl.float32, OUTPUT)
    for turn in range(gl.cdiv(end - start, TOKENS)):
        later = start + (turn + 2) * TOKENS
        pages = tiles.pages_at(indices, later + step, end, CACHE[0])
        mix = _take(weights_ring, turn)
        output *= shrinks.load(gl.SliceLayout(1, OUTPUT))[:, None]
        output = hopper.warpgroup_mma(mix, tiles_ring[0].index(turn % 2), output)
        _release(weights_ring, turn)
        if later < end:
            _fetch(tiles_ring, rotaries, turn, caches, pages, later + step, end, CACHE)
    async_copy.commit_group()
    async_copy.wait_group(0)
    return (output,)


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
    step = gl.arange(0, TOKENS, gl.SliceLayout(1, COPIES))
    pages = [tiles.pages_at(indices, start + n * TOKENS + step, end, PAGE) for n in (0, 1)]

    dtype: gl.constexpr = q_nope.dtype.element_ty
    nope = gl.allocate_shared_memory(dtype, [1, ROWS, CKV], SWIZZLED)
    pe = gl.allocate_shared_memory(dtype, [ROWS, KPE], SWIZZLED)
    tiles_ring = _ring(gl.allocate_shared_memory(dtype, [2, TOKENS, CKV], SWIZZLED), 256, 1)
    rotaries = gl.allocate_shared_memory(dtype, [2, TOKENS, KPE], SWIZZLED)
    weights_ring = _ring(gl.allocate_shared_memory(dtype, [1, ROWS, TOKENS], SWIZZLED), 1, 1)
    vectors = [gl.allocate_shared_memory(gl.float32, [ROWS], PLAIN) for _ in (0, 1, 2)]
    tl.debug_barrier()  # the rings' barriers are ready

    within = gl.arange(0, ROWS, gl.SliceLayout(1, COPIES))
    rows, live = first_query * HEADS + first_row + within, first_row + within < queries * HEADS
    _fill(nope.index(0), rows_of(q_nope, rows, nope_stride, nope_head_stride, HEADS), live)
    _fill(pe, rows_of(q_pe + PE_OFFSET, rows, pe_stride, pe_head_stride, HEADS), live)
    CACHE: gl.constexpr = (PAGE, CKV_PAGE, CKV_TOKEN, KPE_PAGE, KPE_TOKEN)
    caches = (ckv, kpe + KPE_OFFSET)
    for n in gl.static_range(2):
        if start + n * TOKENS < end:
            position = start + n * TOKENS + step
            _fetch(tiles_ring, rotaries, n, caches, pages[n], position, end, CACHE)
    shared, sums = (tiles_ring, rotaries, weights_ring, vectors[0]), (vectors[1], vectors[2])
    (output,) = gl.warp_specialize(
        [
            (_mix, (shared, caches, indices, start, end, CACHE)),
            (
                _score,
                (shared, nope, pe, sums, (first_row, origin, causal, start, end), scale, HEADS),
            ),
        ],
        [4],
        [SCORE_REGISTERS],
    )
    for n in gl.static_range(2):  # their memory is used again below
        mbarrier.invalidate(tiles_ring[1].index(n))
        mbarrier.invalidate(tiles_ring[2].index(n))
        mbarrier.invalidate(weights_ring[1 + n].index(0))

    top, total = [each.load(gl.SliceLayout(1, OUTPUT)) for each in sums]
    blind = gl.where(splits == 1, empty_lse, BLIND)
    result, top = tiles.finish(top, total, output, top != float("-inf"), 1.0, blind)
    result = gl.convert_layout(result.to(dtype), COPIES)
    top = gl.convert_layout(top, gl.SliceLayout(1, COPIES))
    dims = gl.arange(0, CKV, gl.SliceLayout(0, COPIES))[None, :]
    if splits == 1:
        at = rows_of(out, rows, out_stride, out_head_stride, HEADS)
        gl.store(at[:, None] + dims, result, live[:, None])
        if LSE:
            gl.store(lse + rows, top, live)
    else:
        place = (slot + piece) * ROWS + within
        gl.store(partials + place[:, None] * CKV + dims, result, live[:, None])
        gl.store(partial_lse + place, top, live)
        if split == 0:
            gl.store(split_state + COUNTERS + rows, place * 256 + splits - 1, live)
