"""Softmax, and the filters that renormalise or mask a row's top k.

Each of a row's programs finds the cut and the scale for itself, which is quicker than waiting for
one of them, and then writes its share. They all write the same list of groups. For a large k they
find it together.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.sampling import row_summary
from fib_apply.kernels.sampling.row_cut import (
    ALL,
    bound,
    limits,
    list_groups,
    mass_from,
    narrow,
    tile_at,
    with_ties,
)
from fib_apply.kernels.sampling.row_select import select
from fib_apply.kernels.sampling.row_summary import (
    AREAS,
    EXTRA_WORDS,
    FEW,
    INF,
    MOST_SPLITS,
    TURNS,
    UNSPECIALISED,
    lowest_key,
    read,
    summaries,
    tempering,
    threshold,
    value_of,
)
from fib_apply.ops.sampling import SAME_DTYPE, Filter

OPS = (Filter,)
LANE_ELEMENTS = tl.constexpr(16)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _filter(  # type: ignore[no-untyped-def]
    x,
    scratch,
    out,
    ks,
    ps,
    k,
    p,
    seed: tl.int64,
    offset: tl.int64,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    LOGITS: tl.constexpr,
    PDL: tl.constexpr,
    SLOTS: tl.constexpr,
    ROW_K: tl.constexpr,
    ROW_P: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NAN_RANKS: tl.constexpr,
    SELECTS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    number = tl.program_id(1).to(tl.int64)
    x += number * VOCAB
    out += number * VOCAB
    scratch += number * ROW_WORDS
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    maxima, sums = summaries(scratch, VOCAB, WIDTH, GROUPS)
    top, p = tl.max(maxima), threshold(ps, p, number, ROW_P, tl.float32)
    if SOFTMAX:
        sign, scale = tempering(p)
        mass = tl.sum(tl.where(sums == 0, 0.0, sums * tl.exp((maxima - top) * scale)))
        factor = 1 / mass
    else:
        k, p = limits(threshold(ks, k, number, ROW_K, tl.int32), p, VOCAB)
        floor, mass = lowest_key(LOGITS), tl.sum(sums)
        if NAN_RANKS:
            groups = tl.arange(0, GROUPS)
            nans = tl.sum(tl.load(scratch + 3 * GROUPS + groups, groups * WIDTH < VOCAB, 0))
            k = tl.where(k == ALL, k, k - nans)
        if k <= 0:
            floor = tl.full([], 0x7FC00000, tl.int32)  # a NaN, which nothing reaches
        elif ((k > FEW) & (k != ALL)) if SELECTS else False:
            counter, areas = (
                scratch + AREAS * GROUPS + 2 * TURNS,
                scratch + AREAS * GROUPS + EXTRA_WORDS,
            )
            floor, mass = select(
                x,
                counter,
                areas,
                top,
                k,
                VOCAB,
                SLOTS,
                WIDTH,
                CHUNK // LANE_ELEMENTS,
                LOGITS,
                not LOGITS,
            )
        elif k != ALL:
            listed, room = scratch + 2 * GROUPS, tl.cdiv(k, SLOTS) * SLOTS
            least, guess = bound(maxima, top, k, room, LOGITS)
            reaching = list_groups(listed, maxima, least, room)
            held, their_tokens = tile_at(x, listed, reaching, 0, VOCAB, SLOTS, WIDTH)
            row = (x, listed, tl.minimum(reaching, room), top, held, their_tokens)
            floor = narrow(row, least, guess, k, p, VOCAB, LOGITS, False)[0]
            if not LOGITS:
                mass = mass_from(with_ties(row, reaching, least, floor), floor, VOCAB, LOGITS)
        factor = 1 / tl.maximum(mass, 1e-8)
    for start in range(tl.program_id(0) * CHUNK, VOCAB, tl.num_programs(0) * CHUNK):
        tokens = start + tl.arange(0, CHUNK)
        values = read(x, tokens, VOCAB)
        if SOFTMAX:
            values = tl.exp((values * sign - top) * scale) * factor
        elif LOGITS:
            kept = values >= value_of(floor)
            if NAN_RANKS:
                kept |= k == ALL
            values = tl.where(kept, values, -INF)
        else:
            values = tl.where(values >= value_of(floor), values * factor, 0.0)
        tl.store(out + tokens, values, tokens < VOCAB)


def supports(op: Filter) -> bool:
    return "top_p" not in op.thresholds and op.vocab_size <= row_summary.LARGEST_VOCABULARY


def launches(
    op: Filter,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    scalars: tuple[float, ...],
) -> list[Launch]:
    """For the operands of `row_summary.operands`. A scalar k must stay what it is here."""
    chunk = LANE_ELEMENTS.value * gpu.lanes * config["num_warps"]
    constants = {"SOFTMAX": op.function == "softmax", "CHUNK": chunk}
    constants["NAN_RANKS"] = op.rule == SAME_DTYPE
    is_large = bool(op.per_row) or FEW.value < scalars[0] < op.vocab_size
    constants["SELECTS"] = row_summary.selects(op) and is_large
    most = triton.cdiv(op.vocab_size, chunk)
    most = min(most, MOST_SPLITS.value) if constants["SELECTS"] else most
    grid_at = row_summary.split_rows(config, gpu, most)
    return row_summary.after_summary(op, config, tensors, scalars, _filter, grid_at, constants)


def from_inputs(
    op: Filter, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    out = torch.empty_like(inputs[op.source], dtype=op.result_dtype)
    return launches(op, config, gpu, *row_summary.operands(op, inputs, out)), (out,)
