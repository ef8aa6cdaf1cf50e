"""A dense product for few rows, whose time is that of reading the weights once.

A program multiplies a band of weight rows. Where bands are too few to fill the GPU, several
programs share one along K, and their partial sums are added in a fixed order: the bits never vary.
The very fewest rows take a plain multiply-and-add instead, in `gemv.py`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels import amd
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.matmul import gemv
from fib_apply.kernels.matmul.gemv import VECTOR, prefetch
from fib_apply.ops.gemm import MOST_STRIDE, Gemm

OPS = (Gemm,)
PROGRAMS_PER_UNIT = 2  # K is split no further than gives this many
SUM_BLOCK = 1024
COUNTER_ROOM = tl.constexpr(4)  # elements of scratch for each program: the rest stays aligned
# Counters lie in memory that nobody has cleared, so one in use is marked by its upper 56 bits.
# They are NaNs with odd payloads in every float type, and no launch leaves them behind.
MARK = tl.constexpr(0x7FF9_FFA5_FFB6_FF00)
SCALARS = ["rows", "n", "k", "a_stride", "b_stride", "width", "splits", "steps", "ahead"]


@triton.jit
def _sum(partials, pitch, live, splits, MOST: tl.constexpr):  # type: ignore[no-untyped-def]
    total = tl.load(partials, live, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, MOST):
        there = tl.where(split < splits, live, False)
        total += tl.load(partials + split * pitch, there, 0.0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=SCALARS)
def _multiply(  # type: ignore[no-untyped-def]
    a,
    b,
    bias,
    out,
    scratch,
    rows,
    n,
    k,
    a_stride,
    b_stride,
    width,
    splits,
    steps,
    ahead,
    N_UNIT: tl.constexpr,
    K_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    LAST_SUMS: tl.constexpr,
    BIAS: tl.constexpr,
    PDL: tl.constexpr,
    LANES: tl.constexpr,
):
    # Sizes come in units that the compiler can see, which is what allows wide loads.
    n, width = n * N_UNIT, width * N_UNIT
    k, a_stride, b_stride = k * K_UNIT, a_stride * K_UNIT, b_stride * K_UNIT
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    blocks = tl.cdiv(rows, ROWS)
    first_row, first_column = tile % blocks * ROWS, tile // blocks * width
    width = tl.minimum(width, n - first_column)
    start = split * steps * DEPTH
    length = tl.minimum(steps * DEPTH, k - start)
    a += first_row.to(tl.int64) * a_stride + start
    b += first_column.to(tl.int64) * b_stride + start
    if PDL:
        prefetch(b, b_stride, width, tl.minimum(ahead, length), LANES)
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if LAST_SUMS:
        counter = scratch.to(tl.pointer_type(tl.int64)) + tile
        found = tl.load(counter, volatile=True)

    row, column, depth = tl.arange(0, ROWS), tl.arange(0, BAND), tl.arange(0, DEPTH)[None, :]
    live_rows, live_columns = first_row + row < rows, column < width
    a += row[:, None] * a_stride + depth
    b += column[:, None] * b_stride + depth
    # Hopper's matrix instruction wants 64 rows on its left, and takes any number on its right.
    total = tl.zeros([BAND, ROWS] if BAND >= 64 else [ROWS, BAND], tl.float32)
    for at in range(0, length, DEPTH):
        a_mask, b_mask = live_rows[:, None], live_columns[:, None]
        if not EVEN:
            a_mask, b_mask = a_mask & (at + depth < length), b_mask & (at + depth < length)
        weights = tl.load(b + at, b_mask, 0.0, eviction_policy="evict_first")
        values = tl.load(a + at, a_mask, 0.0)
        total = tl.dot(weights, values.T, total) if BAND >= 64 else tl.dot(values, weights.T, total)

    result = total.T if BAND >= 64 else total
    if BIAS:
        added = tl.load(bias + first_column + column, live_columns, 0.0).to(tl.float32)
        result += tl.where(split == 0, added, 0.0)[None, :]
    live = live_rows[:, None] & live_columns[None, :]
    offsets = (first_row + row[:, None]).to(tl.int64) * n + first_column + column[None, :]
    if MOST_SPLITS == 1:
        tl.store(out + offsets, result, live)
    elif LAST_SUMS:
        partials = scratch + tl.num_programs(0) * COUNTER_ROOM + offsets
        # Whoever comes first turns what was lying there into a count of zero.
        tl.atomic_cas(counter, found, tl.where(found >> 8 == MARK >> 8, found, MARK), sem="relaxed")
        tl.store(partials + split * rows * n, result, live)
        amd.await_stores()
        if tl.atomic_add(counter, 1, sem="acq_rel") - MARK == splits - 1:
            tl.store(counter, 0)
            tl.store(out + offsets, _sum(partials, rows * n, live, splits, MOST_SPLITS), live)
    else:
        tl.store(scratch + split * rows * n + offsets, result, live)


@triton.jit(do_not_specialize=["count", "splits"])
def _sum_splits(  # type: ignore[no-untyped-def]
    a,
    b,
    bias,
    out,
    scratch,
    count,
    splits,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count * UNIT
    tl.store(out + at, _sum(scratch + at, count * UNIT, live, splits, MOST_SPLITS), live)


def supports(op: Gemm) -> bool:
    return op.k < MOST_STRIDE


def launches(
    op: Gemm,
    config: Config,
    gpu: Gpu,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor,
    out: torch.Tensor,
    scratch: Callable[[int], torch.Tensor],
) -> list[Launch]:
    """`out` is contiguous, and an op without a bias ignores `bias`.

    `scratch` is asked for so many float32 elements if K is split, and otherwise `out` stands in.
    They may hold anything, but calls that run at once must not share them.
    """
    rows, strides = len(a), [x.stride(0) if len(x) > 1 else op.k for x in (a, b)]
    n_unit, k_unit = math.gcd(VECTOR, op.n), math.gcd(VECTOR, op.k, *strides)
    along_k = [size // k_unit for size in (op.k, *strides)]
    ahead = config.get("prefetch_mib", 0) << 19 if k_unit == VECTOR else 0  # in elements
    if rows <= config.get("plain_rows", 0):
        return [gemv.launch(op, config, gpu, (a, b, bias, out, out), along_k, k_unit, ahead)]

    blocks, steps = triton.cdiv(rows, config["rows"]), triton.cdiv(op.k, config["depth"])
    width, room = config["band"], PROGRAMS_PER_UNIT * gpu.compute_units
    tiles = blocks * triton.cdiv(op.n, width)
    steps_each = triton.cdiv(steps, max(min(config.get("splits", 1), room // tiles), 1))
    splits = triton.cdiv(steps, steps_each)
    if splits == 1:  # narrower bands, so that the last wave of programs is full too
        bands = triton.cdiv(tiles, gpu.compute_units) * gpu.compute_units // blocks
        width = VECTOR * triton.cdiv(op.n, VECTOR * bands)
    programs = blocks * triton.cdiv(op.n, width) * splits
    last_sums = splits > 1 and config["launches"] == 1
    shared = {"MOST_SPLITS": config["splits"] if splits > 1 else 1, "PDL": config.get("pdl", 0)}
    constants = shared | {
        "N_UNIT": n_unit,
        "K_UNIT": k_unit,
        "ROWS": config["rows"],
        "BAND": config["band"],
        "DEPTH": config["depth"],
        "EVEN": op.k % config["depth"] == 0,
        "LAST_SUMS": last_sums,
        "BIAS": op.bias,
        "LANES": config["num_warps"] * gpu.lanes,
    }
    elements = programs * COUNTER_ROOM.value * last_sums + splits * out.numel()
    tensors = (a, b, bias, out, scratch(elements) if splits > 1 else out)
    ahead = ahead // (min(programs, room) * width) // 64 * 64
    scalars = (rows, op.n // n_unit, *along_k, width // n_unit, splits, steps_each, ahead)
    product = Launch(_multiply, (programs, 1, 1), tensors, 5, scalars, constants, config)
    if splits == 1 or last_sums:
        return [product]
    grid, sizes = (triton.cdiv(out.numel(), SUM_BLOCK), 1, 1), (out.numel() // n_unit, splits)
    constants = shared | {"UNIT": n_unit, "BLOCK": SUM_BLOCK}
    options = {"num_warps": 4, "pdl": shared["PDL"]}
    return [product, Launch(_sum_splits, grid, tensors, 5, sizes, constants, options)]


def from_inputs(
    op: Gemm, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    a, b = inputs["A"], inputs["B"]
    out: torch.Tensor = a.new_empty(len(a), op.n)

    def scratch(elements: int) -> torch.Tensor:
        return out.new_empty(elements, dtype=torch.float32)

    return launches(op, config, gpu, a, b, inputs.get("bias", b), out, scratch), (out,)
