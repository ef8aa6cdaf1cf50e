"""The dense product of the very fewest rows: many small programs, and no matrix instruction.

Together they read the weights in the order of their addresses, and straight into registers.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops.gemm import Gemm

VECTOR = 8  # elements in a 16-byte load
WARPS = 4


@triton.jit
def prefetch(b, stride, rows, elements, LANES: tl.constexpr):  # type: ignore[no-untyped-def]
    """The start of each row, into L2. Later writes are seen there, so no writer is waited for."""
    lane = tl.arange(0, LANES)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; mov.u32 $0, 0;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [b + lane * stride, tl.where(lane < rows, elements * 2, 0)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["rows", "n", "k", "a_stride", "b_stride", "ahead"])
def _multiply_plainly(  # type: ignore[no-untyped-def]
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
    ahead,
    K_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    BIAS: tl.constexpr,
    PDL: tl.constexpr,
    LANES: tl.constexpr,
):
    k, a_stride, b_stride = k * K_UNIT, a_stride * K_UNIT, b_stride * K_UNIT
    first = tl.program_id(0) * BAND
    b += first.to(tl.int64) * b_stride
    if PDL:
        if first < ahead:
            prefetch(b, b_stride, tl.minimum(BAND, n - first), k, LANES)
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    row, column, depth = tl.arange(0, ROWS), tl.arange(0, BAND), tl.arange(0, DEPTH)[None, None, :]
    # Past an edge, the last row is read again.
    a += tl.minimum(row, rows - 1)[:, None, None] * a_stride + depth
    b += tl.minimum(column, n - 1 - first)[None, :, None] * b_stride + depth
    totals = tl.zeros([ROWS, BAND, DEPTH // 8], tl.float32)
    for at in range(0, k, DEPTH):
        if WHOLE:
            weights, values = tl.load(b + at, eviction_policy="evict_first"), tl.load(a + at)
        else:
            weights = tl.load(b + at, at + depth < k, 0.0, eviction_policy="evict_first")
            values = tl.load(a + at, at + depth < k, 0.0)
        products = values.to(tl.float32) * weights.to(tl.float32)
        totals += tl.sum(tl.reshape(products, [ROWS, BAND, DEPTH // 8, 8]), 3)
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    result, live = tl.sum(totals, 2), (first + column < n)[None, :]
    if BIAS:
        result += tl.load(bias + first + column[None, :], live, 0.0).to(tl.float32)
    tl.store(out + row[:, None] * n + first + column[None, :], result, live & (row < rows)[:, None])


def launch(
    op: Gemm,
    config: Config,
    gpu: Gpu,
    tensors: Sequence[torch.Tensor],
    along_k: Sequence[int],
    k_unit: int,
    ahead: int,
) -> Launch:
    """`along_k` is K and both strides, in `k_unit`s. `ahead` elements of `b` are prefetched."""
    rows, band, lanes = len(tensors[0]), config["plain_band"], WARPS * gpu.lanes
    depth = lanes * k_unit * config["plain_loads"]
    constants = {
        "K_UNIT": k_unit,
        "ROWS": triton.next_power_of_2(rows),
        "BAND": band,
        "DEPTH": depth,
        "WHOLE": op.k % depth == 0,
        "BIAS": op.bias,
        "PDL": config.get("plain_pdl", config.get("pdl", 0)),
        "LANES": lanes,
    }
    grid, scalars = (triton.cdiv(op.n, band), 1, 1), (rows, op.n, *along_k, ahead // op.k)
    options = {"num_warps": WARPS, "num_stages": 1, "pdl": constants["PDL"]}
    return Launch(_multiply_plainly, grid, tensors, 5, scalars, constants, options)
