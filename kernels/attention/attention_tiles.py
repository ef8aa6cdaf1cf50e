"""What every attention kernel does with one tile of keys: fetch, score, mask and absorb it.

Scores are in base 2 once scaled, so `scale` is always `sm_scale * log2(e)`. A tile of scores is
[queries, keys]. Positions count keys from the start of their request.

An op with sinks returns no LSE. With SINKS, a kernel reads them from its parameter `lse`.
"""

import triton
import triton.language as tl

from fib_apply.kernels import amd

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def pages_at(indices, position, end, PAGE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The page of each position, given the request's own part of the table. 0 from `end` on."""
    return tl.load(indices + position // PAGE, position < end, 0)


@triton.jit
def rows_at(  # type: ignore[no-untyped-def]
    pages, position, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr
):
    """Where each position lies in a cache, in elements. A cache can exceed 32 bits."""
    rows = pages.to(tl.int64) * PAGE_STRIDE
    if PAGE > 1:
        rows += (position % PAGE).to(tl.int64) * TOKEN_STRIDE
    return rows


@triton.jit
def load_rows(  # type: ignore[no-untyped-def]
    cache, rows, inside, DIM: tl.constexpr, dtype: tl.constexpr
):
    """[rows, DIM] as `dtype`, which holds any fp8 value exactly. `inside` is None for all rows."""
    at = cache + rows[:, None] + tl.arange(0, DIM)
    return (tl.load(at) if inside is None else tl.load(at, inside[:, None], 0.0)).to(dtype)


@triton.jit
def capped(scores, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """`CAP * tanh(score / CAP)` of scaled scores. A cap of 0 is none."""
    if CAP > 0:
        scores = CAP * LOG2E * (1 - 2 / (tl.exp2(scores * (2 / CAP)) + 1))
    return scores


@triton.jit
def alibi_slopes(heads, HEADS: tl.constexpr):  # type: ignore[no-untyped-def]
    """In base 2. flashinfer adds `slope * (key position - index of the query in its request)`."""
    WHOLE: tl.constexpr = triton.next_power_of_2(HEADS + 1) // 2
    steps = tl.where(heads < WHOLE, 2 * heads + 2, 2 * (heads - WHOLE) + 1)
    return tl.exp2(steps.to(tl.float32) * (-4 / WHOLE)) * LOG2E


@triton.jit
def visible(  # type: ignore[no-untyped-def]
    own, position, end, CAUSAL: tl.constexpr, WINDOW: tl.constexpr
):
    """Which keys each query sees. Masks align bottom-right: `own` is `keys - queries + index`."""
    seen = position[None, :] < end
    if CAUSAL:
        seen = position[None, :] <= tl.minimum(own, end - 1)[:, None]
    if WINDOW >= 0:
        seen &= position[None, :] >= (own - WINDOW)[:, None]
    return seen


@triton.jit
def mask_bits(packed, index, first_key, keys, live):  # type: ignore[no-untyped-def]
    """For each query, a word with the next 32 bits of its row of a request's custom mask.

    The mask is [queries, `keys`] bits, each byte's lowest first.
    """
    row = index.to(tl.int64) * keys
    first, last = row + first_key, row + keys - 1
    word = tl.zeros(index.shape, tl.int64)
    for n in tl.static_range(5):
        byte = tl.load(packed + tl.minimum((first >> 3) + n, last >> 3), live, 0)
        word |= (byte.to(tl.int64) & 255) << (8 * n)
    return (word >> (first & 7)).to(tl.int32)


@triton.jit
def weigh(scores, scale, top, MAY_BE_BLIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first half of `absorb`: the new `top`, the weights, and how earlier sums shrink."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    base = tl.where(new_top == float("-inf"), 0.0, new_top) if MAY_BE_BLIND else new_top
    return new_top, tl.exp2(scores * scale - base[:, None]), tl.exp2(top - base)


@triton.jit
def absorb(  # type: ignore[no-untyped-def]
    scores, scale, values, top, total, output, MAY_BE_BLIND: tl.constexpr
):
    """One step of the online softmax. Returns `top`, `total` and `output`, from -inf, 0 and 0.

    Hidden scores are -inf. A positive `scale` costs nothing here, as it joins the subtraction;
    pass 1.0 for scaled scores. MAY_BE_BLIND allows a query that has seen no key yet. A `total`
    shaped like `scores` is left for the caller to sum, which spares a small tile a barrier.
    """
    new_top, weights, shrink = weigh(scores, scale, top, MAY_BE_BLIND)
    if len(total.shape) == 1:
        total = total * shrink + tl.sum(weights, 1)
    output = tl.dot(amd.rounded(weights, values.dtype), values, output * shrink[:, None])
    if len(total.shape) == 2:
        total = total * shrink[:, None] + weights
    return new_top, total, output


@triton.jit
def load_sinks(sinks, heads, live, split):  # type: ignore[no-untyped-def]
    """In base 2. They count once, so only in a row's first split."""
    given = tl.load(sinks + heads, live, 0.0).to(tl.float32) * LOG2E
    return tl.where(split == 0, given, float("-inf"))


@triton.jit
def absorb_sinks(sinks, top, total, v_scale):  # type: ignore[no-untyped-def]
    """`top`, `total` and `v_scale` for `finish`, after one more key whose value is zero."""
    new_top = tl.maximum(top, sinks)
    base = tl.where(new_top == float("-inf"), 0.0, new_top)
    shrink = tl.exp2(top - base)
    return new_top, total * shrink + tl.exp2(sinks - base), v_scale * shrink


@triton.jit
def finish(top, total, output, any_seen, v_scale, empty_lse):  # type: ignore[no-untyped-def]
    """The output and the LSE in base 2. A query that saw no key gets zeros and `empty_lse`."""
    total = tl.where(any_seen, total, 1.0)
    result = output * (v_scale / total)[:, None]
    return result, tl.where(any_seen, top + tl.log2(total), empty_lse)
