"""Latent attention for Hopper, in Gluon, for many heads or queries: 64 rows to a block.

The block's queries and two tiles of the cache fill shared memory. One warp group fetches, and one
scores a tile, while two others each mix half of the columns of the tile before. Work is divided as
in `attention/mla.py`, and merged by a second launch. A program stays for many pieces, so that one's
queries arrive while the results of the one before are stored.
"""

from typing import Any  # noqa: F401 (for comments: Triton would evaluate an annotation)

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
    LANES,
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
MIX_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))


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
def _announce(notes, taken, facts):  # type: ignore[no-untyped-def]
    """Tells the other warps about their next piece. The first fact is its tiles, or 0 for none."""
    lanes = gl.arange(0, 32, LANES)
    note = gl.zeros_like(lanes)
    for n in gl.static_range(len(facts)):
        note = gl.where(lanes == n, facts[n], note)
    buffer, full = _claim(notes, taken)
    buffer.store(note)
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _hear(notes, taken, FIRST: gl.constexpr, COUNT: gl.constexpr, LAYOUT: gl.constexpr):  # type: ignore[no-untyped-def]
    """COUNT of the facts that were announced, from the FIRST on."""
    note, lanes = _take(notes, taken).load(LAYOUT), gl.arange(0, 32, LAYOUT)
    facts = ()  # type: tuple[Any, ...]
    for n in gl.static_range(FIRST, FIRST + COUNT):
        facts += (gl.sum(gl.where(lanes == n, note, 0), 0),)
    return facts


@gluon.jit
def _fetch_piece(  # type: ignore[no-untyped-def]
    shared, given, caches, first_row, rows_left, start, end, turn, HEADS: gl.constexpr, CACHE
):
    """A ring's barrier also covers whatever these threads have begun to copy before."""
    nope, pe, latents, rotaries = shared[:4]
    TOKENS: gl.constexpr = rotaries[0].shape[1]
    step = gl.arange(0, TOKENS, gl.SliceLayout(1, COPIES))
    pages = tiles.pages_at(caches[2], start + step, end, CACHE[0])
    within = gl.arange(0, pe.shape[0], gl.SliceLayout(1, COPIES))
    rows, live = first_row + within, within < rows_left
    _claim(rotaries, turn + 1)  # the piece before has scored its last tile
    _fill(nope.index(0), rows_of(given[0], rows, given[1], given[2], HEADS), live)
    _fill(pe, rows_of(given[3], rows, given[4], given[5], HEADS), live)
    for tile in range(start, gl.maximum(end, start + 1), TOKENS):
        position = tile + step
        latent_at = caches[0] + tiles.rows_at(pages, position, CACHE[0], CACHE[1], CACHE[2])
        rotary_at = caches[1] + tiles.rows_at(pages, position, CACHE[0], CACHE[3], CACHE[4])
        pages = tiles.pages_at(caches[2], position + TOKENS, end, CACHE[0])
        _fill(_claim(rotaries, turn)[0], rotary_at, position < end)
        latent, full = _claim(latents, turn)
        _fill(latent, latent_at, position < end)
        async_copy.mbarrier_arrive(full, increment_count=False)
        turn += 1
    return turn


