"""The grouped product and the expert layer on awkward spreads, against float64."""

import random

import pytest
import torch

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.matmul import expert_layer, fused_experts, grouped_gemm, segment_tiles
from fib_apply.ops.expert_layer import ACTIVATIONS, ExpertLayer
from fib_apply.ops.fp8 import E4M3FN
from fib_apply.ops.fused_experts import SHUFFLED, UP_FIRST, FusedExperts
from fib_apply.ops.grouped_gemm import GroupedGemm
from fib_apply.ops.sizes import Case
from tests.ops import exact_experts as exact
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

CPU, GPU = torch.device("cpu"), Gpu("cpu", 4, 0, 32)
TILES = {"columns": 32, "rows": 32, "few": 16, "depth": 16, "few_depth": 32, "num_stages": 1}
LAYER_TILES = TILES | {"unsorted_pairs": 64, "fused_pairs": 0}


def solve(module, op, config, inputs):
    """With NaN in the output and in all scratch."""
    steps, (out,) = module.from_inputs(op, config, GPU, inputs)
    for tensor in (tensor for step in steps for tensor in step.tensors):
        if tensor.is_floating_point() and all(tensor is not x for x in inputs.values()):
            tensor.fill_(torch.nan)
    for step in steps:
        step.run()
    return out


@pytest.mark.parametrize(
    "indptr",
    [
        (0, 16, 33, 65, 98),
        (0, 0, 0, 0, 98),
        (0, 1, 2, 3, 98),
        (40, 40, 41, 50, 50),
        (0, 0, 0, 0, 0),
    ],
    ids=["at the edges of tiles", "all in one", "most tiles", "unused rows", "all empty"],
)
def test_one_grid_serves_any_segments(indptr):
    op = GroupedGemm("float16", 40, 40)
    inputs = op.inputs(Case(4, (98, 0, 0, 0)), CPU) | {"seg_indptr": torch.tensor(indptr)}
    expected = exact.grouped(inputs["x"], inputs["weights"].mT, indptr).nan_to_num(0)
    exact.assert_rounded_once(solve(grouped_gemm, op, TILES, inputs), expected)


def test_bounds_outside_the_rows_touch_nothing_there():
    op, whole = GroupedGemm("float16", 8, 8), torch.full((12, 8), 7.0).half()
    x, weights, _ = op.inputs(Case(2, (2, 2)), CPU).values()
    indptr = torch.tensor([-3, 1, 8])
    tensors = (x, weights, whole[4:8], indptr, indptr)
    grouped_gemm.launches(op, TILES, GPU, tensors, segments=2)[0].run()
    exact.assert_rounded_once(whole[4:8], exact.grouped(x, weights.mT, (0, 1, 4)))
    assert (whole[:4] == 7).all() and (whole[8:] == 7).all()


