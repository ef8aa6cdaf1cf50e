"""What the grouped product and the expert layer share: finding a tile of rows, and multiplying it.

The weights are the wide operand of the matrix instruction and the rows its narrow one, since a
segment seldom has more than a few. `tall_product` is for those that have.
"""

import triton
import triton.language as tl

from fib_apply.kernels.launch.launcher import Config

VECTOR = 8  # elements in a 16-byte load
MOST_SEGMENTS = 2048  # every program reads the bounds of all


@triton.jit
def find_tile(slot, starts, lengths, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Cut the segments into tiles. Returns the segment, first row and rows of one, or zeros."""
    tiles = tl.cdiv(lengths, ROWS)
    within = slot - (tl.cumsum(tiles, 0) - tiles)
    rows = tl.minimum(lengths - within * ROWS, ROWS)
    # Packed, so that one reduction fetches all three.
    found = (starts + within * ROWS).to(tl.int64) << 32 | tl.arange(0, starts.shape[0]) << 16 | rows
    found = tl.sum(tl.where((within >= 0) & (within < tiles), found, 0))
    return found >> 16 & 0xFFFF, (found >> 32).to(tl.int32), (found & 0xFFFF).to(tl.int32)


@triton.jit
def product(  # type: ignore[no-untyped-def]
    weights,
    real_columns,
    x,
    real_rows,
    K: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    SHUFFLED: tl.constexpr = False,
    weight_scales=None,
    x_scales=None,
    LARGEST: tl.constexpr = None,
    UNROLL: tl.constexpr = None,
):
    """Rows by columns, in float32. `weights` and `x` point at the first term of each.

    Weights in fp8 have a scale for each DEPTH terms. So has `x`, or it is rounded to fp8 here.
    """
    terms = tl.arange(0, DEPTH)
    if SHUFFLED:  # the first terms of 16 rows lie together, 16 bytes of each
        run: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
        weights = weights[:, None] + (terms // run * (16 * run) + terms % run)[None, :]
    else:
        weights = weights[:, None] + terms[None, :] * STEP
    x = x[None, :] + terms[:, None]
    total = tl.zeros([real_columns.shape[0], real_rows.shape[0]], tl.float32)
    if weight_scales is not None:  # each is loaded a step ahead, which the compiler does not do
        next_scale = tl.load(weight_scales, real_columns, 0.0)
    if x_scales is not None:
        next_x_scale = tl.load(x_scales, real_rows, 0.0)
    for done in tl.range(0, K, DEPTH, loop_unroll_factor=UNROLL):
        wanted, given = real_columns[:, None], real_rows[None, :]
        if K % DEPTH:
            wanted, given = (
                wanted & (terms < K - done)[None, :],
                given & (terms < K - done)[:, None],
            )
        left, right = tl.load(weights, wanted, 0.0), tl.load(x, given, 0.0)
        if weight_scales is None:
            total = tl.dot(left, right, total)
        else:
            step = tl.minimum(done + DEPTH, K - 1) // DEPTH
            if x_scales is None:
                scale = tl.maximum(tl.max(tl.abs(right), 0).to(tl.float32), 1e-10) / LARGEST
                right = (right * (1 / scale)[None, :]).to(left.dtype)
            else:
                scale, next_x_scale = next_x_scale, tl.load(x_scales + step, real_rows, 0.0)
            block_scale, next_scale = next_scale, tl.load(weight_scales + step, real_columns, 0.0)
            total += tl.dot(left, right) * (block_scale[:, None] * scale[None, :])
        weights += DEPTH * (16 if SHUFFLED else STEP)
        x += DEPTH
    return tl.trans(total)


@triton.jit
def tall_product(  # type: ignore[no-untyped-def]
    weights, real_columns, x, real_rows, even_scales, odd_scales, x_scales,
    K: tl.constexpr, DEPTH: tl.constexpr, SHUFFLED: tl.constexpr,
):  # fmt: skip
    """As `product`, with the rows as the wide operand. K is whole steps, and `x` is rounded.

    A thread's sums then lie in few rows, so it loads few scales: theirs, and the two that the even
    and the odd columns share.
    """
    terms, odd = tl.arange(0, DEPTH), tl.arange(0, real_columns.shape[0])[None, :] % 2 == 1
    run: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
    places = terms // run * (16 * run) + terms % run if SHUFFLED else terms
    weights, x = weights[None, :] + places[:, None], x[:, None] + terms[None, :]
    total = tl.zeros([real_rows.shape[0], real_columns.shape[0]], tl.float32)
    if x_scales is not None:
        rows, evens, odds = _scales_at(0, x_scales, real_rows, even_scales, odd_scales)
    for step in range(K // DEPTH):
        left = tl.load(x, real_rows[:, None], 0.0)
        right = tl.load(weights, real_columns[None, :], 0.0)
        if x_scales is None:
            total = tl.dot(left, right, total)
        else:
            scale = tl.where(odd, (rows * odds)[:, None], (rows * evens)[:, None])
            ahead = tl.minimum(step + 1, K // DEPTH - 1)
            rows, evens, odds = _scales_at(ahead, x_scales, real_rows, even_scales, odd_scales)
            total += tl.dot(left, right) * scale
        weights += DEPTH * (16 if SHUFFLED else 1)
        x += DEPTH
    return total


@triton.jit
def _scales_at(step, x_scales, real_rows, evens, odds):  # type: ignore[no-untyped-def]
    return tl.load(x_scales + step, real_rows, 0.0), tl.load(evens + step), tl.load(odds + step)


@triton.jit
def row_of(weights, line, PITCH: tl.constexpr, SHUFFLED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where each of these lines begins."""
    if SHUFFLED:
        run: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
        return weights + line // 16 * (16 * PITCH) + line % 16 * run
    else:
        return weights + line * PITCH


@triton.jit
def below(indices, LIMIT: tl.constexpr):  # type: ignore[no-untyped-def]
    """`indices < LIMIT`, at no cost if their tiles end exactly there."""
    return (indices < LIMIT) | (tl.constexpr(LIMIT) % indices.shape[0] == 0)


def most_tiles(rows: int, segments: int, tile: int) -> int:
    """However the rows are spread."""
    busy = min(rows, segments)
    return busy + (rows - busy) // tile


def takes(n: int, k: int) -> bool:
    """Rows are loaded 16 bytes at a time, and offsets within a matrix have 32 bits."""
    return n % VECTOR == k % VECTOR == 0 and n * k < 2**31


def tile_shapes(config: Config, terms: int) -> dict[str, int]:
    """A program with at most FEW rows multiplies a narrower, deeper tile than one with more."""
    deepest = max(triton.next_power_of_2(terms), 16)
    return {
        "COLUMNS": config["columns"],
        "ROWS": config["rows"],
        "DEPTH": min(config["depth"], deepest),
        "FEW": config.get("few", config["rows"]),
        "FEW_DEPTH": min(config.get("few_depth", config["depth"]), deepest),
    }
