"""Add-and-norm of a few rows, their product with a matrix, and perhaps its gated activation.

Every program works out the norm for itself, and multiplies a band of the matrix by it. The norm is
in place, so one further program writes it, once all the others have said that they have read it.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.fused.gated_gemm import store_gated
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.matmul.gemv import VECTOR, prefetch
from fib_apply.ops.fused import SCRATCH, NormedGatedGemm, NormedGemm

OPS = (NormedGemm, NormedGatedGemm)
MOST_BAND, MOST_DEPTH = 32, 8192
# Programs share several counters, each in a cache line of its own, since one would be a queue.
COUNTERS, PITCH = tl.constexpr(16), tl.constexpr(SCRATCH // 2 // 16)
# They lie in memory that nobody has cleared, so one in use is marked by its upper 48 bits.
MARK = tl.constexpr(0x7FF9_FFA5_FFC7_0000)


@triton.jit
def _normed(x, residual, weight, offsets, depth, eps, K: tl.constexpr):  # type: ignore[no-untyped-def]
    """The norm and the sum, both rounded."""
    inside = depth < K
    gain = tl.load(weight + depth, inside, 0.0)
    total = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    total += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total, 2, keep_dims=True) / K + eps)
    return (total * scale * gain.to(tl.float32)).to(gain.dtype), total.to(gain.dtype)


@triton.jit
def _readers(counters):  # type: ignore[no-untyped-def]
    found = tl.load(counters, volatile=True)
    return tl.sum(tl.where(found >> 16 == MARK >> 16, found - MARK, 0).to(tl.int32))


@triton.jit(do_not_specialize=["rows", "ahead"])
def _normed_gemv(  # type: ignore[no-untyped-def]
    x,
    residual,
    weight,
    b,
    bias,
    out,
    gated,
    scratch,
    rows,
    ahead,
    eps,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    DEPTH: tl.constexpr,
    BIAS: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
    LANES: tl.constexpr,
):
    PARTS: tl.constexpr = 2 if GATED else 1  # a gate's row is followed by its partner's
    band, counters = tl.program_id(0), scratch.to(tl.pointer_type(tl.int64))
    first = band * (BAND // PARTS)
    b += first.to(tl.int64) * K
    if PDL:
        if band < ahead:
            prefetch(b, N // PARTS * K, PARTS, BAND // PARTS * K, LANES)
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    row, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, None, :]
    offsets = tl.minimum(row, rows - 1)[:, None, None] * K + depth
    if band < N // BAND:
        counter = counters + band % COUNTERS * PITCH
        found = tl.load(counter, volatile=True)
        lane = tl.arange(0, BAND)
        column = lane // PARTS + lane % PARTS * (N // PARTS)
        places = b + column[None, :, None] * K + depth
        weights = tl.load(places, depth < K, 0.0, eviction_policy="evict_first")
        values = _normed(x, residual, weight, offsets, depth, eps, K)[0]
        # Every wave's reads have ended by now, since the norm depends on them all.
        tl.debug_barrier()
        # Whoever comes first turns what was lying there into a count of zero.
        marked = tl.where(found >> 16 == MARK >> 16, found, MARK)
        tl.atomic_cas(counter, found, marked, sem="relaxed")
        tl.atomic_add(counter, 1, sem="relaxed")
        result = tl.sum(values.to(tl.float32) * weights.to(tl.float32), 2)
        if BIAS:
            result += tl.load(bias + first + column[None, :]).to(tl.float32)
        live = (row < rows)[:, None]
        if GATED:
            store_gated(result, out, gated, row[:, None], first, live, N // 2)
        else:
            tl.store(out + row[:, None] * N + first + column[None, :], result, live)
    else:  # the last to start, so those that it waits for are running
        normed, total = _normed(x, residual, weight, offsets, depth, eps, K)
        every = counters + tl.arange(0, COUNTERS) * PITCH
        while _readers(every) < N // BAND:
            pass
        tl.debug_barrier()  # each wave polls for itself, and must see the counts before they go
        inside = (row < rows)[:, None, None] & (depth < K)
        tl.store(x + offsets, normed, inside)
        tl.store(residual + offsets, total, inside)
        tl.store(every, 0)


def supports(op: NormedGatedGemm) -> bool:
    whole = op.n % MOST_BAND == 0 and op.k % VECTOR == 0
    return whole and op.k <= MOST_DEPTH and op.n < 1 << 20 and op.n * op.k < 1 << 31


def launches(op: NormedGatedGemm, config: Config, gpu: Gpu, *tensors: torch.Tensor) -> list[Launch]:
    """All are contiguous: the input, the residual, the norm's weight, the matrix, the bias, the
    product, its activation, and `SCRATCH`. Any tensor will do for one that the op lacks.
    """
    if (rows := len(tensors[0])) > op.rungs[-1]:
        raise Declined("there are too many rows for every program to repeat their norm")
    # No less than a load for each lane, so that the rows and the matrix are laid out alike.
    depth = max(triton.next_power_of_2(op.k), gpu.lanes * VECTOR)
    warps = min(config["num_warps"], depth // (gpu.lanes * VECTOR))
    band = min(max(config["elements"] // depth, 2), MOST_BAND)
    constants = {
        "N": op.n,
        "K": op.k,
        "ROWS": triton.next_power_of_2(rows),
        "BAND": band,
        "DEPTH": depth,
        "BIAS": op.product.bias,
        "GATED": op.gated,
        "PDL": config.get("pdl", 0),
        "LANES": warps * gpu.lanes,
    }
    bands = op.n // band
    ahead = min((config.get("prefetch_mib", 0) << 19) // (band * op.k), bands)
    options = {"num_warps": warps, "num_stages": 1, "pdl": constants["PDL"]}
    scalars = (rows, ahead, op.eps)
    return [Launch(_normed_gemv, (bands + 1, 1, 1), tensors, 8, scalars, constants, options)]


def from_inputs(
    op: NormedGatedGemm, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    x, residual, b = inputs["A"].clone(), inputs["residual"].clone(), inputs["B"]
    new = [x.new_empty(len(x), width) for width in op.new_widths]
    scratch = x.new_empty(SCRATCH, dtype=torch.float32)
    given = (x, residual, inputs["weight"], b, inputs.get("bias", b))
    return launches(op, config, gpu, *given, new[0], new[-1], scratch), (x, residual, *new)
