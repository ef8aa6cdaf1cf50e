"""Prefill's two launches: attention for a tile of rows, and the merge of split tiles."""

import triton
import triton.language as tl

from fib_apply.kernels.attention import attention_splits as splitting
from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import clamped_loop
from fib_apply.kernels.attention import prefill_schedule as schedule

NO_KEYS = tl.constexpr(-1e30)  # the LSE of a split that saw none: finite, so that it merges
ALWAYS, BY_BRANCH, SECOND_LOOP = map(tl.constexpr, range(3))  # how blocks on an edge are masked
UNSPECIALISED = [
    *("lse", "counter", "qo_indptr", "kv_indptr", "indices", "last_page_len", "mask"),
    *("mask_indptr", "batch", "rows", "keys", "most_keys"),
    *("q_stride", "q_head_stride", "k_head_stride", "v_head_stride"),
]


@triton.jit(do_not_specialize=UNSPECIALISED)
def attend(  # type: ignore[no-untyped-def]
    q, k, v, out, partials, lse, counter, qo_indptr, kv_indptr, indices, last_page_len, mask,
    mask_indptr, batch, rows, keys, most_keys, q_stride, q_head_stride, k_head_stride,
    v_head_stride, sm_scale, v_scale, empty_lse,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr,
    ROWS: tl.constexpr, SHARES: tl.constexpr, LEAST: tl.constexpr, TOKENS: tl.constexpr,
    K_PAGE_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_PAGE_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, V_OFFSET: tl.constexpr, EXTRA_DIM: tl.constexpr, PART: tl.constexpr,
    CAP: tl.constexpr, ALIBI: tl.constexpr, MASKED: tl.constexpr, SCALE_FIRST: tl.constexpr,
    EDGES: tl.constexpr, CLAMPED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """Keys have DIM + EXTRA_DIM elements, and values DIM, of which a program takes PART.

    The work is cut into about SHARES shares, of at least LEAST keys. With none, nothing is split.
    """
    HEADS: tl.constexpr = GROUP * KV_HEADS
    program = tl.program_id(0)
    kv_head, part = program % KV_HEADS, program // KV_HEADS % (DIM // PART) * PART
    slot = program // (KV_HEADS * (DIM // PART))
    table = (qo_indptr, kv_indptr, last_page_len, batch, rows, keys)
    slots = schedule.slots_of(table, most_keys, GROUP, ROWS, SHARES, LEAST)
    # After the spare workers, counted backwards: each request's longest tiles start first.
    worker = slots + schedule.first_worker(batch, rows, GROUP, ROWS) - 1 - slot

    # The plan wrote the lengths before the launch ahead of this one, so reading them need not wait.
    request = schedule.request_of(worker, table, tl.arange(0, 32), GROUP, ROWS, PAGE)
    splits = 1
    if SHARES:
        slot = tl.where(slot < slots, slot, -1)
        request, spare_tile, split, splits = schedule.assignment(
            slot, request, table, most_keys, GROUP, ROWS, PAGE, CAUSAL, WINDOW, SHARES, LEAST
        )
    first_row, queries, first_key, length = schedule.lengths_of(request, table, PAGE)
    tile_row = (worker - schedule.first_worker(request, first_row, GROUP, ROWS)) * ROWS
    if SHARES:
        tile_row = tl.where(slot < 0, tile_row, spare_tile * ROWS)
    if (tile_row < 0) | (tile_row >= queries * GROUP) | (splits == 0):
        if PDL:  # whatever follows waits for this launch alone
            tl.extra.cuda.gdc_wait()
        return

    row = tile_row + tl.arange(0, ROWS)
    index, heads, live = row // GROUP, kv_head * GROUP + row % GROUP, row < queries * GROUP
    own = index + (length - queries)
    first_own = tile_row // GROUP + (length - queries)
    start, end = schedule.keys_of(tile_row, queries, length, GROUP, ROWS, CAUSAL, WINDOW)
    if SHARES:
        each = tl.cdiv(tl.maximum(end - start, 0), splits * TOKENS) * TOKENS
        start += split * each
        end = tl.minimum(end, start + each)
    clear = tl.minimum(first_own + 1, end) if CAUSAL else end  # every row sees the keys before it

    # These strides come in units of 16 bytes: seeing that, the compiler uses wide loads.
    WIDE: tl.constexpr = 128 // k.dtype.element_ty.primitive_bitwidth
    dtype: tl.constexpr = q.dtype.element_ty
    q_at = ((first_row + index).to(tl.int64) * q_stride + heads.to(tl.int64) * q_head_stride) * 8
    k += kv_head.to(tl.int64) * k_head_stride * WIDE
    v += kv_head.to(tl.int64) * v_head_stride * WIDE + V_OFFSET + part
    if MASKED and PAGE >= 0:
        mask += tl.load(mask_indptr + request)
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    step, scale = tl.arange(0, TOKENS), sm_scale * tiles.LOG2E
    if PAGE > 0:
        own_pages = indices + first_key
        pages = tiles.pages_at(own_pages, start + step, end, PAGE)
    query = tiles.load_rows(q, q_at, live, DIM, dtype)
    if EXTRA_DIM:
        extra_query = tiles.load_rows(q + DIM, q_at, live, EXTRA_DIM, dtype)
    if ALIBI:
        slopes = tiles.alibi_slopes(heads, HEADS)
    if SINKS:
        sinks = tiles.load_sinks(lse, heads, live, split if SHARES else 0)

    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, PART], tl.float32)
    edge = start + tl.maximum(clear - start, 0) // TOKENS * TOKENS
    for on_edge in tl.static_range(0 if EDGES == SECOND_LOOP else 1, 2):
        low = edge if on_edge and EDGES == SECOND_LOOP else start
        for block in range(low, end if on_edge else edge, TOKENS):
            position = block + step
            inside = position < end if on_edge else None
            if PAGE > 0:
                token = position.to(tl.uint32) if CLAMPED else position
                k_base, k_rows = k, tiles.rows_at(pages, token, PAGE, K_PAGE_STRIDE, K_STRIDE)
                v_base, v_rows = v, tiles.rows_at(pages, token, PAGE, V_PAGE_STRIDE, V_STRIDE)
                # Fetched a block ahead, so that every pipeline stage holds keys and values.
                if CLAMPED:
                    last = (end - 1).to(tl.uint32)
                    pages = clamped_loop.pages_at(indices, first_key, token + TOKENS, last, PAGE)
                else:
                    pages = tiles.pages_at(own_pages, position + TOKENS, end, PAGE)
            else:
                k_base, k_rows = k + (first_key + block).to(tl.int64) * K_STRIDE, step * K_STRIDE
                v_base, v_rows = v + (first_key + block).to(tl.int64) * V_STRIDE, step * V_STRIDE
            scores = tl.dot(query, tl.trans(tiles.load_rows(k_base, k_rows, inside, DIM, dtype)))
            if EXTRA_DIM:
                extra = tiles.load_rows(k_base + DIM, k_rows, inside, EXTRA_DIM, dtype)
                scores = tl.dot(extra_query, tl.trans(extra), scores)
            values = tiles.load_rows(v_base, v_rows, inside, PART, dtype)
            if SCALE_FIRST:
                scores = tiles.capped(scores * scale, CAP)
            if ALIBI:  # from the query's own position, where float32 has the most digits
                scores += slopes[:, None] * (position[None, :] - own[:, None]).to(tl.float32)
            if MASKED:
                bits = tiles.mask_bits(mask, index, block, length, live)
                scores = tl.where(bits[:, None] >> step[None, :] & 1 != 0, scores, float("-inf"))
            if on_edge:
                hides = block >= edge
                if WINDOW >= 0:
                    hides |= block < first_own + (ROWS - 1) // GROUP + 1 - WINDOW
                if EDGES != BY_BRANCH or hides:
                    seen = tiles.visible(own, position, end, CAUSAL, WINDOW)
                    scores = tl.where(seen, scores, float("-inf"))
            factor = 1.0 if SCALE_FIRST else scale
            top, total, output = tiles.absorb(scores, factor, values, top, total, output, True)
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    if ALIBI:
        top += slopes * (length - queries)
    if SINKS:
        top, total, v_scale = tiles.absorb_sinks(sinks, top, total, v_scale)
    none = tl.where(splits == 1, empty_lse, NO_KEYS)
    result, top = tiles.finish(top, total, output, top != float("-inf"), v_scale, none)

    dims = part + tl.arange(0, PART)
    if splits == 1:
        at = schedule.place_of(row, first_row, kv_head, GROUP, HEADS)
        tl.store(out + at[:, None] * DIM + dims, result, live[:, None])
        if LSE:
            tl.store(lse + at, top, live)
    else:
        place = (slot * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(partials + place[:, None] * DIM + dims, result, live[:, None])
        tl.store(partials + slots * KV_HEADS * ROWS * DIM + place, top, live)


@triton.jit(do_not_specialize=UNSPECIALISED)
def merge_splits(  # type: ignore[no-untyped-def]
    q, k, v, out, partials, lse, counter, qo_indptr, kv_indptr, indices, last_page_len, mask,
    mask_indptr, batch, rows, keys, most_keys, q_stride, q_head_stride, k_head_stride,
    v_head_stride, sm_scale, v_scale, empty_lse,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, LSE: tl.constexpr, PDL: tl.constexpr,
    ROWS: tl.constexpr, SHARES: tl.constexpr, LEAST: tl.constexpr, HELD: tl.constexpr,
):  # fmt: skip
    """A program for each slot and KV head. Those of one tile share its rows out.

    A program holds HELD partial rows at once.
    """
    slot, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    table = (qo_indptr, kv_indptr, last_page_len, batch, rows, keys)
    slots = schedule.slots_of(table, most_keys, GROUP, ROWS, SHARES, LEAST)
    request, tile, split, splits = schedule.assignment(
        slot, slot * 0, table, most_keys, GROUP, ROWS, PAGE, CAUSAL, WINDOW, SHARES, LEAST
    )
    first_row, queries, _first_key, _length = schedule.lengths_of(request, table, PAGE)
    if PDL:  # even with nothing to merge
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    filled = tl.where(splits > 0, tl.minimum(queries * GROUP - tile * ROWS, ROWS), 0)
    partial_lse = partials + slots * KV_HEADS * ROWS * DIM
    # Few splits are merged for many rows at once, and many splits for one row.
    for some in tl.static_range(HELD // 4, 0, 1 - HELD // 4):
        if (splits > 16) == (some == 1):
            for first in tl.range(split * some, filled, tl.maximum(splits, 1) * some, num_stages=1):
                within = first + tl.arange(0, some)
                live, row = within < filled, tile * ROWS + within
                merged, merged_lse = splitting.merge(
                    partials,
                    partial_lse,
                    slot - split,
                    splits,
                    kv_head * ROWS + within,
                    live,
                    KV_HEADS * ROWS,
                    DIM,
                    HELD // some,
                )
                at = schedule.place_of(row, first_row, kv_head, GROUP, GROUP * KV_HEADS)
                tl.store(out + at[:, None] * DIM + tl.arange(0, DIM), merged, live[:, None])
                if LSE:
                    tl.store(lse + at, tl.where(merged_lse > NO_KEYS, merged_lse, empty_lse), live)
