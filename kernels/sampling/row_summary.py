"""The first launch of every sampling op: the maximum and the mass of each group of tokens.

It is the only full pass that a draw usually makes. The second launch works on the summaries, and
reads again only the groups that can matter.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Grid, Launch, LaunchByRows
from fib_apply.ops.sampling import JOINT, SAME_DTYPE, TOP_K_FIRST, Sampling

LARGEST_VOCABULARY = 1 << 19
MOST_SPLITS = tl.constexpr(32)
# A row's scratch, in words: maxima, masses and two areas for the second launch, of GROUPS each;
# two uniform numbers for each turn of a draw; counters, on a cache line of their own; the notes
# of two rounds of proposals; and, if the op `selects`, the notes and values of two rounds of that.
AREAS, TURNS, COUNTER_WORDS = tl.constexpr(4), tl.constexpr(128), tl.constexpr(32)
NOTE_WORDS = tl.constexpr(32 + 32 * 16)
EXTRA_WORDS = tl.constexpr(2 * TURNS.value + COUNTER_WORDS.value + 2 * NOTE_WORDS.value)
FEW = tl.constexpr(64)  # up to this k, finding the cut reads less than a pass does
INF = tl.constexpr(float("inf"))
UNSPECIALISED = ["ks", "ps", "k", "seed", "offset"]


class Groups(NamedTuple):
    """These depend on the vocabulary alone, so that no configuration changes a draw."""

    width: int
    padded: int  # their number, as a power of two
    slots: int  # how many of them a program holds at once

    @classmethod
    def of(cls, vocabulary: int) -> "Groups":
        tokens = triton.next_power_of_2(vocabulary)
        width = max(min(tokens // 1024, 128), tokens // 2048, 32)
        return cls(width, max(tokens // width, 64), min(8192 // width, 64))


@triton.jit
def key_of(value):  # type: ignore[no-untyped-def]
    """An integer that is ordered as the float is."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def value_of(key):  # type: ignore[no-untyped-def]
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def key_above(key):  # type: ignore[no-untyped-def]
    """Of the next greater value: 0.0 is not above -0.0."""
    return tl.where(key == -1, 1, key + 1)


