"""Cuts a batch of latent attention into pieces of about equal work, on the device.

All heads share their keys, so a request's queries and heads form one list of rows, taken ROWS at a
time. A piece is such a block of rows and one split of its keys. The grid depends on the numbers
of requests and rows alone, so a captured launch stays right and balanced when lengths change.

A piece fills most of a compute unit's shared memory, and one piece too many would double the
time. So the share of a piece is the least for which all of them run at once, if there is one.
"""

import math

import triton
import triton.language as tl

SHARES_TRIED = tl.constexpr(8)  # from the mean work of a unit to twice that


def most_blocks(batch: int, queries: int, heads: int, rows: int) -> int:
    """However the queries are dealt to the requests."""
    return (queries * heads + batch * (rows - math.gcd(heads, rows))) // rows


def most_pieces(blocks: int, units: int) -> int:
    return max(units, blocks + triton.cdiv(units, 2))


def most_slots(units: int) -> int:
    """For the results of split blocks, whose pieces hold over half a share each on average."""
    return 2 * units


@triton.jit
def extent(  # type: ignore[no-untyped-def]
    qo_indptr,
    kv_indptr,
    lengths,
    request,
    real,
    PAGE: tl.constexpr,
    RAGGED: tl.constexpr,
    LAST_PAGE: tl.constexpr,
):
    """A request's first query, and its numbers of queries and keys.

    Unless RAGGED, each has one query. With LAST_PAGE, `lengths` holds the fill of its last page.
    """
    if RAGGED:
        first_query = tl.load(qo_indptr + request, real, 0)
        queries = tl.load(qo_indptr + request + 1, real, 0) - first_query
    else:
        first_query, queries = request, tl.where(real, 1, 0)
    if LAST_PAGE:
        keys = tl.load(kv_indptr + request + 1, real, 0) - tl.load(kv_indptr + request, real, 0)
        if PAGE > 1:
            keys = tl.where(keys > 0, (keys - 1) * PAGE + tl.load(lengths + request, real, 0), 0)
    else:
        keys = tl.load(lengths + request, real, 0)
    return first_query, queries, keys


@triton.jit
def splits_of(tiles, share, max_splits):  # type: ignore[no-untyped-def]
    return tl.minimum(tl.maximum(tl.cdiv(tiles, share), 1), max_splits)


@triton.jit
def span(  # type: ignore[no-untyped-def]
    piece, split, splits, queries, keys, causal,
    HEADS: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """A piece's first row, how many keys its request's first query sees, and its keys."""
    first_row = (tl.cdiv(queries * HEADS, ROWS) - 1 - piece // splits) * ROWS  # longest first
    origin = keys - causal * (queries - 1)
    reach = tl.maximum(tl.minimum(origin + causal * ((first_row + ROWS - 1) // HEADS), keys), 0)
    start = tl.cdiv(reach, TOKENS) * split // splits * TOKENS
    end = tl.minimum(tl.cdiv(reach, TOKENS) * (split + 1) // splits * TOKENS, reach)
    return first_row, origin, start, end


@triton.jit
def share_of(  # type: ignore[no-untyped-def]
    blocks, tiles, units, min_tiles, max_splits, GLUON: tl.constexpr = False
):
    """The most tiles in a piece, from each request's blocks and tiles."""
    mean = tl.sum(blocks.to(tl.float32) * tiles.to(tl.float32)) / units
    share = tl.maximum(tl.ceil(2 * mean).to(tl.int32), min_tiles)
    if GLUON and blocks.shape[0] <= 256:  # as below, without a second axis to lay out
        for n in tl.static_range(SHARES_TRIED - 1):
            less = tl.maximum(tl.ceil(mean * (1 + n / (SHARES_TRIED - 1))).to(tl.int32), min_tiles)
            fits = tl.sum(blocks * splits_of(tiles, less, max_splits)) <= units
            share = tl.where(fits, tl.minimum(share, less), share)
    elif blocks.shape[0] <= 256:  # a larger batch fills the units as it is
        tried = tl.ceil(mean * (1 + tl.arange(0, SHARES_TRIED) / (SHARES_TRIED - 1)))
        shares = tl.maximum(tried.to(tl.int32), min_tiles)
        counts = tl.sum(blocks[:, None] * splits_of(tiles[:, None], shares[None, :], max_splits), 0)
        share = tl.min(tl.where(counts <= units, shares, share))
    return share


@triton.jit
def locate(piece, blocks, pieces):  # type: ignore[no-untyped-def]
    """A piece's request, its number in that request, and the request's first slot.

    A piece past the last has a request past the last.
    """
    before = tl.cumsum(pieces) <= piece
    passed = tl.where(before, pieces, 0)
    first_slot = tl.sum(tl.where(pieces > blocks, passed, 0))
    return tl.sum(before.to(tl.int32)), piece - tl.sum(passed), first_slot
