"""Renormalises a row's nucleus, in a time that hardly depends on its values.

On a flat row the nucleus holds most tokens, so no summary of groups can narrow the search. Instead,
each of four launches shares the row among programs, weighs what lies above 16 edges, and leaves the
next a fifteenth of the range. The last launch gathers the few values that remain, finds the cut
among them, and writes. Positive floats are ordered as their bits are, so edges are integers.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.sampling import row_summary
from fib_apply.kernels.sampling.row_summary import INF, UNSPECIALISED, read, threshold
from fib_apply.ops.sampling import OF_SUM, Filter

OPS = (Filter,)
ROUNDS, EDGES = tl.constexpr(4), tl.constexpr(16)
UNROLLED = tl.constexpr(4)  # loads in flight
BINADE, ONE, INFINITY = tl.constexpr(1 << 23), tl.constexpr(127 << 23), tl.constexpr(255 << 23)
VECTOR = tl.constexpr(4)  # fp32 elements in a 16-byte load
TOKENS_PER_SPLIT = 4096  # at least, which also keeps the rounds' notes within a row's scratch


@triton.jit
def _float(bits):  # type: ignore[no-untyped-def]
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bits(value):  # type: ignore[no-untyped-def]
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _notes(scratch, ROUND: tl.constexpr, SPLITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of this row: the number of splits, the edges, and each split's masses, EDGES words apart."""
    return scratch + (tl.program_id(1).to(tl.int64) * ROUNDS + ROUND) * (SPLITS + 2) * EDGES


@triton.jit
def _masses(notes, SPLITS: tl.constexpr):  # type: ignore[no-untyped-def]
    splits = tl.arange(0, SPLITS)[:, None]
    masses = _float(tl.load(notes + (2 + splits) * EDGES + tl.arange(0, EDGES)[None, :]))
    return tl.sum(tl.where(splits < tl.load(notes), masses, 0.0), 0)


@triton.jit
def _bracket(scratch, p, ROUND: tl.constexpr, SPLITS: tl.constexpr, P_OF_SUM: tl.constexpr):  # type: ignore[no-untyped-def]
    """The edges that a round found around the cut, the mass from the upper one up, and p."""
    p = tl.where(p < 1, tl.maximum(p, 1e-20), INF)
    if P_OF_SUM:
        p *= tl.max(_masses(_notes(scratch, 0, SPLITS), SPLITS), 0)
    notes, places = _notes(scratch, ROUND, SPLITS), tl.arange(0, EDGES)
    edges, masses = tl.load(notes + EDGES + places), _masses(notes, SPLITS)
    lower = (places == 0) | ((masses >= p) & (places < EDGES - 1))
    low, high = tl.max(tl.where(lower, edges, 0), 0), tl.min(tl.where(lower, INFINITY, edges), 0)
    return low, high, tl.max(tl.where(lower, 0.0, masses), 0), p


@triton.jit(do_not_specialize=UNSPECIALISED)
def _weigh(  # type: ignore[no-untyped-def]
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
    SPLITS: tl.constexpr,
    ROW_P: tl.constexpr,
    P_OF_SUM: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
    ROUND: tl.constexpr,
):
    split, splits, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    x += row * VOCAB
    LANES: tl.constexpr = CHUNK // VECTOR
    tokens = tl.arange(0, UNROLLED)[None, :, None] * CHUNK + tl.arange(0, CHUNK)[None, None, :]
    places, first, step = tl.arange(0, EDGES), split * UNROLLED * CHUNK, splits * UNROLLED * CHUNK
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    ahead = read(x, first + tokens, VOCAB)
    if ROUND == 0:  # powers of four up to 1, between the two extremes
        edges = tl.where(places == 0, 1, ONE + (places - (EDGES - 2)) * 2 * BINADE)
        edges = tl.where(places == EDGES - 1, INFINITY, edges)
    else:
        p = threshold(ps, p, row, ROW_P, tl.float32)
        low, high, _, _ = _bracket(scratch, p, ROUND - 1, SPLITS, P_OF_SUM)
        edges = tl.minimum(low + places * tl.cdiv(high - low, EDGES - 1), high)
    masses = tl.zeros([EDGES, LANES], tl.float32)
    for start in range(first, VOCAB, step):
        values, ahead = ahead, read(x, start + step + tokens, VOCAB)  # loads while this adds
        values = tl.where(values > 0, values, 0.0)
        # A product, since a second selection would take twice as long.
        above = tl.where(values >= _float(edges)[:, None, None], 1.0, 0.0)
        masses += tl.sum(tl.reshape(tl.sum(above * values, 1), [EDGES, LANES, VECTOR]), 2)
    notes = _notes(scratch, ROUND, SPLITS)
    tl.store(notes + (2 + split) * EDGES + places, _bits(tl.sum(masses, 1)))
    if split == 0:
        tl.store(notes, splits)
        tl.store(notes + EDGES + places, edges)


