"""Merges the splits of latent attention. Both of its launches take the same tensors."""

from typing import Any  # noqa: F401 (for comments: Triton would evaluate an annotation)

import triton
import triton.language as tl

from fib_apply.kernels.attention import attention_splits as splitting
from fib_apply.ops.mla import CKV_DIM, KPE_DIM, Scratch

CKV, KPE = tl.constexpr(CKV_DIM), tl.constexpr(KPE_DIM)
COUNTERS = tl.constexpr(Scratch.COUNTERS)
BLIND = tl.constexpr(-1e30)  # the LSE of a split without keys: finite, so that any can be merged
UNSPECIALISED = [
    *("lse", "qo_indptr", "kv_indptr", "indices", "lengths", "partial_lse", "split_state"),
    *("out_stride", "out_head_stride"),
]
ATTEND_UNSPECIALISED = [
    *UNSPECIALISED,
    *("nope_stride", "nope_head_stride", "pe_stride", "pe_head_stride"),
    *("batch", "causal", "units", "min_tiles", "max_splits"),
]


@triton.jit
def rows_of(  # type: ignore[no-untyped-def]
    tensor, rows, stride, head_stride, HEADS: tl.constexpr
):
    """Strides come in units of 8 elements: seeing that, the compiler uses wide accesses."""
    at = (rows // HEADS).to(tl.int64) * stride + (rows % HEADS).to(tl.int64) * head_stride
    return tensor + at * 8


@triton.jit
def merge_rows(  # type: ignore[no-untyped-def]
    out,
    partials,
    lse,
    partial_lse,
    out_stride,
    out_head_stride,
    empty_lse,
    rows,
    live,
    places,
    splits,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    LSE: tl.constexpr,
    STEP: tl.constexpr,
):
    merged, top = splitting.merge(partials, partial_lse, 0, splits, places, live, ROWS, CKV, STEP)
    at = rows_of(out, rows, out_stride, out_head_stride, HEADS)
    tl.store(at[:, None] + tl.arange(0, CKV), merged, live[:, None])
    if LSE:
        tl.store(lse + rows, tl.where(top > BLIND, top, empty_lse), live)


@triton.jit
def _merge_row(  # type: ignore[no-untyped-def]
    partials, partial_lse, splits, ROWS: tl.constexpr, STEP: tl.constexpr
):
    """Each lane takes all the splits of its own columns, so that lanes exchange nothing."""
    top, total, output = tl.full([], BLIND, tl.float32), 0.0, tl.zeros([CKV], tl.float32)
    while splits > 0:
        scores = ()  # type: tuple[Any, ...]
        parts = ()  # type: tuple[Any, ...]
        for n in tl.static_range(STEP):
            there = tl.full([CKV], n, tl.int32) < splits
            scores += (tl.load(partial_lse + n * ROWS, n < splits, float("-inf")),)
            parts += (tl.load(partials + n * ROWS * CKV + tl.arange(0, CKV), there, 0.0),)
        tl.debug_barrier()  # keeps the loads above together
        new_top = top
        for n in tl.static_range(STEP):
            new_top = tl.maximum(new_top, scores[n])
        shrink = tl.exp2(top - new_top)
        top, total, output = new_top, total * shrink, output * shrink
        for n in tl.static_range(STEP):
            weight = tl.exp2(scores[n] - top)
            total, output = total + weight, output + weight * parts[n].to(tl.float32)
        partials += STEP * ROWS * CKV
        partial_lse += STEP * ROWS
        splits -= STEP
    return output * (1 / total), top + tl.log2(total)


@triton.jit(do_not_specialize=UNSPECIALISED)
def merge_splits(  # type: ignore[no-untyped-def]
    q_nope,
    q_pe,
    ckv,
    kpe,
    out,
    partials,
    lse,
    qo_indptr,
    kv_indptr,
    indices,
    lengths,
    partial_lse,
    split_state,
    out_stride,
    out_head_stride,
    empty_lse,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    LSE: tl.constexpr,
    PDL: tl.constexpr,
    STEP: tl.constexpr,
):
    """The second launch: a program for each row."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    row = tl.program_id(0)
    entry = tl.load(split_state + COUNTERS + row)
    splits, place = entry % 256 + 1, entry // 256
    if splits > 1:
        partials, partial_lse = partials + place * CKV, partial_lse + place
        if splits > 4:
            merged, top = _merge_row(partials, partial_lse, splits, ROWS, STEP)
        else:
            merged, top = _merge_row(partials, partial_lse, splits, ROWS, 4)
        tl.store(rows_of(out, row, out_stride, out_head_stride, HEADS) + tl.arange(0, CKV), merged)
        if LSE:
            tl.store(lse + row, tl.where(top > BLIND, top, empty_lse))
        # A replay with fewer queries must not find it. Merging was a barrier.
        tl.store(split_state + COUNTERS + row, 0)
