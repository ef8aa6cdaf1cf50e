"""A product of few rows in fp8. It divides its work into bands and splits as `gemm.py` does.

Hopper adds fp8 products with about 14 bits, so every 128 terms are scaled into a sum in float32.
`max_num_imprecise_acc` would do that too, but has the assembler wait for each matrix instruction.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels import amd
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.matmul.gemm import COUNTER_ROOM, MARK, _sum
from fib_apply.kernels.matmul.gemv import prefetch
from fib_apply.ops import fp8
from fib_apply.ops.gemm import MOST_STRIDE
from fib_apply.ops.scaled_gemm import BLOCK, BLOCK_SIZE, ScaledGemm

OPS = (ScaledGemm,)
VECTOR = tl.constexpr(16)  # elements in a 16-byte load. Sizes come in these units
GROUP = tl.constexpr(BLOCK_SIZE)
SCALARS = ["rows", "n", "k", "b_stride", "row_pitch", "block_pitch", "width", "splits", "steps"]


@triton.jit(do_not_specialize=["a_scale", "b_scale", "bias", *SCALARS, "ahead"])
def _multiply_scaled(  # type: ignore[no-untyped-def]
    a, b, out, scratch, a_scale, b_scale, bias,
    rows, n, k, b_stride, row_pitch, block_pitch, width, splits, steps, ahead,
    ROWS: tl.constexpr, BAND: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    EVEN: tl.constexpr, MOST_SPLITS: tl.constexpr, SCALING: tl.constexpr, SHUFFLED: tl.constexpr,
    BIAS: tl.constexpr, PDL: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    n, k, b_stride, width = n * VECTOR, k * VECTOR, b_stride * VECTOR, width * VECTOR
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    blocks = tl.cdiv(rows, ROWS)
    first_row, first_column = tile % blocks * ROWS, tile // blocks * width
    width = tl.minimum(width, n - first_column)
    start = split * steps * DEPTH
    end = tl.minimum(start + steps * DEPTH, k)
    b += first_column.to(tl.int64) * b_stride
    if PDL:
        if not SHUFFLED:
            prefetch(b + start, b_stride, width, tl.minimum(ahead, end - start) // 2, LANES)
        tl.extra.cuda.gdc_wait()
    if MOST_SPLITS > 1:
        counter = scratch.to(tl.pointer_type(tl.int64)) + tile
        found = tl.load(counter, volatile=True)

    row, column, term = tl.arange(0, ROWS), tl.arange(0, BAND), tl.arange(0, GROUP)[None, :]
    live_rows, live_columns = first_row + row < rows, column < width
    a += first_row.to(tl.int64) * k
    a += row[:, None] * k + term
    if SHUFFLED:
        b += (column // 16 * b_stride + column % 16)[:, None] * 16 + (term // 16 * 256 + term % 16)
    else:
        b += column[:, None] * b_stride + term
    row, column = first_row + row, first_column + column
    if SCALING == "tensor":
        scale = tl.load(a_scale) * tl.load(b_scale)
    elif SCALING == "row":
        scale = tl.load(b_scale + column, live_columns, 0.0)[:, None]
        scale *= tl.load(a_scale + row, live_rows, 0.0)[None, :]
    else:
        a_scale += row * row_pitch
        b_scale += first_column // GROUP * (k // GROUP)

    total = tl.zeros([BAND, ROWS], tl.float32)
    for done in tl.range(start, end, DEPTH, num_stages=STAGES):
        # With the last loads, so that the next launch prefetches while memory would idle.
        if PDL and done + (STAGES + 1) * DEPTH >= end:
            tl.extra.cuda.gdc_launch_dependents()
        for step in tl.static_range(0, DEPTH, GROUP):
            at = tl.multiple_of(done + step, GROUP)
            a_mask, b_mask = live_rows[:, None], live_columns[:, None]
            if not EVEN:
                a_mask, b_mask = a_mask & (at + term < k), b_mask & (at + term < k)
            ahead_of = at * 16 if SHUFFLED else at
            weights = tl.load(b + ahead_of, b_mask, 0.0, eviction_policy="evict_first")
            values = tl.load(a + at, a_mask, 0.0)
            if SCALING == "block":
                block = at // GROUP if EVEN else tl.minimum(at, k - 1) // GROUP
                factor = tl.load(a_scale + block * block_pitch, live_rows, 0.0)
                scale = (factor * tl.load(b_scale + block))[None, :]
            total += tl.dot(weights, values.T) * scale

    if BIAS:
        added = tl.load(bias + column, live_columns, 0.0).to(tl.float32)
        total += tl.where(split == 0, added, 0.0)[:, None]
    result, live = total.T, live_rows[:, None] & live_columns[None, :]
    offsets = row[:, None].to(tl.int64) * n + column[None, :]
    if MOST_SPLITS == 1:
        tl.store(out + offsets, result, live)
    else:
        partials = scratch + tl.num_programs(0) * COUNTER_ROOM + offsets
        tl.atomic_cas(counter, found, tl.where(found >> 8 == MARK >> 8, found, MARK), sem="relaxed")
        tl.store(partials + split * rows * n, result, live)
        amd.await_stores()
        if tl.atomic_add(counter, 1, sem="acq_rel") - MARK == splits - 1:
            tl.store(counter, 0)
            tl.store(out + offsets, _sum(partials, rows * n, live, splits, MOST_SPLITS), live)


def supports(op: ScaledGemm) -> bool:
    whole = op.k % (BLOCK_SIZE if op.scaling == BLOCK else 16) == 0 and op.n % 16 == 0
    return whole and op.k < MOST_STRIDE


def refusal(op: ScaledGemm, gpu: Gpu) -> str:
    return fp8.refusal(op.fp8_dtype, gpu.arch)


def launches(
    op: ScaledGemm,
    config: Config,
    gpu: Gpu,
    operands: Sequence[torch.Tensor],
    out: torch.Tensor,
    scratch: Callable[[int], torch.Tensor],
) -> list[Launch]:
    """`operands` are the definition's inputs. Only `B` and a block's `A_scale` may be strided.

    `scratch` is as in `gemm.launches`.
    """
    a, b, a_scale, b_scale, *bias = operands
    rows, width, unit = len(a), config["band"], VECTOR.value
    blocks, steps = triton.cdiv(rows, config["rows"]), triton.cdiv(op.k, config["depth"])
    tiles, room = blocks * triton.cdiv(op.n, width), config.get("per_unit", 2) * gpu.compute_units
    steps_each = triton.cdiv(steps, max(min(config.get("splits", 1), room // tiles), 1))
    splits = triton.cdiv(steps, steps_each)
    if splits == 1 and op.scaling != BLOCK:  # so that the last wave of programs is full too
        bands = triton.cdiv(tiles, gpu.compute_units) * gpu.compute_units // blocks
        width = unit * triton.cdiv(op.n, unit * bands)
    programs = blocks * triton.cdiv(op.n, width) * splits
    constants = {
        **{name.upper(): config[name] for name in ("rows", "band", "depth")},
        "STAGES": config["num_stages"],
        "EVEN": op.k % config["depth"] == 0,
        "MOST_SPLITS": config["splits"] if splits > 1 else 1,
        "SCALING": op.scaling,
        "SHUFFLED": op.shuffled,
        "BIAS": op.bias,
        "PDL": config.get("pdl", 0),
        "LANES": config["num_warps"] * gpu.lanes,
    }
    elements = programs * COUNTER_ROOM.value + splits * out.numel()
    shared = scratch(elements) if splits > 1 else out
    tensors = (a, b, out, shared, a_scale, b_scale, *(bias or [out]))
    ahead = (config.get("prefetch_mib", 0) << 20) // (min(programs, room) * width) // 128 * 128
    sizes = (size // unit for size in (op.n, op.k, b.stride(0)))
    scalars = (rows, *sizes, *a_scale.stride(), width // unit, splits, steps_each, ahead)
    return [Launch(_multiply_scaled, (programs, 1, 1), tensors, 4, scalars, constants, config)]


def from_inputs(
    op: ScaledGemm, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    out: torch.Tensor = inputs["A"].new_empty(len(inputs["A"]), op.n, dtype=op.torch_dtype)

    def scratch(elements: int) -> torch.Tensor:
        return out.new_empty(elements, dtype=torch.float32)

    return launches(op, config, gpu, [*map(fp8.as_stored, inputs.values())], out, scratch), (out,)
