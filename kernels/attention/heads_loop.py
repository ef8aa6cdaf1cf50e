"""The decode loop for several KV heads at once, with a warp for each.

Where a token's heads lie side by side, this reads longer runs of memory. On an H100, two heads are
2 to 4% faster than one for even batches of 128 requests or more, and eight are no better.
"""

import triton
import triton.language as tl

from fib_apply.kernels.attention import attention_tiles as tiles


@triton.jit
def attend(  # type: ignore[no-untyped-def]
    q, q_at, live, k, v, indices, start, end, scale,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, TOGETHER: tl.constexpr, DIM: tl.constexpr, CAP: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """As `decode_loop.attend`. The queries of each KV head take an equal share of the rows."""
    ROWS: tl.constexpr = live.shape[0]
    QUERIES: tl.constexpr = ROWS // TOGETHER
    pages = tiles.pages_at(indices, start + tl.arange(0, TOKENS), end, PAGE)
    dims = tl.arange(0, DIM)[None, None, :]
    q_at, live = tl.reshape(q_at, [TOGETHER, QUERIES, 1]), tl.reshape(live, [TOGETHER, QUERIES, 1])
    queries = tl.load(q + tl.multiple_of(q_at, [8, 8, 8]) + dims, live, 0.0)
    within = tl.arange(0, TOGETHER)[:, None, None].to(tl.int64) * HEAD_STRIDE + dims

    top = tl.full([TOGETHER, QUERIES], float("-inf"), tl.float32)
    totals = tl.zeros([TOGETHER, QUERIES, TOKENS], tl.float32)
    output = tl.zeros([TOGETHER, QUERIES, DIM], tl.float32)
    for tile in range(start, end, TOKENS):
        position = tile + tl.arange(0, TOKENS)
        inside = position < end
        at = tiles.rows_at(pages, position, PAGE, PAGE_STRIDE, TOKEN_STRIDE)[None, :, None] + within
        pages = tiles.pages_at(indices, position + TOKENS, end, PAGE)
        keys = tl.load(k + at, inside[None, :, None], 0.0)
        values = tl.load(v + at, inside[None, :, None], 0.0)
        scores = tiles.capped(tl.dot(queries, tl.permute(keys, 0, 2, 1)) * scale, CAP)
        scores = tl.where(inside[None, None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 2))
        weights, shrink = tl.exp2(scores - new_top[:, :, None]), tl.exp2(top - new_top)[:, :, None]
        output = tl.dot(weights.to(values.dtype), values, output * shrink)
        top, totals = new_top, totals * shrink + weights
    totals = tl.sum(totals, 2)
    return tl.reshape(top, [ROWS]), tl.reshape(totals, [ROWS, 1]), tl.reshape(output, [ROWS, DIM])
