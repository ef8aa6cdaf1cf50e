"""A dense product for few rows, and its gated activation.

A program multiplies a band of the gate's rows, each beside the row that it gates.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.layers.activation import _sigmoid
from fib_apply.kernels.matmul.gemv import VECTOR, prefetch
from fib_apply.ops.fused import GatedGemm

OPS = (GatedGemm,)


@triton.jit
def store_gated(result, out, gated, row, first, live, HALF: tl.constexpr):  # type: ignore[no-untyped-def]
    """`result` has the gate in its even columns. The activation is of the rounded product."""
    WIDTH: tl.constexpr = result.shape[1] // 2
    gate, up = tl.split(tl.reshape(result.to(out.dtype.element_ty), [result.shape[0], WIDTH, 2]))
    column = first + tl.arange(0, WIDTH)[None, :]
    tl.store(out + row * (2 * HALF) + column, gate, live)
    tl.store(out + row * (2 * HALF) + HALF + column, up, live)
    gate = gate.to(tl.float32)
    tl.store(gated + row * HALF + column, gate * _sigmoid(gate) * up.to(tl.float32), live)


@triton.jit(do_not_specialize=["rows", "width", "ahead"])
def _gated_gemm(  # type: ignore[no-untyped-def]
    a,
    b,
    out,
    gated,
    rows,
    width,
    ahead,
    HALF: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    DEPTH: tl.constexpr,
    UNIT: tl.constexpr,
    PDL: tl.constexpr,
    LANES: tl.constexpr,
):
    blocks, width = tl.cdiv(rows, ROWS), width * UNIT
    first_row, first = tl.program_id(0) % blocks * ROWS, tl.program_id(0) // blocks * width
    width = tl.minimum(width, HALF - first)
    b += first * K
    if PDL:
        prefetch(b, K, width, ahead, LANES)
        prefetch(b + HALF * K, K, width, ahead, LANES)
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row, lane = (first_row + tl.arange(0, ROWS))[:, None], tl.arange(0, BAND)[:, None]
    depth = tl.arange(0, DEPTH)[None, :]
    a += row * K + depth
    b += (lane // 2 + lane % 2 * HALF) * K + depth
    # Hopper's matrix instruction wants 64 rows on its left, and takes any number on its right.
    total = tl.zeros([BAND, ROWS] if BAND >= 64 else [ROWS, BAND], tl.float32)
    for at in range(0, K, DEPTH):
        a_mask, b_mask = row < rows, lane // 2 < width
        if K % DEPTH:
            a_mask, b_mask = a_mask & (at + depth < K), b_mask & (at + depth < K)
        weights = tl.load(b + at, b_mask, 0.0, eviction_policy="evict_first")
        values = tl.load(a + at, a_mask, 0.0)
        total = tl.dot(weights, values.T, total) if BAND >= 64 else tl.dot(values, weights.T, total)
    live = (row < rows) & (tl.arange(0, BAND // 2)[None, :] < width)
    store_gated(total.T if BAND >= 64 else total, out, gated, row, first, live, HALF)


def supports(op: GatedGemm) -> bool:
    return op.n % (2 * VECTOR) == 0 and op.k % VECTOR == 0 and op.n * op.k < 1 << 31


def launches(op: GatedGemm, config: Config, gpu: Gpu, *tensors: torch.Tensor) -> list[Launch]:
    """All are contiguous: the input, the matrix, the product and its activation."""
    rows, half, unit = len(tensors[0]), op.n // 2, VECTOR // 2
    blocks = triton.cdiv(rows, config["rows"])
    # Narrower bands, so that the last wave of programs is full too.
    waves = triton.cdiv(blocks * triton.cdiv(op.n, config["band"]), gpu.compute_units)
    width = unit * triton.cdiv(half, unit * (waves * gpu.compute_units // blocks))
    programs = blocks * triton.cdiv(half, width)
    ahead = (config.get("prefetch_mib", 0) << 18) // (min(programs, 2 * gpu.compute_units) * width)
    constants = {
        "HALF": half,
        "K": op.k,
        "ROWS": config["rows"],
        "BAND": config["band"],
        "DEPTH": config["depth"],
        "UNIT": unit,
        "PDL": config.get("pdl", 0),
        "LANES": config["num_warps"] * gpu.lanes,
    }
    scalars = (rows, width // unit, min(ahead // 64 * 64, op.k))
    return [Launch(_gated_gemm, (programs, 1, 1), tensors, 4, scalars, constants, config)]


def from_inputs(
    op: GatedGemm, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    a = inputs["A"]
    new = tuple(a.new_empty(len(a), width) for width in op.new_widths)
    return launches(op, config, gpu, a, inputs["B"], *new), new
