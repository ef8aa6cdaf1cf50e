"""Prefill for Hopper, in Gluon: each program stays for many tiles, and its warps have roles.

One warp group takes the next tile, and fetches its queries, keys and values into rings of shared
memory, running ahead from tile to tile. Two others take half of the tile's rows each, and weigh
one block of scores while the tensor cores mix the values of the block before. Triton's own
pipeliner does neither: on an H100, a prompt of 4,096 tokens takes 238 µs here and 302 there.

Discovery leaves this folder alone, since Triton has had these parts of Gluon only since 3.6.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import prefill_schedule as schedule
from fib_apply.kernels.attention.prefill_programs import UNSPECIALISED

# Renamed after Triton 3.6.
async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)

HALF, ROWS = gl.constexpr(64), gl.constexpr(128)
GROUP_THREADS = gl.constexpr(128)
# Three warp groups start with this many registers each. Then the fetching one gives some up.
OPTIONS = {"num_warps": 4, "maxnreg": 168}
COMPUTE_REGISTERS, FETCH_REGISTERS = gl.constexpr(216), gl.constexpr(72)
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.jit
def _ring(buffers, WRITERS: gl.constexpr, READERS: gl.constexpr):  # type: ignore[no-untyped-def]
    """The buffers, and for each a barrier that says it is full and one that says it is free.

    Each side counts its turns, which give it the buffer and the barrier's phase.
    """
    STAGES: gl.constexpr = buffers.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=WRITERS)
        mbarrier.init(free.index(stage), count=READERS)
    return buffers, full, free


@gluon.jit
def _copied(  # type: ignore[no-untyped-def]
    dtype: gl.constexpr, STAGES: gl.constexpr, LENGTH: gl.constexpr, DIM: gl.constexpr,
    EXTRA_DIM: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    """A ring for `_fill`. A head that is not a power of two has a second set of buffers."""
    buffers = gl.allocate_shared_memory(dtype, [STAGES, LENGTH, DIM], SWIZZLED)
    ring = _ring(buffers, GROUP_THREADS, READERS)
    if EXTRA_DIM:
        ring += (gl.allocate_shared_memory(dtype, [STAGES, LENGTH, EXTRA_DIM], SWIZZLED),)
    return ring


@gluon.jit
def _claim(ring, turn):  # type: ignore[no-untyped-def]
    """Wait for a buffer to be free. Returns it, and the barrier on which to say it is full."""
    buffers, full, free = ring[0], ring[1], ring[2]
    stage = turn % buffers.shape[0]
    mbarrier.wait(free.index(stage), (turn // buffers.shape[0] & 1) ^ 1)
    return buffers.index(stage), full.index(stage)


@gluon.jit
def _take(ring, turn):  # type: ignore[no-untyped-def]
    buffers, full = ring[0], ring[1]
    mbarrier.wait(full.index(turn % buffers.shape[0]), turn // buffers.shape[0] & 1)
    return buffers.index(turn % buffers.shape[0])


@gluon.jit
def _release(ring, turn):  # type: ignore[no-untyped-def]
    tl.debug_barrier()  # one thread speaks for its warp group
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))


@gluon.jit
def _fill(ring, turn, base, rows, inside):  # type: ignore[no-untyped-def]
    at = base + rows[:, None] + gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, COPIES))[None, :]
    buffer, full = _claim(ring, turn)
    async_load(buffer, at, inside[:, None])
    if len(ring) > 3:
        dims = ring[0].shape[2] + gl.arange(0, ring[3].shape[2], gl.SliceLayout(0, COPIES))
        rest = ring[3].index(turn % ring[3].shape[0])
        async_load(rest, base + rows[:, None] + dims[None, :], inside[:, None])
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _announce(ring, turn, queries, length, first_row, tile_row, kv_head):  # type: ignore[no-untyped-def]
    """Tell the computing warps their next tile. One without queries ends their work."""
    lanes = gl.arange(0, 32, LANES)
    note = gl.where(lanes == 0, queries, gl.where(lanes == 1, length, kv_head))
    note = gl.where(lanes == 2, first_row, gl.where(lanes == 3, tile_row, note))
    buffer, full = _claim(ring, turn)
    buffer.store(note)
    tl.debug_barrier()
    mbarrier.arrive(full)


@gluon.jit
def _hear(ring, turn):  # type: ignore[no-untyped-def]
    note, lanes = _take(ring, turn).load(LANES), gl.arange(0, 32, LANES)
    facts = [gl.sum(gl.where(lanes == n, note, 0), 0) for n in (0, 1, 2, 3, 4)]
    _release(ring, turn)
    return facts


@gluon.jit
def _fetch(rings, sources, strides, table, counter, FORM, CACHE):  # type: ignore[no-untyped-def]
    GROUP: gl.constexpr = FORM[0]
    KV_HEADS: gl.constexpr = FORM[1]
    CAUSAL: gl.constexpr = FORM[2]
    WINDOW: gl.constexpr = FORM[3]
    PAGE: gl.constexpr = CACHE[0]
    notes, q_rings, k_ring, v_ring = rings
    TOKENS: gl.constexpr = k_ring[0].shape[1]
    q, k, v, indices = sources
    q_stride, q_head_stride, k_head_stride, v_head_stride = strides
    lanes, step = gl.arange(0, 32, LANES), gl.arange(0, TOKENS, gl.SliceLayout(1, COPIES))
    jobs = schedule.first_worker(table[3], table[4], GROUP, ROWS) * KV_HEADS
    job, programs = gl.program_id(0), gl.num_programs(0)
    tile_turn, turn = job * 0, job * 0
    while job < jobs:
        worker, kv_head = (jobs - 1 - job) // KV_HEADS, job % KV_HEADS
        request = schedule.request_of(worker, table, lanes, GROUP, ROWS, PAGE)
        first_row, queries, first_key, length = schedule.lengths_of(request, table, PAGE)
        tile_row = (worker - schedule.first_worker(request, first_row, GROUP, ROWS)) * ROWS
        start, end = schedule.keys_of(tile_row, queries, length, GROUP, ROWS, CAUSAL, WINDOW)
        if FORM[6]:  # the other warps touch no memory until these have fetched something
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        if (tile_row >= 0) & (tile_row < queries * GROUP):
            if PAGE > 0:
                pages = tiles.pages_at(indices + first_key, start + step, end, PAGE)
            for half in gl.static_range(2):
                row = tile_row + half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, COPIES))
                token, heads = first_row + row // GROUP, kv_head * GROUP + row % GROUP
                q_at = (token.to(gl.int64) * q_stride + heads.to(gl.int64) * q_head_stride) * 8
                _fill(q_rings[half], tile_turn, q, q_at, row < queries * GROUP)
            _announce(notes, tile_turn, queries, length, first_row, tile_row, kv_head)
            tile_turn += 1
            k_head = k + kv_head.to(gl.int64) * k_head_stride * 8
            v_head = v + kv_head.to(gl.int64) * v_head_stride * 8 + CACHE[5]
            # Even a tile that sees no key has one block, all of it masked.
            for block in range(start, gl.maximum(end, start + 1), TOKENS):
                position = block + step
                if PAGE > 0:
                    k_rows = tiles.rows_at(pages, position, PAGE, CACHE[1], CACHE[2])
                    v_rows = tiles.rows_at(pages, position, PAGE, CACHE[3], CACHE[4])
                    pages = tiles.pages_at(indices + first_key, position + TOKENS, end, PAGE)
                    _fill(k_ring, turn, k_head, k_rows, position < end)
                    _fill(v_ring, turn, v_head, v_rows, position < end)
                else:
                    key = (first_key + block).to(gl.int64)
                    _fill(k_ring, turn, k_head + key * CACHE[2], step * CACHE[2], position < end)
                    _fill(v_ring, turn, v_head + key * CACHE[4], step * CACHE[4], position < end)
                turn += 1
        # One request's tiles get steadily shorter, so dealing them to and fro is even.
        job = job // programs * programs + 2 * programs - 1 - job % programs
        if PAGE >= 0:  # noqa: SIM102 (the first is decided by the compiler)
            if table[3] > 1:
                ticket = gl.atomic_add(counter, 1, sem="relaxed")
                if ticket == jobs - 1:  # each job draws one, so this is the last
                    gl.store(counter, 0)
                job = programs + ticket
    _announce(notes, tile_turn, job * 0, job, job, job, job)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _score(q_ring, tile_turn, k_ring, turn, blank):  # type: ignore[no-untyped-def]
    """Start on a block's scores, once its keys have come."""
    stage, keys = tile_turn % q_ring[0].shape[0], _take(k_ring, turn).permute((1, 0))
    scoring = hopper.warpgroup_mma(
        q_ring[0].index(stage), keys, blank, use_acc=False, is_async=True
    )
    if len(k_ring) > 3:
        rest = k_ring[3].index(turn % k_ring[3].shape[0]).permute((1, 0))
        scoring = hopper.warpgroup_mma(q_ring[3].index(stage), rest, scoring, is_async=True)
    return scoring


