"""Latent attention for Hopper, in Gluon, for many heads or queries: 64 rows to a block.

The block's queries and two tiles of the cache fill shared memory. Each of two warp groups scores
half of a tile's tokens, and then mixes half of its columns. Work is divided and merged as in
`attention/mla.py`, always by a second launch.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import mla_pieces as pieces
from fib_apply.kernels.attention.hopper.prefill import SWIZZLED, async_load
from fib_apply.kernels.attention.mla_merge import ATTEND_UNSPECIALISED as UNSPECIALISED
from fib_apply.kernels.attention.mla_merge import BLIND, CKV, COUNTERS, KPE, rows_of

COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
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
def _publish():  # type: ignore[no-untyped-def]
    """Shows both warp groups' tensor cores what every thread has put into shared memory."""
    hopper.fence_async_shared()
    tl.debug_barrier()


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
    pages = tiles.pages_at(indices, start + step, end, PAGE)

    dtype: gl.constexpr = q_nope.dtype.element_ty
    nope = gl.allocate_shared_memory(dtype, [1, ROWS, CKV], SWIZZLED)
    pe = gl.allocate_shared_memory(dtype, [ROWS, KPE], SWIZZLED)
    latents = gl.allocate_shared_memory(dtype, [2, TOKENS, CKV], SWIZZLED)
    rotaries = gl.allocate_shared_memory(dtype, [2, TOKENS, KPE], SWIZZLED)
    mix = gl.allocate_shared_memory(dtype, [ROWS, TOKENS], SWIZZLED)
    within = gl.arange(0, ROWS, gl.SliceLayout(1, COPIES))
    rows, live = first_query * HEADS + first_row + within, first_row + within < queries * HEADS
    _fill(nope.index(0), rows_of(q_nope, rows, nope_stride, nope_head_stride, HEADS), live)
    _fill(pe, rows_of(q_pe + PE_OFFSET, rows, pe_stride, pe_head_stride, HEADS), live)
    kpe, position = kpe + KPE_OFFSET, start + step
    inside = position < end
    _fill(latents.index(0), ckv + tiles.rows_at(pages, position, PAGE, CKV_PAGE, CKV_TOKEN), inside)
    _fill(
        rotaries.index(0), kpe + tiles.rows_at(pages, position, PAGE, KPE_PAGE, KPE_TOKEN), inside
    )
    async_copy.commit_group()
    pages = tiles.pages_at(indices, position + TOKENS, end, PAGE)

    member = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
    limits = gl.minimum(origin + causal * (member // HEADS), end)
    columns = gl.arange(0, TOKENS, gl.SliceLayout(0, SCORES))
    top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    blank = gl.zeros([ROWS, TOKENS], gl.float32, SCORES)
    totals, output = blank, gl.zeros([ROWS, CKV], gl.float32, OUTPUT)
    for tile in range(start, end, TOKENS):
        stage = (tile - start) // TOKENS % 2
        latent, rotary = latents.index(stage), rotaries.index(stage)
        async_copy.wait_group(0)
        _publish()  # after which nobody reads the other stage any more
        scoring = hopper.warpgroup_mma(
            pe, rotary.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        # Always 0, but a constant would have the compiler hold 32 addresses in registers.
        queried = nope.index(tile >> 31)
        scoring = hopper.warpgroup_mma(queried, latent.permute((1, 0)), scoring, is_async=True)
        position = tile + TOKENS + step
        latent_at = ckv + tiles.rows_at(pages, position, PAGE, CKV_PAGE, CKV_TOKEN)
        rotary_at = kpe + tiles.rows_at(pages, position, PAGE, KPE_PAGE, KPE_TOKEN)
        _fill(latents.index(1 - stage), latent_at, position < end)
        _fill(rotaries.index(1 - stage), rotary_at, position < end)
        async_copy.commit_group()
        pages = tiles.pages_at(indices, position + TOKENS, end, PAGE)
        scores = hopper.warpgroup_mma_wait(0, (scoring,)) * scale
        scores = gl.where(columns[None, :] < (limits - tile)[:, None], scores, float("-inf"))
        top, weights, shrink = tiles.weigh(scores, 1.0, top, True)
        mix.store(weights.to(dtype))
        totals = totals * shrink[:, None] + weights
        output *= gl.convert_layout(shrink, gl.SliceLayout(1, OUTPUT))[:, None]
        _publish()
        output = hopper.warpgroup_mma(mix, latent, output)
    async_copy.wait_group(0)
    tl.debug_barrier()

    blind = gl.where(splits == 1, empty_lse, BLIND)
    factor, top = tiles.finish(top, gl.sum(totals, 1), 1.0, limits > start, 1.0, blind)
    result = gl.convert_layout((output * gl.convert_layout(factor, OUTPUT)).to(dtype), COPIES)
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