@gluon.jit
def _fetch(shared, given, caches, table, limits, counter, FORM, CACHE):  # type: ignore[no-untyped-def]
    """Draws piece after piece. `counter` deals them out, and holds 0 before and after."""
    HEADS: gl.constexpr = FORM[0]
    BATCH: gl.constexpr = FORM[1]
    RAGGED: gl.constexpr = FORM[2]
    LAST_PAGE: gl.constexpr = FORM[3]
    PDL: gl.constexpr = FORM[4]
    ROWS: gl.constexpr = shared[1].shape[0]
    TOKENS: gl.constexpr = shared[3][0].shape[1]
    notes = shared[7]
    qo_indptr, kv_indptr, lengths = table
    batch, causal, units, min_tiles, max_splits = limits
    each = gl.arange(0, BATCH, gl.BlockedLayout([4], [32], [4], [0]))
    _, all_queries, all_keys = pieces.extent(
        qo_indptr, kv_indptr, lengths, each, each < batch, CACHE[0], RAGGED, LAST_PAGE
    )
    all_blocks, all_tiles = gl.cdiv(all_queries * HEADS, ROWS), gl.cdiv(all_keys, TOKENS)
    share, all_pieces = min_tiles, all_blocks
    if max_splits > 1:
        share = pieces.share_of(all_blocks, all_tiles, units, min_tiles, max_splits, True)
        all_pieces = all_blocks * pieces.splits_of(all_tiles, share, max_splits)
    job, jobs, programs = gl.program_id(0), gl.sum(all_pieces, 0), gl.num_programs(0)
    taken, turn = job * 0, job * 0
    while job < jobs:
        request, piece, slot = pieces.locate(job, all_blocks, all_pieces)
        first_query, queries, keys = pieces.extent(
            qo_indptr, kv_indptr, lengths, request, request < batch, CACHE[0], RAGGED, LAST_PAGE
        )
        own_caches = (caches[0], caches[1], caches[2] + gl.load(kv_indptr + request))
        splits = pieces.splits_of(gl.cdiv(keys, TOKENS), share, max_splits)
        split = piece % splits
        member, origin, start, end = pieces.span(
            piece, split, splits, queries, keys, causal, HEADS, ROWS, TOKENS
        )
        first_row, rows_left = first_query * HEADS + member, queries * HEADS - member
        # Even a piece without keys has a tile, all of it masked.
        turns = gl.maximum(gl.cdiv(end - start, TOKENS), 1)
        to_score = (turns, member, origin - start, end - start)
        to_store = (first_row, rows_left, slot + piece, split, splits)
        _announce(notes, taken, to_score + to_store)
        if PDL:  # the other warps touch no memory until these have fetched something
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        turn = _fetch_piece(
            shared, given, own_caches, first_row, rows_left, start, end, turn, HEADS, CACHE
        )
        taken, job = taken + 1, jobs
        if jobs > programs:
            ticket = gl.atomic_add(counter, 1, sem="relaxed")
            if ticket == jobs - 1:  # each piece draws one, so this is the last
                gl.store(counter, 0)
            job = programs + ticket
    _announce(notes, taken, (job * 0,))
    if PDL:  # even with nothing to do, since what follows may wait for this launch alone
        tl.extra.cuda.gdc_wait()
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _score(shared, causal, scale, HEADS: gl.constexpr):  # type: ignore[no-untyped-def]
    """Passes on each tile's weights, and after a piece's last the rows' `top` and `total`."""
    nope, pe, latents, rotaries, weights_ring, factors, tops, notes = shared
    ROWS: gl.constexpr = pe.shape[0]
    TOKENS: gl.constexpr = rotaries[0].shape[1]
    columns = gl.arange(0, TOKENS, gl.SliceLayout(0, SCORES))
    blank = gl.zeros([ROWS, TOKENS], gl.float32, SCORES)
    taken, first_turn = gl.to_tensor(0), gl.to_tensor(0)
    turns, first_member, origin, keys = _hear(notes, taken, 0, 4, LANES)
    while turns > 0:
        _release(notes, taken)
        member = first_member + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        limits = gl.minimum(origin + causal * (member // HEADS), keys)
        top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        weights, shrink, end = blank, total, _uniform(first_turn + turns)
        for turn in range(_uniform(first_turn), end):
            latent, rotary = _take(latents, turn), rotaries[0].index(turn % 2)
            hopper.fence_async_shared()
            # Always 0, but a constant would have the compiler hold 32 addresses in registers.
            queries = nope.index(turn >> 31)
            scoring = hopper.warpgroup_mma(
                queries, latent.permute((1, 0)), blank, use_acc=False, is_async=True
            )
            scoring = hopper.warpgroup_mma(pe, rotary.permute((1, 0)), scoring, is_async=True)
            total = total * shrink + gl.sum(weights, 1)  # of the tile before, meanwhile
            scores = hopper.warpgroup_mma_wait(0, (scoring,)) * scale
            scores = gl.where(columns[None, :] < limits[:, None], scores, float("-inf"))
            limits -= TOKENS
            peak = gl.max(scores, 1)
            rises = peak > top + SLACK
            shrink, top = gl.where(rises, gl.exp2(top - peak), 1.0), gl.where(rises, peak, top)
            weights = gl.exp2(scores - gl.where(top == float("-inf"), 0.0, top)[:, None])
            mix, full = _claim(weights_ring, turn + taken)
            mix.store(weights.to(pe.dtype))
            factors.store(shrink)
            hopper.fence_async_shared()
            tl.debug_barrier()
            mbarrier.arrive(full)
            mbarrier.arrive(rotaries[2].index(turn % 2))
        _, full = _claim(weights_ring, end + taken)
        tops.store(top)
        factors.store(total * shrink + gl.sum(weights, 1))
        tl.debug_barrier()
        mbarrier.arrive(full)
        taken, first_turn = taken + 1, end
        turns, first_member, origin, keys = _hear(notes, taken, 0, 4, LANES)


@gluon.jit
def _mix(shared, results, HEADS: gl.constexpr, LSE: gl.constexpr):  # type: ignore[no-untyped-def]
    """It also stores the results, which need more registers than its warps have outside it."""
    _, pe, latents, _, weights_ring, factors, tops, notes = shared
    out, out_stride, out_head_stride, lse, empty_lse, partials, partial_lse, split_state = results
    ROWS: gl.constexpr = pe.shape[0]
    taken, first_turn = gl.to_tensor(0), gl.to_tensor(0)
    (turns,) = _hear(notes, taken, 0, 1, MIX_LANES)
    while turns > 0:
        output, last = gl.zeros([ROWS, CKV], gl.float32, OUTPUT), _uniform(first_turn + turns - 1)
        for turn in range(_uniform(first_turn), last + 1):
            mix = _take(weights_ring, turn + taken)
            if _uniform(gl.min(factors.load(EACH_WARP).to(gl.int32, bitcast=True), 0)) < ONE:
                output *= factors.load(gl.SliceLayout(1, OUTPUT))[:, None]
            output = hopper.warpgroup_mma(mix, latents[0].index(turn % 2), output)
            tl.debug_barrier()
            mbarrier.arrive(latents[2].index(turn % 2), pred=turn < last)
            mbarrier.arrive(weights_ring[2].index(0))
        first_row, rows_left, slot, split, splits = _hear(notes, taken, 4, 5, MIX_LANES)
        _take(weights_ring, last + 1 + taken)
        top, total = [each.load(gl.SliceLayout(1, OUTPUT)) for each in (tops, factors)]
        blind = gl.where(splits == 1, empty_lse, BLIND)
        result, top = tiles.finish(top, total, output, top != float("-inf"), 1.0, blind)
        room = latents[0].index(last % 2)  # no other is left for changing the result's layout
        room.store(result.to(pe.dtype))
        _release(notes, taken)
        mbarrier.arrive(weights_ring[2].index(0))
        result, top = room.load(STORES), gl.convert_layout(top, gl.SliceLayout(1, STORES))
        _release(latents, last)
        within = gl.arange(0, ROWS, gl.SliceLayout(1, STORES))
        rows, live = first_row + within, within < rows_left
        dims = gl.arange(0, CKV, gl.SliceLayout(0, STORES))[None, :]
        if splits == 1:
            at = rows_of(out, rows, out_stride, out_head_stride, HEADS)
            gl.store(at[:, None] + dims, result, live[:, None])
            if LSE:
                gl.store(lse + rows, top, live)
        else:
            place = slot * ROWS + within
            gl.store(partials + place[:, None] * CKV + dims, result, live[:, None])
            gl.store(partial_lse + place, top, live)
            if split == 0:
                gl.store(split_state + COUNTERS + rows, place * 256 + splits - 1, live)
        taken, first_turn = taken + 1, last + 1
        (turns,) = _hear(notes, taken, 0, 1, MIX_LANES)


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
    dtype: gl.constexpr = q_nope.dtype.element_ty
    nope = gl.allocate_shared_memory(dtype, [1, ROWS, CKV], SWIZZLED)
    pe = gl.allocate_shared_memory(dtype, [ROWS, KPE], SWIZZLED)
    latents = _ring(gl.allocate_shared_memory(dtype, [2, TOKENS, CKV], SWIZZLED), GROUP_THREADS, 1)
    rotaries = _ring(gl.allocate_shared_memory(dtype, [2, TOKENS, KPE], SWIZZLED), 1, 1)
    weights_ring = _ring(gl.allocate_shared_memory(dtype, [1, ROWS, TOKENS], SWIZZLED), 1, 1)
    factors, tops = [gl.allocate_shared_memory(gl.float32, [ROWS], PLAIN) for _ in (0, 1)]
    notes = _ring(gl.allocate_shared_memory(gl.int32, [2, 32], PLAIN), 1, 2)
    shared = (nope, pe, latents, rotaries, weights_ring, factors, tops, notes)
    given = (q_nope, nope_stride, nope_head_stride, q_pe + PE_OFFSET, pe_stride, pe_head_stride)
    results = (out, out_stride, out_head_stride, lse, empty_lse, partials, partial_lse, split_state)
    FORM: gl.constexpr = (HEADS, BATCH, RAGGED, LAST_PAGE, PDL)
    CACHE: gl.constexpr = (PAGE, CKV_PAGE, CKV_TOKEN, KPE_PAGE, KPE_TOKEN)
    caches, table = (ckv, kpe + KPE_OFFSET, indices), (qo_indptr, kv_indptr, lengths)
    limits = (batch, causal, units, min_tiles, max_splits)
    gl.warp_specialize(
        [
            (_mix, (shared, results, HEADS, LSE)),
            (_score, (shared, causal, scale, HEADS)),
            (_fetch, (shared, given, caches, table, limits, split_state, FORM, CACHE)),
        ],
        [4, 4],
        [SCORE_REGISTERS, FETCH_REGISTERS],
    )