@gluon.jit
def _weigh(scores, top, total, block, bounds, scale, FORM):  # type: ignore[no-untyped-def]
    CAUSAL: gl.constexpr = FORM[2]
    WINDOW: gl.constexpr = FORM[3]
    CAP: gl.constexpr = FORM[4]
    own, first_own, end = bounds
    if CAP > 0:
        scores = tiles.capped(scores * scale, CAP)
    on_edge = block + scores.shape[1] > (gl.minimum(first_own + 1, end) if CAUSAL else end)
    if WINDOW >= 0:
        on_edge |= block < first_own + (HALF - 1) // FORM[0] + 1 - WINDOW
    if on_edge:
        step = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        seen = tiles.visible(own - block, step, end - block, CAUSAL, WINDOW)
        scores = gl.where(seen, scores, float("-inf"))
    top, weights, shrink = tiles.weigh(scores, 1.0 if CAP > 0 else scale, top, True)
    return weights, top, total * shrink + gl.sum(weights, 1), shrink


@gluon.jit
def _compute(rings, out, lse, factors, FORM, WHICH: gl.constexpr):  # type: ignore[no-untyped-def]
    GROUP: gl.constexpr = FORM[0]
    HEADS: gl.constexpr = GROUP * FORM[1]
    notes, q_ring, k_ring, v_ring = rings[0], rings[1][WHICH], rings[2], rings[3]
    TOKENS: gl.constexpr = k_ring[0].shape[1]
    DIM: gl.constexpr = v_ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16])
    OUTPUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, OUTPUT, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, OUTPUT)
    dtype: gl.constexpr = k_ring[0].dtype
    scale, v_scale, empty_lse = factors
    blank = gl.zeros([HALF, TOKENS], gl.float32, SCORES)
    tile_turn, turn = gl.to_tensor(0), gl.to_tensor(0)
    queries, length, first_row, tile_row, kv_head = _hear(notes, tile_turn)
    while queries > 0:
        start, end = schedule.keys_of(tile_row, queries, length, GROUP, ROWS, FORM[2], FORM[3])
        half_row, prefix = tile_row + WHICH * HALF, length - queries
        row = half_row + gl.arange(0, HALF, gl.SliceLayout(1, SCORES))
        bounds = (prefix + row // GROUP, prefix + half_row // GROUP, end)
        top = gl.full([HALF], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        total = gl.zeros([HALF], gl.float32, gl.SliceLayout(1, SCORES))
        output = gl.zeros([HALF, DIM], gl.float32, OUTPUT)
        if FORM[7]:
            member = half_row + gl.arange(0, HALF, BY_ROW)
            heads = kv_head * GROUP + member % GROUP
            sinks = gl.load(lse + heads)  # and not touched yet, so that nothing waits for it

        _take(q_ring, tile_turn)
        scores = hopper.warpgroup_mma_wait(0, (_score(q_ring, tile_turn, k_ring, turn, blank),))
        _release(k_ring, turn)
        weights, top, total, shrink = _weigh(scores, top, total, start, bounds, scale, FORM)
        mix = gl.convert_layout(weights.to(dtype), OPERAND)
        for block in range(start + TOKENS, end, TOKENS):
            scoring = _score(q_ring, tile_turn, k_ring, turn + 1, blank)
            output *= gl.convert_layout(shrink, BY_ROW)[:, None]
            mixing = hopper.warpgroup_mma(mix, _take(v_ring, turn), output, is_async=True)
            scores = hopper.warpgroup_mma_wait(1, (scoring,))
            _release(k_ring, turn + 1)
            weights, top, total, shrink = _weigh(scores, top, total, block, bounds, scale, FORM)
            _take(v_ring, turn)  # its loop keeps the assembler from moving the next wait up
            output, mix = hopper.warpgroup_mma_wait(0, (mixing, mix))
            _release(v_ring, turn)
            mix = gl.convert_layout(weights.to(dtype), OPERAND)
            turn += 1
        _release(q_ring, tile_turn)
        output *= gl.convert_layout(shrink, BY_ROW)[:, None]
        output = hopper.warpgroup_mma(mix, _take(v_ring, turn), output)
        _release(v_ring, turn)

        top, total = gl.convert_layout(top, BY_ROW), gl.convert_layout(total, BY_ROW)
        factor = v_scale
        if FORM[7]:
            in_base_2 = sinks.to(gl.float32) * tiles.LOG2E
            top, total, factor = tiles.absorb_sinks(in_base_2, top, total, v_scale)
        result, top = tiles.finish(top, total, output, top != float("-inf"), factor, empty_lse)
        stored = half_row + gl.arange(0, HALF, gl.SliceLayout(1, COPIES))
        at = schedule.place_of(stored, first_row, kv_head, GROUP, HEADS)[:, None] * DIM
        at += gl.arange(0, DIM, gl.SliceLayout(0, COPIES))[None, :]
        result = gl.convert_layout(result.to(dtype), COPIES)
        gl.store(out + at, result, (stored < queries * GROUP)[:, None])
        if FORM[5]:
            place = schedule.place_of(row, first_row, kv_head, GROUP, HEADS)
            gl.store(lse + place, gl.convert_layout(top, row.type.layout), row < queries * GROUP)
        tile_turn, turn = tile_turn + 1, turn + 1
        queries, length, first_row, tile_row, kv_head = _hear(notes, tile_turn)


@gluon.jit(do_not_specialize=UNSPECIALISED)
def attend(  # type: ignore[no-untyped-def]
    q, k, v, out, partials, lse, counter, qo_indptr, kv_indptr, indices, last_page_len, mask,
    mask_indptr, batch, rows, keys, most_keys, q_stride, q_head_stride, k_head_stride,
    v_head_stride, sm_scale, v_scale, empty_lse,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, CAUSAL: gl.constexpr, WINDOW: gl.constexpr,
    CAP: gl.constexpr, LSE: gl.constexpr, PDL: gl.constexpr, PAGE: gl.constexpr,
    K_PAGE_STRIDE: gl.constexpr, K_STRIDE: gl.constexpr, V_PAGE_STRIDE: gl.constexpr,
    V_STRIDE: gl.constexpr, V_OFFSET: gl.constexpr, DIM: gl.constexpr, TOKENS: gl.constexpr,
    EXTRA_DIM: gl.constexpr, SINKS: gl.constexpr,
):  # fmt: skip
    """`counter` deals out a batch's tiles. It holds 0 before and after."""
    dtype: gl.constexpr = q.dtype.element_ty
    STAGES: gl.constexpr = (
        2 if TOKENS * (DIM + EXTRA_DIM) > 8192 else 4
    )  # with the queries, at most 208 KiB
    Q_STAGES: gl.constexpr = 1 if DIM + EXTRA_DIM > 128 else 2
    notes = _ring(gl.allocate_shared_memory(gl.int32, [2, 32], PLAIN), 1, 2)
    upper = _copied(dtype, Q_STAGES, HALF, DIM, EXTRA_DIM, 1)
    lower = _copied(dtype, Q_STAGES, HALF, DIM, EXTRA_DIM, 1)
    k_ring = _copied(dtype, STAGES, TOKENS, DIM, EXTRA_DIM, 2)
    rings = (notes, (upper, lower), k_ring, _copied(dtype, STAGES, TOKENS, DIM, 0, 2))

    FORM: gl.constexpr = (GROUP, KV_HEADS, CAUSAL, WINDOW, CAP, LSE, PDL, SINKS)
    CACHE: gl.constexpr = (PAGE, K_PAGE_STRIDE, K_STRIDE, V_PAGE_STRIDE, V_STRIDE, V_OFFSET)
    table = (qo_indptr, kv_indptr, last_page_len, batch, rows, keys)
    strides = (q_stride, q_head_stride, k_head_stride, v_head_stride)
    factors = (sm_scale * tiles.LOG2E, v_scale, empty_lse)
    gl.warp_specialize(
        [
            (_compute, (rings, out, lse, factors, FORM, 0)),
            (_compute, (rings, out, lse, factors, FORM, 1)),
            (_fetch, (rings, (q, k, v, indices), strides, table, counter, FORM, CACHE)),
        ],
        [4, 4],
        [COMPUTE_REGISTERS, FETCH_REGISTERS],
    )