@triton.jit
def lowest_key(LOGITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of the least finite logit, or the least positive probability."""
    return tl.full([], -0x7F800000 if LOGITS else 1, tl.int32)


@triton.jit
def read(x, tokens, VOCAB: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(x + tokens, tokens < VOCAB, -INF).to(tl.float32)


@triton.jit
def weigh(values, top, LOGITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """A token's share of its row's mass, up to a factor. Only for values from the lowest up."""
    if LOGITS:
        values = tl.exp(values - top)
    return values


@triton.jit
def threshold(given, scalar, row, PER_ROW: tl.constexpr, DTYPE: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(given + row).to(DTYPE) if PER_ROW else tl.full([], scalar, DTYPE)


@triton.jit
def tempering(temperature):  # type: ignore[no-untyped-def]
    """A sign and a scale. Scaling after the maximum is taken off keeps a low temperature exact."""
    scale = tl.where(temperature == 0, 0.0, 1 / tl.where(temperature == 0, 1.0, temperature))
    return tl.where(scale < 0, -1.0, 1.0), tl.abs(scale)


@triton.jit
def uniforms_of(seed, offset, row, turn):  # type: ignore[no-untyped-def]
    """Two from Philox. The last word of the counter keeps them apart from torch's own streams."""
    seed, offset = tl.full([], seed, tl.int64), tl.full([], offset, tl.int64)
    zero = (turn * 0).to(tl.uint32)
    low, high = zero + (offset >> 2).to(tl.uint32), zero + (offset >> 34).to(tl.uint32)
    first, second, _, _ = tl.philox(seed, low, high, zero + row.to(tl.uint32), turn + 1)
    return tl.uint_to_uniform_float(first), tl.uint_to_uniform_float(second)


@triton.jit
def summaries(scratch, VOCAB: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The maxima and the sums, each [1, GROUPS]."""
    groups = tl.arange(0, GROUPS)[None, :]
    written = groups < (VOCAB + 16 * WIDTH - 1) // (16 * WIDTH) * 16
    maxima = tl.load(scratch + groups, written, 0).to(tl.float32, bitcast=True)
    sums = tl.load(scratch + GROUPS + groups, written, 0).to(tl.float32, bitcast=True)
    return tl.where(written, maxima, -INF), sums


@triton.jit
def _finite(maxima):  # type: ignore[no-untyped-def]
    return tl.where(maxima > -INF, maxima, 0.0)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _summarise(  # type: ignore[no-untyped-def]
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
    EACH: tl.constexpr,
    DRAWS: tl.constexpr,
    TEMPERED: tl.constexpr,
    ROW_P: tl.constexpr,
    NAN_SPREADS: tl.constexpr,
    NAN_RANKS: tl.constexpr,
):
    row = tl.program_id(1).to(tl.int64)
    scratch += row * ROW_WORDS
    groups = tl.program_id(0) * EACH + tl.arange(0, EACH)
    tokens = groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    if PDL:
        tl.extra.cuda.gdc_wait()
    if PDL == 2:
        tl.extra.cuda.gdc_launch_dependents()
    values = read(x + row * VOCAB, tokens, VOCAB)
    # While those loads are under way. In the second launch, each lane would compute every turn.
    if DRAWS and tl.program_id(0) == 0:
        turns = tl.arange(0, TURNS)
        first, second = uniforms_of(seed, offset, row, turns)
        tl.store(scratch + AREAS * GROUPS + turns, first.to(tl.int32, bitcast=True))
        tl.store(scratch + AREAS * GROUPS + TURNS + turns, second.to(tl.int32, bitcast=True))
    if not TEMPERED and tl.program_id(0) == 0:
        tl.store(scratch + AREAS * GROUPS + 2 * TURNS + tl.arange(0, 4), 0)
    if TEMPERED:  # a NaN must reach the sum, as it does in flashinfer's softmax
        sign, scale = tempering(threshold(ps, p, row, ROW_P, tl.float32))
        # flashinfer leaves +inf out of the sum, and gives +inf for it.
        counted = (tokens < VOCAB) & (values * (sign * scale) != INF)
        values = tl.where(counted, values * sign, -INF)
        maxima = tl.max(values, 1)
        weights = tl.exp((values - _finite(maxima)[:, None]) * scale)
    else:
        counted = values >= value_of(lowest_key(LOGITS))
        maxima = tl.max(tl.where(counted, values, -INF), 1)
        weights = weigh(values, _finite(maxima)[:, None], LOGITS)
        if NAN_SPREADS:
            counted |= values != values
        if NAN_RANKS:  # flashinfer ranks by bits, which puts a NaN without a sign above +inf
            nans = values.to(tl.int32, bitcast=True) > 0x7F800000
            tl.store(scratch + 3 * GROUPS + groups, tl.sum(nans.to(tl.int32), 1))
    sums = tl.sum(tl.where(counted, weights, 0.0), 1)
    if PDL == 1:
        tl.extra.cuda.gdc_launch_dependents()
    tl.store(scratch + groups, maxima.to(tl.int32, bitcast=True))
    tl.store(scratch + GROUPS + groups, sums.to(tl.int32, bitcast=True))


def operands(
    op: Sampling, inputs: Mapping[str, Any], out: torch.Tensor
) -> tuple[tuple[torch.Tensor, ...], tuple[float, ...]]:
    """A launch's tensors and scalars, from a definition's inputs."""
    x = inputs[op.source]
    k = inputs.get("top_k", -1)
    p = next((inputs[name] for name in op.thresholds if name != "top_k"), 1.0)
    scratch = x.new_empty(scratch_words(op, len(x)), dtype=torch.int32)
    ks, ps = (each if torch.is_tensor(each) else x for each in (k, p))
    k, p = -1 if torch.is_tensor(k) else k, 1.0 if torch.is_tensor(p) else p
    return (x, scratch, out, ks, ps), (k, p, inputs.get("seed", 0), inputs.get("offset", 0))


def selects(op: Sampling) -> bool:
    """Whether the op needs the exact cut for any k, in a row that does not fit into registers."""
    groups, filters = Groups.of(op.vocab_size), not op.draws and "top_k" in op.thresholds
    return (filters or op.rule == TOP_K_FIRST) and op.vocab_size > groups.slots * groups.width


def scratch_words(op: Sampling, rows: int) -> int:
    groups = Groups.of(op.vocab_size)
    selecting = 2 * (NOTE_WORDS.value + groups.slots * groups.width) * selects(op)
    return int(rows * (AREAS.value * groups.padded + EXTRA_WORDS.value + selecting))


def split_rows(config: Config, gpu: Gpu, most: int) -> Callable[[int], Grid]:
    """The grid for so many rows, of which each is shared by up to `most` programs."""
    programs = gpu.compute_units * config["programs_per_unit"]
    return lambda rows: (max(min(programs // rows, most), 1), rows, 1)


def launch_of(
    kernel: Any,
    grid_at: Callable[[int], Grid],
    tensors: tuple[torch.Tensor, ...],
    scalars: tuple[float, ...],
    constants: Mapping[str, Any],
    config: Config,
) -> Launch:
    """Its rows and all of its scalars may change from call to call."""
    grid = grid_at(len(tensors[0]))
    return LaunchByRows(kernel, grid, tensors, 3, scalars, constants, config, True, grid_at=grid_at)


def after_summary(
    op: Sampling,
    config: Config,
    tensors: tuple[torch.Tensor, ...],
    scalars: tuple[float, ...],
    kernel: Any,
    grid_at: Callable[[int], Grid],
    constants: Mapping[str, Any],
) -> list[Launch]:
    """The first launch, and then `kernel`."""
    groups = Groups.of(op.vocab_size)
    per_row = op.per_row.split()
    row_p = any(name != "top_k" for name in per_row)
    shared = {
        "VOCAB": op.vocab_size,
        "WIDTH": groups.width,
        "GROUPS": groups.padded,
        "ROW_WORDS": scratch_words(op, 1),
        "LOGITS": op.source == "logits",
        "PDL": config.get("pdl", 0),
    }
    each = min(max(config["tile_elements"] // groups.width, 16), groups.padded)
    tempered = op.function == "softmax"
    first = {**shared, "EACH": each, "DRAWS": op.draws, "TEMPERED": tempered}
    first["ROW_P"] = tempered and row_p
    first["NAN_SPREADS"] = op.source == "logits" and op.rule == JOINT
    first["NAN_RANKS"] = op.rule == SAME_DTYPE
    second = {**shared, "SLOTS": groups.slots, "ROW_K": "top_k" in per_row, "ROW_P": row_p}
    tiles = triton.cdiv(op.vocab_size, each * groups.width)
    options = {"num_warps": config["summary_warps"], "pdl": config.get("pdl", 0)}
    return [
        launch_of(_summarise, lambda rows: (tiles, rows, 1), tensors, scalars, first, options),
        launch_of(kernel, grid_at, tensors, scalars, {**second, **constants}, config),
    ]
