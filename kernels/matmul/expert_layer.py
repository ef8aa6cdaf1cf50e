"""A dropless expert layer: gate and up with the activation, down, and the weighted sum.

A pair is one token's choice of one expert. With few pairs, nothing is sorted: there are programs
for each pair, and those of an expert's first pair gather its others. With many, a launch ahead of
the rest sorts them by expert. With very few, down and the sum are one launch. No sum uses atomics,
so the bits repeat.

The scales are those of `fused_experts.py`'s weights in fp8, and otherwise None. With few pairs,
each program rounds its own rows to fp8. With many, a launch ahead of each product does that once.

Each launch starts while the one before it runs, and finds its work before it waits. Also fetching
weights into L2 meanwhile was no faster on an H100. Down lets the next launch start only after its
product, since programs that start on a full GPU crowd onto the few units that have room.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.matmul import segment_tiles as tiles
from fib_apply.kernels.matmul.expert_inputs import (
    GROUP,
    UNSPECIALISED,
    parts_of,
    round_rows,
    sort_pairs,
)
from fib_apply.ops.expert_layer import ExpertLayer

OPS = (ExpertLayer,)
SORT_STEPS, SUM_COLUMNS = (512, 2048), 256
MOST_FUSED_CHOICES = 16  # the rows of one matrix instruction
TALL = tl.constexpr(64)  # the rows of Hopper's wide one


@triton.jit
def _activated(gate, FUNCTION: tl.constexpr):  # type: ignore[no-untyped-def]
    if FUNCTION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        y = gate
        if FUNCTION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
            y *= 1.5957691216057308 * (1 + 0.044715 * gate * gate)
        factor = 1 / (1 + tl.exp(tl.minimum(-y, 80.0)))
    return gate * factor


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    matrix, real, line, scales, x, x_scale, real_rows,
    K: tl.constexpr, DEPTH: tl.constexpr, SHUFFLED: tl.constexpr, LARGEST: tl.constexpr,
):  # fmt: skip
    """`matrix` points at these lines of weights, and `x` and `x_scale` at the rows."""
    if scales is None:
        result = tiles.product(matrix, real, x, real_rows, K, 1, DEPTH, SHUFFLED)
    else:
        scales += line // GROUP * (K // GROUP)
        result = tiles.product(
            matrix, real, x, real_rows, K, 1, GROUP.value, SHUFFLED, scales, x_scale, LARGEST,
            DEPTH // GROUP.value,
        )  # fmt: skip
    return result


@triton.jit
def _tile(  # type: ignore[no-untyped-def]
    source, matrix, target, scales, x_scale, order, ranks, first, count, block,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, FUNCTION: tl.constexpr,
    SORTED: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    PITCH: tl.constexpr, LAYOUT: tl.constexpr, LARGEST: tl.constexpr, ROUNDED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One block of columns for `count` of an expert's pairs, from the `first` on."""
    rank, real_rows = first + tl.arange(0, ROWS), tl.arange(0, ROWS) < count
    if SORTED:
        pair = tl.load(order + rank, real_rows, 0).to(tl.int64)
    elif ranks.shape[0] == 1:
        pair = tl.zeros([ROWS], tl.int64) + first
    else:
        pair = tl.sum((ranks[None, :] <= rank[:, None]).to(tl.int32), 1).to(tl.int64)
    SHUFFLED: tl.constexpr = LAYOUT == "shuffled"
    if FUNCTION is None:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        line, row = columns, pair
        matrix, real = tiles.row_of(matrix, line, PITCH, SHUFFLED), tiles.below(columns, N)
        even, odd = block * COLUMNS, block * COLUMNS
        if PDL:
            tl.extra.cuda.gdc_wait()
    else:  # gate and up alternate, so that one product gives both
        half: tl.constexpr = COLUMNS // 2
        both = block * half + tl.arange(0, COLUMNS) // 2
        line = both + tl.arange(0, COLUMNS) % 2 * N
        matrix = tiles.row_of(matrix, line, PITCH, SHUFFLED)
        real, row = (both < N) | (N % half == 0), pair // TOP_K
        even, odd = block * half, block * half + N
    source += row * K
    if ROUNDED:
        source, x_scale = parts_of(source, matrix, K)
    elif x_scale is not None:
        x_scale += row * (K // GROUP)
    SCALES_FIT: tl.constexpr = scales is None or (x_scale is not None and COLUMNS <= GROUP)
    if ROWS >= TALL and K % DEPTH == 0 and SCALES_FIT:
        if scales is not None:
            even, odd = scales + even // GROUP * (K // GROUP), scales + odd // GROUP * (K // GROUP)
        result = tiles.tall_product(
            matrix, real, source, real_rows, even, odd, x_scale, K, DEPTH, SHUFFLED
        )
    else:
        result = _product(
            matrix, real, line, scales, source, x_scale, real_rows, K, DEPTH, SHUFFLED, LARGEST
        )
    if PDL and FUNCTION is None:
        tl.extra.cuda.gdc_launch_dependents()
    if FUNCTION is not None:
        gate, up = tl.split(tl.reshape(result, [ROWS, half, 2]))
        if LAYOUT == "up_first":
            gate, up = up, gate
        result, columns = _activated(gate, FUNCTION) * up, block * half + tl.arange(0, half)
    mask = real_rows[:, None] & tiles.below(columns, N)
    tl.store(target + pair[:, None] * N + columns, result, mask)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _project(  # type: ignore[no-untyped-def]
    x, gate_up, down, inner, results, out, ids, shares, order,
    gate_up_scale, down_scale, x_scale, pairs,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    FUNCTION: tl.constexpr, SORTED: tl.constexpr, SEARCH: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, FEW: tl.constexpr, FEW_DEPTH: tl.constexpr,
    PITCH: tl.constexpr, LAYOUT: tl.constexpr, LARGEST: tl.constexpr, STRIDE: tl.constexpr,
    ROUNDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Gate and up, or down if there is no activation FUNCTION.

    With a STRIDE, a program takes every such tile. That spares the thousands of programs that find
    no work when tokens choose alike.
    """
    DOWN: tl.constexpr = FUNCTION is None
    width: tl.constexpr = N if DOWN else 2 * N
    blocks: tl.constexpr = (width + COLUMNS - 1) // COLUMNS
    slot, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    # Later launches start only after this one has waited, so they may read the routing at once.
    if PDL and not DOWN:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    each = tl.arange(0, SEARCH)
    if SORTED:
        starts = tl.load(order + pairs + 2 * each, each < EXPERTS, 0)
        ends = tl.load(order + pairs + 2 * each + 1, each < EXPERTS, 0)
    if STRIDE:
        turns = tl.maximum(tl.cdiv(tl.sum(tl.cdiv(ends - starts, ROWS)) - slot, STRIDE), 1)
    # Without one, no loop is left in the binary.
    for _ in (range if STRIDE else tl.static_range)(turns if STRIDE else 1):
        if SORTED:
            expert, first, count = tiles.find_tile(slot, starts, ends - starts, ROWS)
            ranks = each  # unused
        elif SEARCH == 1:  # each of a single token's pairs is a tile
            expert, first, ranks = tl.load(ids + slot).to(tl.int64), slot, each
            count = ((expert >= 0) & (expert < EXPERTS)).to(tl.int32)
        else:
            expert = tl.load(ids + slot).to(tl.int64)
            same = (tl.load(ids + each, each < pairs, -1) == expert).to(tl.int32)
            ranks = tl.cumsum(same, 0)
            # Those before this pair, and those from it on.
            counts = tl.sum(tl.where(each < slot, same, same << 16))
            first = counts & 0xFFFF
            leads = (first % ROWS == 0) & (expert >= 0) & (expert < EXPERTS)
            count = tl.where(leads, counts >> 16, 0)
        if count > 0:
            if DOWN:
                source, matrix, target = inner, down + expert * (N * PITCH), results
            else:
                source = results if ROUNDED else x
                matrix, target = gate_up + expert * (width * PITCH), inner
            scales = down_scale if DOWN else gate_up_scale
            if scales is not None:
                scales += expert * (width // GROUP * (K // GROUP))
            if FEW < ROWS and count <= FEW:
                _tile(
                    source, matrix, target, scales, None if DOWN else x_scale,
                    order, ranks, first, count, block, N, K, TOP_K, FUNCTION, SORTED,
                    COLUMNS, FEW, FEW_DEPTH, PITCH, LAYOUT, LARGEST, ROUNDED, PDL,
                )  # fmt: skip
            else:
                _tile(
                    source, matrix, target, scales, None if DOWN else x_scale,
                    order, ranks, first, count, block, N, K, TOP_K, FUNCTION, SORTED,
                    COLUMNS, ROWS, DEPTH, PITCH, LAYOUT, LARGEST, ROUNDED, PDL,
                )  # fmt: skip
        elif PDL and DOWN and tl.program_id(0) == 0:  # or down could end before gate and up does
            tl.extra.cuda.gdc_wait()
        if STRIDE:
            slot += STRIDE


@triton.jit(do_not_specialize=UNSPECIALISED)
def _sum(  # type: ignore[no-untyped-def]
    x, gate_up, down, inner, results, out, ids, shares, order,
    gate_up_scale, down_scale, x_scale, pairs,
    N: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr,
    FACTOR: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real, total = tiles.below(columns, N), tl.zeros([COLUMNS], tl.float32)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    for choice in tl.static_range(TOP_K):  # no load waits for another
        pair = token * TOP_K + choice
        expert, share = tl.load(ids + pair), tl.load(shares + pair) * FACTOR
        terms = tl.load(results + pair * N + columns, real, 0.0).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < EXPERTS), terms, 0.0) * share
    tl.store(out + token * N + columns, total, real)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _down_and_sum(  # type: ignore[no-untyped-def]
    x, gate_up, down, inner, results, out, ids, shares, order,
    gate_up_scale, down_scale, x_scale, pairs,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    CHOICES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PITCH: tl.constexpr,
    LAYOUT: tl.constexpr, LARGEST: tl.constexpr, FACTOR: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A few columns of all one token's experts, as one tile. Tokens share weights only in L2."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    lines = tl.arange(0, CHOICES * COLUMNS)
    choice, column = lines // COLUMNS, first + lines % COLUMNS
    expert = tl.load(ids + token * TOP_K + choice, choice < TOP_K, -1).to(tl.int64)
    share = tl.load(shares + token * TOP_K + choice, choice < TOP_K, 0.0)
    if FACTOR != 1:
        share *= FACTOR
    real = (expert >= 0) & (expert < EXPERTS) & (column < N)
    SHUFFLED: tl.constexpr = LAYOUT == "shuffled"
    line = tl.where(real, expert * N + column, 0)
    matrix, rows = tiles.row_of(down, line, PITCH, SHUFFLED), tl.arange(0, 16)
    if PDL:
        tl.extra.cuda.gdc_wait()
    row = token * TOP_K + rows
    inner += row * K
    result = _product(
        matrix, real, line, down_scale, inner, None, rows < TOP_K, K, DEPTH, SHUFFLED, LARGEST
    )
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    # Every choice has met every expert. Keep each with its own.
    result = tl.sum(tl.where((rows[:, None] == choice) & real, result, 0.0), 0)
    terms = tl.reshape(result.to(out.dtype.element_ty).to(tl.float32) * share, [CHOICES, COLUMNS])
    columns = first + tl.arange(0, COLUMNS)
    tl.store(out + token * N + columns, tl.sum(terms, 0), columns < N)


def supports(op: ExpertLayer) -> bool:
    matrix = 2 * op.intermediate_size, op.hidden_size
    fits = tiles.takes(*matrix) and op.intermediate_size % tiles.VECTOR == 0
    return fits and op.num_experts <= tiles.MOST_SEGMENTS


def launches(
    op: ExpertLayer,
    config: Config,
    gpu: Gpu,
    tensors: tuple[torch.Tensor, ...],
    layout: str = "",
    largest: float | None = None,
    factor: float = 1.0,
) -> list[Launch]:
    """`tensors` are the kernels' first nine parameters, and any scales."""
    tokens, hidden, inner = len(tensors[0]), op.hidden_size, op.intermediate_size
    pairs, choices = tokens * op.top_k, triton.next_power_of_2(op.top_k)
    layer: dict[str, Any] = {"EXPERTS": op.num_experts, "TOP_K": op.top_k}
    pdl = config.get("pdl", 0)
    sort = pairs > config["unsorted_pairs"]
    searched = op.num_experts if sort else 1 if tokens == 1 else config["unsorted_pairs"]
    search = triton.next_power_of_2(searched)
    slots = tiles.most_tiles(pairs, op.num_experts, config["rows"]) if sort else pairs
    down = {**config, "num_stages": config.get("down_stages", config["num_stages"])}
    down["few_depth"] = config.get("down_depth", config.get("few_depth", config["depth"]))
    resident = config.get("per_unit", 0) * gpu.compute_units
    one_warp, four_warps = ({"num_warps": warps, "pdl": pdl} for warps in (1, 4))
    rounds = sort and largest is not None
    rounds_input = rounds and len(tensors) < 12  # unless it comes with scales
    scalars: tuple[Any, ...] = (*[None] * (12 - len(tensors)), pairs)
    gate_up_stored, down_stored = (
        {"PITCH": each.stride(1), "LAYOUT": layout, "LARGEST": largest} for each in tensors[1:3]
    )

    def launch(kernel: Any, grid: tuple[int, int], options: Config, **constants: Any) -> Launch:
        return Launch(kernel, (*grid, 1), tensors, 6, scalars, constants | {"PDL": pdl}, options)

    def projection(options: Config, n: int, k: int, function: str | None) -> Launch:
        blocks = triton.cdiv(2 * n if function else n, config["columns"])
        stride = max(resident // blocks, 1) if sort and resident else 0
        grid = min(slots, stride or slots) * blocks, 1
        work = {"N": n, "K": k, "FUNCTION": function, "SORTED": sort, "SEARCH": search}
        work |= (gate_up_stored if function else down_stored) | {"STRIDE": stride}
        work["ROUNDED"] = rounds_input if function else rounds
        return launch(_project, grid, options, **work, **layer, **tiles.tile_shapes(options, k))

    def rounding(rows: int, k: int, of_input: bool) -> Launch:
        options = four_warps if k > 1024 else one_warp
        return launch(round_rows, (rows, 1), options, K=k, INPUT=of_input, LARGEST=largest)

    step = SORT_STEPS[pairs > SORT_STEPS[0]]
    steps = [launch(sort_pairs, (op.num_experts, 1), four_warps, STEP=step)] if sort else []
    steps += [rounding(tokens, hidden, True)] if rounds_input else []
    steps.append(projection(config, inner, hidden, op.activation))
    if pairs <= config["fused_pairs"] and choices <= MOST_FUSED_CHOICES:
        last, options, columns = _down_and_sum, down, config["columns"] // choices
        layer |= {"K": inner, "DEPTH": tiles.tile_shapes(down, inner)["FEW_DEPTH"], **down_stored}
        layer["CHOICES"] = choices
    else:
        steps += [rounding(pairs, inner, False)] if rounds else []
        steps.append(projection(down, hidden, inner, None))
        last, options, columns = _sum, one_warp, SUM_COLUMNS
    grid = tokens, triton.cdiv(hidden, columns)
    sums = {"N": hidden, "COLUMNS": columns, "FACTOR": factor}
    return [*steps, launch(last, grid, options, **sums, **layer)]


def with_scratch(op: ExpertLayer, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The kernels' first nine parameters, from the definition's first five inputs."""
    x, ids, shares, *weights = inputs
    pairs, dtype = ids.numel(), op.torch_dtype
    shapes = (pairs, op.intermediate_size), (pairs, op.hidden_size), x.shape
    inner, results, out = (x.new_empty(shape, dtype=dtype) for shape in shapes)
    order = ids.new_empty(pairs + 2 * op.num_experts, dtype=torch.int32)
    return x, *weights, inner, results, out, ids, shares, order


def from_inputs(
    op: ExpertLayer, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    tensors = with_scratch(op, *inputs.values())
    return launches(op, config, gpu, tensors), (tensors[5],)
