"""Draws a token for each row, with exactly the chances that top-k, top-p or min-p leave.

Eight tokens are proposed from the unfiltered row, and the first that the filters keep is the draw.
The summaries usually show which that is. If not, either the row's programs count what lies above
each proposal, or one of them finds the cut. If none is kept, a token is drawn from above the cut.
Which of these settles a row does not change its token.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels import row_cut, row_summary
from fib_apply.kernels.launcher import Config, Launch
from fib_apply.kernels.row_cut import (
    ALL,
    bound,
    keeps,
    last_tie,
    limits,
    list_groups,
    narrow,
    tally,
    tile_at,
)
from fib_apply.kernels.row_summary import (
    COUNTER_WORDS,
    EXTRA_WORDS,
    INF,
    MOST_SPLITS,
    TURNS,
    UNSPECIALISED,
    key_of,
    lowest_key,
    read,
    summaries,
    threshold,
    uniforms_of,
    value_of,
    weigh,
)
from fib_apply.ops.sampling import EXACT_K, TOP_K_FIRST, Draw

OPS = (Draw,)
PARTS = (row_summary, row_cut)
PROPOSALS = tl.constexpr(8)
FEW = tl.constexpr(128)  # up to this k, finding the cut reads less than counting does
UNROLLED = tl.constexpr(4)  # loads in flight while counting
# A verdict is a proposal's number, whether it is in doubt, and its token. The least one counts.
DOUBT = tl.constexpr(1 << 20)
NONE = tl.constexpr(1 << 30)


@triton.jit
def _pick(weights, uniforms):  # type: ignore[no-untyped-def]
    """A column for each of `uniforms`, given as bits. Rounding never chooses a weight of 0."""
    before = tl.cumsum(weights, 1) - weights
    target = uniforms.to(tl.float32, bitcast=True)[:, None] * tl.sum(weights, 1)[:, None]
    columns = tl.arange(0, weights.shape[1])[None, :]
    return tl.max(tl.where((weights > 0) & (before <= target), columns, 0), 1)


@triton.jit
def _pick_token(  # type: ignore[no-untyped-def]
    x,
    groups,
    uniforms,
    top,
    floor,
    tie,
    last,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    EXACT: tl.constexpr,
):
    """A kept token of each group, and its value."""
    columns = tl.arange(0, WIDTH)[None, :]
    tokens = groups[:, None] * WIDTH + columns
    values = read(x, tokens, VOCAB)
    kept = keeps(values, tokens, floor, tie, last, EXACT)
    column = _pick(tl.where(kept, weigh(values, top, LOGITS), 0.0), uniforms)
    chosen = kept & (columns == column[:, None])
    return groups * WIDTH + column, tl.max(tl.where(chosen, values, -INF), 1)


@triton.jit
def _first(tokens, possible):  # type: ignore[no-untyped-def]
    return tl.min(tl.where(possible, tl.arange(0, PROPOSALS) * (2 * DOUBT) + tokens, NONE), 0)


@triton.jit
def _by_summaries(  # type: ignore[no-untyped-def]
    maxima, masses, top, tokens, values, k, p, LOGITS: tl.constexpr, BY_COUNT: tl.constexpr
):
    """What lies above a value is at least the maxima above it, and at most their whole groups."""
    above = maxima > values[:, None]
    least = tl.sum(tl.where(above, weigh(maxima, top, LOGITS), 0.0), 1)
    most = tl.sum(tl.where(above, masses, 0.0), 1)
    possible, sure = least < p, most < p
    if BY_COUNT:  # the rest of those groups can hold only so many tokens as heavy
        count = tl.sum(above.to(tl.int32), 1)
        room = (k - count).to(tl.float32) * weigh(values, top, LOGITS)
        possible &= count < k
        sure &= (k == ALL) | (most * 1.0001 - least < room)
    return _first(tl.where(sure, tokens, tokens + DOUBT), possible)


@triton.jit
def _by_counting(  # type: ignore[no-untyped-def]
    x,
    counter,
    top,
    tokens,
    values,
    k,
    p,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    LOGITS: tl.constexpr,
    BY_COUNT: tl.constexpr,
):
    """Each program tallies its share of the row. Returns a verdict, and whether it is the last."""
    split, splits = tl.program_id(0), tl.num_programs(0)
    masses = tl.zeros([PROPOSALS, CHUNK], tl.float32)
    counts = tl.zeros([PROPOSALS, CHUNK], tl.float32)
    places = tl.arange(0, UNROLLED)[None, :, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]
    step = splits * UNROLLED * CHUNK
    ahead = read(x, split * UNROLLED * CHUNK + places, VOCAB)
    for start in range(split * UNROLLED * CHUNK, VOCAB, step):
        others, ahead = ahead, read(x, start + step + places, VOCAB)  # loads while this adds
        weights = tl.where(others >= value_of(lowest_key(LOGITS)), weigh(others, top, LOGITS), 0.0)
        above = tl.where(others > values[:, None, None], 1.0, 0.0)
        masses += tl.sum(above * weights, 1)
        counts += tl.sum(above, 1)
    tallies = counter + COUNTER_WORDS + tl.arange(0, PROPOSALS)
    tl.store(tallies + split * 2 * PROPOSALS, tl.sum(masses, 1).to(tl.int32, bitcast=True))
    if BY_COUNT:
        tl.store(tallies + split * 2 * PROPOSALS + PROPOSALS, tl.sum(counts, 1).to(tl.int32))
    tl.debug_barrier()  # every lane has stored before one of them counts
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == splits - 1
    # Added up in a fixed order, whichever program is the last.
    each = tl.arange(0, MOST_SPLITS)[None, :]
    theirs, wanted = tallies[:, None] + each * 2 * PROPOSALS, each < tl.where(is_last, splits, 0)
    mass = tl.load(theirs, wanted, 0, volatile=True).to(tl.float32, bitcast=True)
    kept = tl.sum(mass, 1) < p
    if BY_COUNT:
        kept &= tl.sum(tl.load(theirs + PROPOSALS, wanted, 0, volatile=True), 1) < k
    return _first(tokens, kept), is_last


@triton.jit
def _above_cut(  # type: ignore[no-untyped-def]
    row, stream, floor, tie, last, VOCAB: tl.constexpr, LOGITS: tl.constexpr, EXACT: tl.constexpr
):
    """A draw from the kept tokens: a tile, one of its groups, and a token of that."""
    x, listed, groups, top, values, tokens = row
    seed, offset, number, uniforms = stream
    SLOTS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    turn = PROPOSALS + tl.arange(0, 1)
    of_group, of_token = tl.load(uniforms + turn), tl.load(uniforms + TURNS + turn)
    kept = keeps(values, tokens, floor, tie, last, EXACT)
    masses = tl.sum(tl.where(kept, weigh(values, top, LOGITS), 0.0), 1)
    seen, chosen = tl.sum(masses, 0), 0
    for start in range(SLOTS, groups, SLOTS):
        more, theirs = tile_at(x, listed, groups, start, VOCAB, SLOTS, WIDTH)
        also = keeps(more, theirs, floor, tie, last, EXACT)
        its_masses = tl.sum(tl.where(also, weigh(more, top, LOGITS), 0.0), 1)
        mass = tl.sum(its_masses, 0)
        seen += mass
        luck, _unused = uniforms_of(seed, offset, number, tl.full([], start, tl.int32))
        replaces = luck * seen < mass
        masses, chosen = tl.where(replaces, its_masses, masses), tl.where(replaces, start, chosen)
    slot = chosen + _pick(masses[None, :], of_group)
    group = tl.load(listed + slot, slot < groups, 0)
    token, _ = _pick_token(x, group, of_token, top, floor, tie, last, VOCAB, WIDTH, LOGITS, EXACT)
    return tl.max(token, 0)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _draw(  # type: ignore[no-untyped-def]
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
    LOGITS: tl.constexpr,
    PDL: tl.constexpr,
    SLOTS: tl.constexpr,
    ROW_K: tl.constexpr,
    ROW_P: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_P: tl.constexpr,
    MIN_P: tl.constexpr,
    K_FIRST: tl.constexpr,
    EXACT: tl.constexpr,
    CHUNK: tl.constexpr,
):
    number = tl.program_id(1).to(tl.int64)
    x += number * VOCAB
    scratch += number * (3 * GROUPS + EXTRA_WORDS)
    uniforms, turns = scratch + 3 * GROUPS, tl.arange(0, PROPOSALS)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    maxima, masses = summaries(scratch, VOCAB, WIDTH, GROUPS)
    of_group, of_token = tl.load(uniforms + turns), tl.load(uniforms + TURNS + turns)
    given = threshold(ps, p, number, ROW_P, tl.float32)
    k, share = limits(threshold(ks, k, number, ROW_K, tl.int32), given, VOCAB)
    top, floor = tl.max(maxima), lowest_key(LOGITS)
    if LOGITS:
        masses = tl.where(maxima > -INF, masses * tl.exp(maxima - top), 0.0)
    p = share
    if LOGITS or K_FIRST:
        p = share * tl.sum(masses)

    tokens, values = tl.zeros([PROPOSALS], tl.int32), tl.full([PROPOSALS], -INF, tl.float32)
    verdict = tl.full([], NONE, tl.int32)
    # Where p is a share of the top k's mass, nothing can be judged before that is known.
    if (k == ALL) if K_FIRST else True:
        groups = _pick(masses, of_group)
        tokens, values = _pick_token(
            x, groups, of_token, top, floor, floor, ALL, VOCAB, WIDTH, LOGITS, False
        )
        if TOP_K or TOP_P:
            verdict = _by_summaries(maxima, masses, top, tokens, values, k, p, LOGITS, TOP_K)
        else:
            if MIN_P:
                floor = tl.maximum(key_of(top * tl.where(given < 1, given, 1.0)), floor)
            verdict = _first(tokens, values >= value_of(floor))

    finishes = tl.program_id(0) == 0
    if CHUNK > 0:  # noqa: SIM102
        # Every program of the row has reached the same verdict, so all count or none does.
        if ((verdict & DOUBT) != 0) & (k > FEW):
            verdict, finishes = _by_counting(
                x, uniforms + 2 * TURNS, top, tokens, values, k, p, VOCAB, CHUNK, LOGITS, TOP_K
            )
    if finishes:
        if TOP_K or TOP_P or MIN_P:  # noqa: SIM102
            if (verdict & (DOUBT | NONE)) != 0:
                guess, listed = floor, scratch + 2 * GROUPS
                if K_FIRST:
                    p = tl.where(k == ALL, p, INF)
                if not MIN_P:
                    BY_MASS: tl.constexpr = TOP_P and (CHUNK > 0 or not K_FIRST)
                    floor, guess = bound(maxima, masses, top, k, p, SLOTS, WIDTH, LOGITS, BY_MASS)
                count = list_groups(listed, maxima, floor)
                held, their_tokens = tile_at(x, listed, count, 0, VOCAB, SLOTS, WIDTH)
                row = (x, listed, count, top, held, their_tokens)
                tie, last = floor, tl.full([], VOCAB, tl.int32)
                if K_FIRST:
                    if k != ALL:
                        floor, kept = narrow(row, floor, guess, k, p, VOCAB, LOGITS, False)
                        tie = floor
                        if EXACT:
                            last = last_tie(row, floor, kept, k, VOCAB, LOGITS)
                        p = share * tally(row, floor, last, VOCAB, LOGITS, EXACT)[1]
                        guess = (floor >> 1) + (key_of(top) >> 1)
                    k = tl.full([], ALL, tl.int32)
                if not MIN_P:
                    floor = narrow(row, floor, guess, k, p, VOCAB, LOGITS, TOP_P)[0]
                verdict = _first(tokens, values >= value_of(floor))
                if verdict == NONE:
                    stream = (seed, offset, number, uniforms)
                    verdict = _above_cut(row, stream, floor, tie, last, VOCAB, LOGITS, EXACT)
        tl.store(out + number, verdict & (DOUBT - 1))


def supports(op: Draw) -> bool:
    return op.vocab_size <= row_summary.LARGEST_VOCABULARY


def launches(
    op: Draw,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    scalars: tuple[float, ...],
) -> list[Launch]:
    """For the operands of `row_summary.operands`. A scalar k must stay what it is here."""
    top_k, top_p = ("top_k" in op.thresholds), ("top_p" in op.thresholds)
    k, k_first = scalars[0], op.rule in (TOP_K_FIRST, EXACT_K)
    never_counts = 0 < k < op.vocab_size and (k <= FEW.value or k_first)
    chunk = 4 * gpu.lanes * config["num_warps"] if (top_k or top_p) and not never_counts else 0
    most = (
        min(triton.cdiv(op.vocab_size, UNROLLED.value * chunk), MOST_SPLITS.value) if chunk else 1
    )
    constants = {
        "TOP_K": top_k,
        "TOP_P": top_p,
        "MIN_P": "min_p" in op.thresholds,
        "K_FIRST": k_first,
        "EXACT": op.rule == EXACT_K,
        "CHUNK": chunk,
    }
    splits = row_summary.splits_of(config, gpu, len(tensors[0]), most)
    return row_summary.after_summary(op, config, tensors, scalars, _draw, splits, constants)


def from_inputs(
    op: Draw, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    out = inputs[op.source].new_empty(len(inputs[op.source]), dtype=torch.int32)
    return launches(op, config, gpu, *row_summary.operands(op, inputs, out)), (out,)
