"""Draws a token for each row, with exactly the chances that top-k, top-p or min-p leave.

Eight tokens are proposed from the unfiltered row, and the first that the filters keep is the draw.
If the summaries do not show which that is, or none is kept, a small k or min-p lets one program
find the cut and draw from above it. Otherwise the row's programs go on in rounds of proposals.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.sampling import row_summary
from fib_apply.kernels.sampling.proposals import (
    DOUBT,
    NONE,
    PROPOSALS,
    UNROLLED,
    by_one_count,
    by_rounds,
    by_summaries,
    first,
    pick,
    pick_token,
)
from fib_apply.kernels.sampling.row_cut import (
    ALL,
    bound,
    keeps,
    last_tie,
    limits,
    list_groups,
    mass_from,
    narrow,
    tally,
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
    key_of,
    lowest_key,
    read,
    summaries,
    threshold,
    uniforms_of,
    value_of,
    weigh,
)
from fib_apply.ops.sampling import EXACT_K, JOINT, TOP_K_FIRST, Draw

OPS = (Draw,)
WIDE_P = tl.constexpr(0.8)  # from here up, under 3 rows in a million see all eight proposals miss
HUGE = tl.constexpr(2.0**29)  # a logit in whose rounding flashinfer's noise is lost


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
    slot = chosen + pick(masses[None, :], of_group)
    group = tl.load(listed + slot, slot < groups, 0)
    token, _ = pick_token(x, group, of_token, top, floor, tie, last, VOCAB, WIDTH, LOGITS, EXACT)
    return tl.max(token, 0)


@triton.jit
def _likeliest(x, maxima, top, VOCAB: tl.constexpr, WIDTH: tl.constexpr, LAST: tl.constexpr):  # type: ignore[no-untyped-def]
    """The first or the last of the tokens that equal `top`."""
    SIGN: tl.constexpr = 1 if LAST else -1
    groups = tl.arange(0, maxima.shape[1])[None, :]
    group = SIGN * tl.max(tl.where(maxima == top, SIGN * groups, -VOCAB))
    tokens = group * WIDTH + tl.arange(0, WIDTH)
    return SIGN * tl.max(tl.where(read(x, tokens, VOCAB) == top, SIGN * tokens, -VOCAB), 0)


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
    ROW_WORDS: tl.constexpr,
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
    NORMALISED: tl.constexpr,
    SELECTS: tl.constexpr,
    CUTS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    number = tl.program_id(1).to(tl.int64)
    x += number * VOCAB
    scratch += number * ROW_WORDS
    uniforms, turns = scratch + AREAS * GROUPS, tl.arange(0, PROPOSALS)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    maxima, masses = summaries(scratch, VOCAB, WIDTH, GROUPS)
    of_group, of_token = tl.load(uniforms + turns), tl.load(uniforms + TURNS + turns)
    given = threshold(ps, p, number, ROW_P, tl.float32)
    k, share = limits(threshold(ks, k, number, ROW_K, tl.int32), given, VOCAB)
    top, floor = tl.max(maxima), lowest_key(LOGITS)
    if LOGITS:
        masses = tl.where(masses == 0, 0.0, masses * tl.exp(maxima - top))
    total = tl.sum(masses)
    p = share * total if LOGITS or K_FIRST else share
    ordinary = (total > 0) & (total < INF)
    if LOGITS and not TOP_K:
        ordinary &= tl.abs(top) < HUGE

    tokens, values = tl.zeros([PROPOSALS], tl.int32), tl.full([PROPOSALS], -INF, tl.float32)
    verdict = tl.full([], NONE, tl.int32)
    # Where p is a share of the top k's mass, nothing can be judged before that is known.
    judged = (k == ALL) if K_FIRST else k > 0
    if SELECTS:  # noqa: SIM102
        if ordinary & (k > FEW) & (k != ALL):
            counter, areas = uniforms + 2 * TURNS + 1, uniforms + EXTRA_WORDS
            found = select(x, counter, areas, top, k, VOCAB, SLOTS, WIDTH, CHUNK // 4, LOGITS, True)
            p, judged = share * found[1], ordinary
    if judged if K_FIRST else True:
        groups = pick(masses, of_group)
        tokens, values = pick_token(
            x, groups, of_token, top, floor, floor, ALL, VOCAB, WIDTH, LOGITS, False
        )
        if TOP_K or TOP_P:
            verdict = by_summaries(maxima, masses, top, tokens, values, k, p, LOGITS, TOP_K)
        else:
            if MIN_P:
                floor = tl.maximum(key_of(top * tl.where(given < 1, given, 1.0)), floor)
            verdict = first(tokens, values >= value_of(floor))

    unsettled = ordinary & ((verdict & (DOUBT | NONE)) != 0)
    finishes = tl.program_id(0) == 0
    if CHUNK > 0:
        # Every program of the row has reached the same verdict, so all go on or none does.
        if TOP_P:  # noqa: SIM102
            if unsettled & (k == ALL) & (share >= WIDE_P):
                finishes, verdict = by_one_count(
                    x, scratch, top, tokens, values, p, VOCAB, WIDTH, GROUPS, CHUNK, LOGITS
                )
                unsettled = verdict == NONE
        if unsettled & judged & (k > FEW):
            verdict = by_rounds(
                x, scratch, maxima, top, tokens, values, k, p, VOCAB, WIDTH, CHUNK, LOGITS, TOP_K
            )
            unsettled = False
    if finishes:
        if CUTS:  # noqa: SIM102
            if unsettled:
                least, listed, room = floor, scratch + 2 * GROUPS, GROUPS
                if TOP_K:
                    room = tl.cdiv(k, SLOTS) * SLOTS
                    least, guess = bound(maxima, top, k, room, LOGITS)
                reaching = list_groups(listed, maxima, least, room)
                held, their_tokens = tile_at(x, listed, reaching, 0, VOCAB, SLOTS, WIDTH)
                row = (x, listed, tl.minimum(reaching, room), top, held, their_tokens)
                floor, tie, last = least, least, tl.full([], VOCAB, tl.int32)
                if K_FIRST:
                    floor, kept = narrow(row, floor, guess, k, p, VOCAB, LOGITS, False)
                    if EXACT:
                        tie, last = floor, last_tie(row, floor, kept, k, VOCAB, LOGITS)
                        total = tally(row, floor, last, VOCAB, LOGITS, True)[1]
                    else:
                        whole = with_ties(row, reaching, least, floor)
                        total = mass_from(whole, floor, VOCAB, LOGITS)
                    k, p = tl.full([], ALL, tl.int32), share * total
                    guess = (floor >> 1) + (key_of(top) >> 1)
                if TOP_K:
                    floor = narrow(row, floor, guess, k, p, VOCAB, LOGITS, TOP_P)[0]
                if not EXACT:
                    row = with_ties(row, reaching, least, floor)
                verdict = first(tokens, values >= value_of(floor))
                if verdict == NONE:
                    stream = (seed, offset, number, uniforms)
                    verdict = _above_cut(row, stream, floor, tie, last, VOCAB, LOGITS, EXACT)
        token = verdict & (DOUBT - 1)
        # The row is no distribution. These are the tokens that flashinfer gives for one.
        if ~ordinary | (verdict == NONE):
            token = _likeliest(x, maxima, top, VOCAB, WIDTH, MIN_P or (LOGITS and not TOP_K))
            if NORMALISED:  # flashinfer divides by the sum first, which leaves it no token
                token = tl.where(ordinary, token, 0)
            if top == -INF:
                token = tl.full([], 0, tl.int32)
                if MIN_P:  # a chance of 0 reaches a floor of 0
                    token = tl.where(tl.load(x + VOCAB - 1).to(tl.float32) == 0, VOCAB - 1, token)
        tl.store(out + number, token)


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
    selects = row_summary.selects(op)
    never_counts = 0 < k < op.vocab_size and (k <= FEW.value or (k_first and not selects))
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
        "NORMALISED": op.rule == TOP_K_FIRST or (op.rule == JOINT and op.source == "logits"),
        "SELECTS": selects and chunk > 0,
        "CUTS": (not chunk and bool(op.thresholds)) or "top_k" in op.per_row,
        "CHUNK": chunk,
    }
    grid_at = row_summary.split_rows(config, gpu, most)
    return row_summary.after_summary(op, config, tensors, scalars, _draw, grid_at, constants)


def from_inputs(
    op: Draw, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    out = inputs[op.source].new_empty(len(inputs[op.source]), dtype=torch.int32)
    return launches(op, config, gpu, *row_summary.operands(op, inputs, out)), (out,)
