"""A decode loop that masks no load: a position past the end reads the last token again.

On AMD every masked load is a branch. This loop also reads vLLM's packed cache. There a head's page
of keys is [DIM / X, PAGE, X], where X elements fill 16 bytes, and its values are
[PAGE / RUN, DIM, RUN], where RUN is PAGE or X.
"""

import triton
import triton.language as tl

from fib_apply.kernels.attention import attention_tiles as tiles
from fib_apply.kernels.attention import decode_loop


@triton.jit
def pages_at(indices, first, position, last, PAGE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Unsigned, which divides by a shift. All of the offset is a lane's, so that the base is the
    kernel's own argument: for any other, a buffer load may become a loop over lanes."""
    return tl.load(indices + (first + (tl.minimum(position, last) // PAGE).to(tl.int32)))


@triton.jit
def packed_places(  # type: ignore[no-untyped-def]
    pages, chunks, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, RUN: tl.constexpr,
    CHUNK: tl.constexpr, DIM: tl.constexpr, X: tl.constexpr,
):  # fmt: skip
    """Of a tile's keys and values in one head's cache, from where each token's chunk starts."""
    rows, within = pages.to(tl.uint32).to(tl.int64) * PAGE_STRIDE, (chunks % PAGE).to(tl.int32)
    dims, offset = tl.arange(0, DIM), tl.arange(0, pages.shape[0]) % CHUNK
    k_rows = tl.multiple_of(rows + (within + offset) * X, X)
    k_at = k_rows[:, None] + (dims // X * (PAGE * X) + dims % X)
    if PAGE == 1:  # which is no different from an ordinary cache
        v_at = k_at
    else:
        runs = tl.multiple_of(rows + (within // RUN * (DIM * RUN) + within % RUN), CHUNK)
        v_at = (tl.max_constancy(runs, CHUNK) + offset)[:, None] + dims * RUN
    return k_at, v_at


@triton.jit
def attend(  # type: ignore[no-untyped-def]
    q, q_at, heads, live, k, v, indices, first, start, end, scale,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, RUN: tl.constexpr,
    CHUNK: tl.constexpr, DIM: tl.constexpr, CAP: tl.constexpr, TOKENS: tl.constexpr,
    CACHE: tl.constexpr, PEELED: tl.constexpr = False,
):  # fmt: skip
    """As `decode_loop.attend`, with the request's pages from `indices[first]` on.

    With a RUN, the cache is packed, and CHUNK tokens divide both a run and a tile. Otherwise CHUNK
    is 1. CACHE is the loads' cache modifier. With PEELED, `start` is a multiple of TOKENS, and
    whole tiles have a loop of their own, which hides nothing.
    """
    QUERIES: tl.constexpr = heads.shape[0]
    X: tl.constexpr = 128 // k.dtype.element_ty.primitive_bitwidth
    dims, step = tl.arange(0, DIM), tl.arange(0, TOKENS).to(tl.uint32)
    queries = tiles.load_rows(q, q_at, live, DIM, q.dtype.element_ty)
    if X == 16 and queries.dtype != tl.float16:  # fp8 widens soonest to that
        queries, unit = decode_loop._as_fp16(queries)
        scale = scale * unit
    top = tl.full([QUERIES], float("-inf"), tl.float32)
    totals = tl.zeros([QUERIES, TOKENS], tl.float32)
    output = tl.zeros([QUERIES, DIM], tl.float32)
    if end > start:
        # A chunk is read whole, since anything finer would make every load narrow.
        begin = start // CHUNK * CHUNK
        last, chunks = ((end - 1) // CHUNK * CHUNK).to(tl.uint32), step // CHUNK * CHUNK
        pages = pages_at(indices, first, begin.to(tl.uint32) + chunks, last, PAGE)
        edge = begin + (end - begin) // TOKENS * TOKENS if PEELED else begin
        for on_edge in tl.static_range(0 if PEELED else 1, 2):
            for tile in range(edge if on_edge else begin, end if on_edge else edge, TOKENS):
                chunk = tl.cast(tile, tl.uint32) + chunks
                if RUN:
                    # Seeing that tiles are aligned, the compiler finds places in a page only once.
                    aligned = tl.cast(tile, tl.uint32) // TOKENS * TOKENS + chunks
                    own = tl.minimum(chunk, last) if on_edge else aligned
                    k_at, v_at = packed_places(pages, own, PAGE, PAGE_STRIDE, RUN, CHUNK, DIM, X)
                else:
                    within = (tl.minimum(chunk, last) % PAGE).to(tl.int32).to(tl.int64)
                    rows = pages.to(tl.uint32).to(tl.int64) * PAGE_STRIDE + within * TOKEN_STRIDE
                    k_at = rows[:, None] + dims
                    v_at = k_at
                # Fetched a tile ahead, so that every pipeline stage holds keys and values.
                pages = pages_at(indices, first, chunk + TOKENS, last, PAGE)
                position = tile + tl.arange(0, TOKENS)
                inside = position < end
                if RUN:
                    inside &= position >= start
                keys = tl.load(k + k_at, cache_modifier=CACHE).to(queries.dtype)
                values = tl.load(v + v_at, cache_modifier=CACHE).to(queries.dtype)
                if RUN and on_edge:  # the rest of a chunk may hold NaN, which zero would not hide
                    values = tl.where(inside[:, None], values, 0.0)
                scores = tiles.capped(tl.dot(queries, tl.trans(keys)) * scale, CAP)
                if on_edge:
                    scores = tl.where(inside[None, :], scores, float("-inf"))
                top, totals, output = tiles.absorb(scores, 1.0, values, top, totals, output, False)
    return top, totals, output
