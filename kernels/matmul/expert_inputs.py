"""The launches that prepare the products of an expert layer with many tokens."""

import triton
import triton.language as tl

from fib_apply.ops.scaled_gemm import BLOCK_SIZE

UNSPECIALISED = ["ids", "shares", "order", "gate_up_scale", "down_scale", "x_scale", "pairs"]
GROUP = tl.constexpr(BLOCK_SIZE)


@triton.jit(do_not_specialize=UNSPECIALISED)
def sort_pairs(  # type: ignore[no-untyped-def]
    x, gate_up, down, inner, results, out, ids, shares, order,
    gate_up_scale, down_scale, x_scale, pairs,
    STEP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each expert lists its pairs in `order`. Their bounds follow the last pair."""
    expert = tl.program_id(0)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    earlier = tl.zeros([STEP], tl.int32)
    for start in tl.range(0, pairs, STEP, num_stages=1):
        pair = start + tl.arange(0, STEP)
        chosen = tl.load(ids + pair, pair < pairs, -1)
        earlier += (chosen >= 0) & (chosen < expert)
    end = tl.sum(earlier)
    tl.store(order + pairs + 2 * expert, end)
    for start in tl.range(0, pairs, STEP, num_stages=1):
        pair = start + tl.arange(0, STEP)
        mine = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pair, mine > 0)
        end += tl.sum(mine)
    tl.store(order + pairs + 2 * expert + 1, end)


@triton.jit(do_not_specialize=UNSPECIALISED)
def round_rows(  # type: ignore[no-untyped-def]
    x, gate_up, down, inner, results, out, ids, shares, order,
    gate_up_scale, down_scale, x_scale, pairs,
    K: tl.constexpr, INPUT: tl.constexpr, LARGEST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Rounds the INPUT to fp8 in `results`, which is still free, or else `inner` in its place."""
    row = tl.program_id(0).to(tl.int64) * K
    groups = tl.arange(0, triton.next_power_of_2(K // GROUP))
    at, real = groups[:, None] * GROUP + tl.arange(0, GROUP), groups < K // GROUP
    if PDL and not INPUT:  # gate and up has waited for the routing, so down may read that
        tl.extra.cuda.gdc_launch_dependents()
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL and INPUT:
        tl.extra.cuda.gdc_launch_dependents()
    values = tl.load((x if INPUT else inner) + row + at, real[:, None], 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / LARGEST
    tl.debug_barrier()  # the whole row has been read
    rounded, scales = parts_of((results if INPUT else inner) + row, down, K)
    tl.store(rounded + at, values * (1 / scale)[:, None], real[:, None])
    tl.store(scales + groups, scale, real)


@triton.jit
def parts_of(row, weights, K: tl.constexpr):  # type: ignore[no-untyped-def]
    """The room of K values in 16 bits holds them in the weights' fp8, and then their scales."""
    fp8: tl.constexpr = weights.dtype.element_ty
    return row.to(tl.pointer_type(fp8)), (row + K // 2).to(tl.pointer_type(tl.float32))