@triton.jit
def _gather(x, low, high, VOCAB: tl.constexpr, SLOTS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of the values from `low` to below `high`: each slot's least and greatest, count and mass."""
    tokens = tl.arange(0, UNROLLED)[:, None] * SLOTS + tl.arange(0, SLOTS)[None, :]
    least, most = tl.full([SLOTS], INF, tl.float32), tl.zeros([SLOTS], tl.float32)
    counts, masses = tl.zeros([SLOTS], tl.float32), tl.zeros([SLOTS], tl.float32)
    ahead = read(x, tokens, VOCAB)
    for start in range(UNROLLED * SLOTS, VOCAB + UNROLLED * SLOTS, UNROLLED * SLOTS):
        values, ahead = ahead, read(x, start + tokens, VOCAB)
        inside = (values >= _float(low)) & (values < _float(high))
        least = tl.minimum(least, tl.min(tl.where(inside, values, INF), 0))
        values = tl.where(inside, values, 0.0)
        most = tl.maximum(most, tl.max(values, 0))
        counts += tl.sum(tl.where(inside, 1.0, 0.0), 0)
        masses += tl.sum(values, 0)
    return least, most, counts, tl.sum(masses, 0)


@triton.jit
def _cut(x, low, high, above, p, VOCAB: tl.constexpr, SLOTS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The least value that stays, and the mass that does. `above` is that from `high` up."""
    first, second = tl.zeros([SLOTS], tl.float32), tl.zeros([SLOTS], tl.float32)
    edge, mass, searching = low, above, low < high
    # Once, unless some slot gets three values. Then the range is halved until none does.
    while searching:
        least, first, counts, inside = _gather(x, edge, high, VOCAB, SLOTS)
        second = tl.where(counts > 1, least, 0.0)
        if (edge == low) | (above + inside >= p):
            low = tl.minimum(_bits(tl.min(least, 0)), high)
            high, mass = _bits(tl.max(first, 0)) + 1, above + inside
            edge, searching = low + (high - low) // 2, (tl.max(counts, 0) > 2) & (low + 1 < high)
        else:
            edge, high, above = low, edge, above + inside
    while low + 1 < high:
        edge = low + (high - low) // 2
        kept = tl.where(first >= _float(edge), first, 0.0)
        its_mass = above + tl.sum(kept + tl.where(second >= _float(edge), second, 0.0), 0)
        low, high = tl.where(its_mass >= p, edge, low), tl.where(its_mass >= p, high, edge)
        mass = tl.where(its_mass >= p, its_mass, mass)
    return _float(low), mass


@triton.jit(do_not_specialize=UNSPECIALISED)
def _renormalise(  # type: ignore[no-untyped-def]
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
    SPLITS: tl.constexpr,
    ROW_P: tl.constexpr,
    P_OF_SUM: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each of a row's programs finds the cut for itself, and writes its share."""
    row = tl.program_id(1).to(tl.int64)
    x += row * VOCAB
    out += row * VOCAB
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    p = threshold(ps, p, row, ROW_P, tl.float32)
    low, high, above, p = _bracket(scratch, p, ROUNDS - 1, SPLITS, P_OF_SUM)
    cut, mass = _cut(x, low, high, above, p, VOCAB, CHUNK)
    factor = 1 / tl.where(mass > 1e-8, mass, 1.0 if P_OF_SUM else 1e-8)  # as flashinfer does
    share: tl.constexpr = UNROLLED * CHUNK
    for start in range(tl.program_id(0) * share, VOCAB, tl.num_programs(0) * share):
        tokens = start + tl.arange(0, share)
        values = read(x, tokens, VOCAB)
        tl.store(out + tokens, tl.where(values >= cut, values * factor, 0.0), tokens < VOCAB)


def supports(op: Filter) -> bool:
    return "top_p" in op.thresholds and op.vocab_size <= row_summary.LARGEST_VOCABULARY


def launches(
    op: Filter,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    scalars: tuple[float, ...],
) -> list[Launch]:
    """For the operands of `row_summary.operands`."""
    most = min(triton.cdiv(op.vocab_size, TOKENS_PER_SPLIT), row_summary.MOST_SPLITS.value)
    shared = {
        "VOCAB": op.vocab_size,
        "SPLITS": triton.next_power_of_2(most),
        "ROW_P": bool(op.per_row),
        "P_OF_SUM": op.rule == OF_SUM,
        "PDL": config.get("pdl", 0),
    }

    def launch(kernel: Any, options: Config, loads: int, **constants: int) -> Launch:
        chunk = options["num_warps"] * gpu.lanes * VECTOR.value * loads
        grid_at = row_summary.split_rows(options, gpu, most)
        constants = {**shared, **constants, "CHUNK": chunk}
        return row_summary.launch_of(kernel, grid_at, tensors, scalars, constants, options)

    weighing = {**config, "num_warps": config["weighing_warps"]}
    steps = [launch(_weigh, weighing, 1, ROUND=each) for each in range(ROUNDS.value)]
    return [*steps, launch(_renormalise, {**config, "programs_per_unit": 1}, config["loads"])]


def from_inputs(
    op: Filter, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    out = torch.empty_like(inputs[op.source], dtype=op.result_dtype)
    return launches(op, config, gpu, *row_summary.operands(op, inputs, out)), (out,)