def test_the_grid_has_a_tile_for_the_worst_spread():
    draw = random.Random(0)
    for _ in range(2000):
        lengths = [draw.choice([0, 1, 1, 16, 17, 33, 70]) for _ in range(draw.randint(1, 6))]
        needed = sum(-(-length // 16) for length in lengths)
        assert needed <= segment_tiles.most_tiles(sum(lengths), len(lengths), 16)


def test_too_many_segments_are_declined():
    op = GroupedGemm("float16", 8, 8)
    with pytest.raises(Declined, match="segments"):
        grouped_gemm.from_inputs(op, TILES, GPU, op.inputs(Case(2049, (0,) * 2049), CPU))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.filterwarnings("error")
def test_an_activation_on_small_and_huge_gates(activation):
    torch.manual_seed(0)
    op = ExpertLayer("bfloat16", 3, 1, 40, 24, activation)
    inputs = op.inputs(Case(2), CPU)
    inputs["hidden_states"][1] *= 100
    got = solve(expert_layer, op, LAYER_TILES, inputs)
    exact.assert_layer(got, exact.layer(**inputs, activation=activation))


def test_a_crowded_routing_gives_the_same_bits_sorted_or_not(monkeypatch):
    """With more pairs than a tile, repeated choices, and ids that name no expert."""
    monkeypatch.setattr(expert_layer, "SORT_STEPS", (16, 16))
    torch.manual_seed(0)
    ids = torch.tensor([[2, 2, 2]] * 12 + [[0, -1, 2], [4, -1, 2**32], [3, 0, 2]])
    op = ExpertLayer("float16", 4, 3, 32, 16)
    inputs = op.inputs(Case(len(ids), pages=ids), CPU)
    got = [solve(expert_layer, op, LAYER_TILES | {"unsorted_pairs": n}, inputs) for n in (0, 64)]
    exact.assert_layer(got[0], exact.layer(**inputs))
    assert got[0].equal(got[1])


def test_down_and_the_sum_in_one_launch():
    """An id that names no expert leaves NaN in the scratch, beside the token's other choices."""
    torch.manual_seed(0)
    ids = torch.tensor([[2, 0, 2], [1, -1, 3]])
    op, config = ExpertLayer("bfloat16", 3, 3, 24, 40), LAYER_TILES | {"fused_pairs": 6}
    inputs = op.inputs(Case(2, pages=ids), CPU)
    assert len(expert_layer.from_inputs(op, config, GPU, inputs)[0]) == 2
    exact.assert_layer(solve(expert_layer, op, config, inputs), exact.layer(**inputs))


@pytest.mark.parametrize("units", [1, 5])
def test_few_programs_take_all_the_tiles_in_turn(units):
    op = ExpertLayer("bfloat16", 6, 2, 64, 32)
    inputs = op.inputs(Case(20, (6, 2) * 10), torch.device("cpu"))
    config = {"columns": 32, "rows": 16, "depth": 64, "num_warps": 1, "num_stages": 1}
    config |= {"unsorted_pairs": 0, "fused_pairs": 0, "per_unit": 1}
    steps, (got,) = expert_layer.from_inputs(op, config, Gpu("cpu", units, 0, 32), inputs)
    steps[0].tensors[4].fill_(torch.nan)
    for step in steps:
        step.run()
    assert steps[1].grid[0] == steps[2].grid[0] <= max(units, 2)
    assert not op.mismatches("output", got, op.reference(inputs)[0]).any()


@pytest.mark.parametrize(
    "options",
    [
        {"weights": UP_FIRST},
        {"fp8_dtype": E4M3FN},
        {"fp8_dtype": E4M3FN, "weights": SHUFFLED, "quantised": True},
    ],
    ids=str,
)
def test_a_busy_expert_takes_tall_tiles_beside_one_with_few_rows(options):
    """Gate and up have two blocks of scales each, and some choices name no expert."""
    torch.manual_seed(0)
    ids = torch.tensor([[0, 0]] * 33 + [[1, -1]] * 3)
    op = FusedExperts("bfloat16", 2, 2, 256, 256, **options)
    config = LAYER_TILES | {"columns": 128, "rows": 64, "depth": 128, "few_depth": 128}
    inputs = op.inputs(Case(len(ids), pages=ids), CPU)
    (expected,) = op.reference(inputs)
    assert not op.mismatches("output", solve(fused_experts, op, config, inputs), expected).any()


@pytest.mark.parametrize("fused_pairs", [0, 4])
def test_a_single_token_with_a_repeated_choice_and_one_that_names_no_expert(fused_pairs):
    torch.manual_seed(0)
    op = ExpertLayer("bfloat16", 3, 4, 24, 40)
    inputs = op.inputs(Case(1, pages=torch.tensor([[2, 3, 0, 2]])), CPU)
    got = solve(expert_layer, op, LAYER_TILES | {"fused_pairs": fused_pairs}, inputs)
    exact.assert_layer(got, exact.layer(**inputs))


def test_two_blocks_of_fp8_at_a_time_keep_their_own_scales():
    torch.manual_seed(0)
    op = FusedExperts("bfloat16", 2, 2, 384, 256, fp8_dtype=E4M3FN)
    inputs, config = op.inputs(Case(2), CPU), LAYER_TILES | {"columns": 128, "fp8_depth": 256}
    (expected,) = op.reference(inputs)
    assert not op.mismatches("output", solve(fused_experts, op, config, inputs), expected).any()
