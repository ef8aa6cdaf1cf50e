"""The shipped kernels under Triton's interpreter, against float64."""

import math
import random

import pytest
import torch

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.attention import gqa_decode, single_decode
from fib_apply.kernels.layers import rmsnorm
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.single_decode import SingleDecode
from fib_apply.ops.sizes import Case
from tests.attention import assert_output, attend
from tests.ops import exact
from tests.seeds import seeds
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

CPU = torch.device("cpu")
PARTIALS, COUNTERS = 4, 9  # among a decode launch's tensors
# Tiles of 16 tokens, so that short requests are split as long ones are on a GPU.
SMALL_TILES = {"tile_elements": 1024, "num_warps": 1, "programs_per_unit": 1, "min_tiles": 1}


def gpu(units=4, lanes=32):
    return Gpu("cpu", units, 0, lanes)


def decode_launches(op, lengths, units, **config):
    torch.manual_seed(0)
    inputs = op.inputs(Case(len(lengths), tuple(lengths)), CPU)
    config = SMALL_TILES | {"max_splits": 8, "launches": 1} | config
    return inputs, *gqa_decode.from_inputs(op, config, gpu(units), inputs)


def check_decode(op, lengths, inputs, steps, outputs):
    """Returns how many partial results were written for each head: 0 if nothing was split."""
    partials, counters = (steps[0].tensors[at] for at in (PARTIALS, COUNTERS))
    for tensor in (*outputs, partials):
        tensor.fill_(math.nan)
    for step in steps:
        step.run()
    output, lse = exact.decode(op, inputs, lengths)
    # Each probability is rounded to the dtype once, and so is the result.
    values = inputs | {"v_cache": inputs["v_cache"].abs()}
    bound = torch.finfo(op.torch_dtype).eps * exact.decode(op, values, lengths)[0]
    assert ((outputs[0].double() - output).abs() <= bound).all()
    torch.testing.assert_close(outputs[1].double(), lse, rtol=1e-5, atol=2e-5)
    assert not counters.any()
    return int(partials.isfinite().sum()) // (op.num_qo_heads * (op.head_dim + 1))


def poison_unused_slots(op, lengths, inputs):
    """A cache holds anything past the end of a request."""
    for request, length in enumerate(lengths):
        if filled := length % op.page_size:
            page = inputs["kv_indices"][inputs["kv_indptr"][request + 1] - 1]
            for cache in (inputs["k_cache"], inputs["v_cache"]):
                cache[page].movedim(op.layout.index("N"), 0)[filled:] = math.nan


def random_schedule(seed):
    """The seed takes the larger choices in turn, so that a few seeds meet each of them."""
    draw = random.Random(seed).choice
    group, page = (1, 4, 7, 20, 16)[seed % 5], (1, 16, 5, 64)[seed // 2 % 4]
    kv_heads = draw([1, 1, 2]) if group <= 16 else 1
    options = draw(["NHD", "HND"]), draw([-1, -1, -1, 0, 20, 47]), draw([0.0, 0.0, 1.5, 30.0])
    dim = (64, 128, 256)[seed % 3]
    op = GqaDecode(draw(["bfloat16", "float16"]), group * kv_heads, kv_heads, dim, page, *options)
    edges = [0, 1, page - 1, page, page + 1, 15, 16, 17, 33]
    lengths = [draw(edges) for _ in range(draw([0, 1, 2, 3]))]
    lengths.insert(draw(range(len(lengths) + 1)), draw(range(40, 130)))
    config = {"launches": 1 + seed % 2, "max_splits": draw([1, 2, 4, 8, 8])}
    config |= {"min_tiles": draw([1, 1, 2]), "xcds": draw([1, 2])}
    config["team"] = draw([0, 2, 4])
    return op, lengths, draw([1, 3, 4, 7, 12]), config


@pytest.mark.parametrize(
    ("op", "config"),
    [
        (GqaDecode("bfloat16", 12, 4, 64, 1), {"team": 2}),
        (GqaDecode("float16", 32, 2, 64, 5, "HND", 47, 1.5), {"launches": 2}),
        (GqaDecode("bfloat16", 3, 3, 64, 16), {}),
    ],
    ids=["groups of three", "full groups", "an odd number of heads"],
)
def test_a_program_attends_two_kv_heads(op, config):
    lengths = (70, 0, 7)
    inputs, steps, outputs = decode_launches(op, lengths, units=16, heads=2, **config)
    assert steps[0].constants["TOGETHER"] == 2 - op.num_kv_heads % 2
    poison_unused_slots(op, lengths, inputs)
    assert check_decode(op, lengths, inputs, steps, outputs)


@pytest.mark.parametrize("seed", seeds(8, 30, 150))
def test_a_random_decode_schedule(seed):
    op, lengths, units, config = random_schedule(seed)
    inputs, steps, outputs = decode_launches(op, lengths, units, **config)
    assert len(steps) == config["launches"]
    poison_unused_slots(op, lengths, inputs)
    check_decode(op, lengths, inputs, steps, outputs)


@pytest.mark.parametrize("launches", [1, 2])
def test_a_skewed_batch_shares_out_its_long_request(launches):
    op, lengths = GqaDecode("bfloat16", 2, 1, 64, 1), (1, 120, 0, 2)
    problem = decode_launches(op, lengths, units=8, launches=launches)
    assert check_decode(op, lengths, *problem) == 8


def test_more_splits_than_one_step_of_the_merge_holds():
    op, lengths = GqaDecode("float16", 16, 1, 64, 16), (80,)
    inputs, steps, outputs = decode_launches(op, lengths, units=5)
    assert check_decode(op, lengths, inputs, steps, outputs) > steps[0].constants["MERGE_STEP"]


@pytest.mark.slow
@pytest.mark.parametrize("team", [2, 4])
def test_teams_merge_first_and_leave_their_counters_at_zero(team):
    op, lengths = GqaDecode("bfloat16", 4, 2, 64, 1), (70, 3, 110)
    problem = decode_launches(op, lengths, units=24, team=team)
    for _ in range(2):
        assert check_decode(op, lengths, *problem) == 5 + 7


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_an_fp8_cache_takes_queries_far_outside_the_range_of_fp16(magnitude):
    op = GqaDecode("bfloat16", 2, 1, 64, 1, kv_dtype="float8_e4m3fn")
    torch.manual_seed(0)
    case = Case(1, (40,), scalars={"sm_scale": 0.125 / magnitude})
    inputs, config = op.inputs(case, CPU, magnitude), SMALL_TILES | {"max_splits": 2, "launches": 1}
    (step,), (output, _) = gqa_decode.from_inputs(op, config, gpu(), inputs)
    step.run()
    assert_output(output, exact.decode(op, inputs, case.lengths)[0])


@pytest.mark.slow
def test_a_long_request_is_found_past_the_first_128():
    op, lengths = GqaDecode("float16", 1, 1, 64, 1), (0,) * 129 + (40,)
    assert check_decode(op, lengths, *decode_launches(op, lengths, units=3)) == 3


@pytest.mark.parametrize("launches", [1, 2])
def test_one_launch_stays_right_as_lengths_change_as_under_a_graph(launches):
    op = GqaDecode("bfloat16", 2, 1, 64, 4)
    inputs, *launch = decode_launches(op, (40, 40), units=4, launches=launches)
    for lengths in [(75, 1), (0, 0), (3, 70)]:
        table = op.index_tensors(Case(2, lengths))
        for name in ("kv_indptr", "kv_last_page_len"):
            inputs[name].copy_(table[name])
        check_decode(op, lengths, inputs, *launch)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 50.0])
def test_any_scale_is_stable(scale):
    op, case = GqaDecode("bfloat16", 2, 1, 64, 1), Case(1, (40,), scalars={"sm_scale": scale})
    torch.manual_seed(0)
    inputs, config = op.inputs(case, CPU), SMALL_TILES | {"max_splits": 2, "launches": 1}
    check_decode(op, case.lengths, inputs, *gqa_decode.from_inputs(op, config, gpu(), inputs))


@pytest.mark.parametrize(("length", "window"), [(1, -1), (17, -1), (300, -1), (300, 40)])
def test_a_single_request_may_leave_splits_of_its_grid_unused(length, window):
    torch.manual_seed(0)
    op = SingleDecode("float16", 3, 1, 64, window_left=window, alibi=True)
    q, k, v, sm_scale = op.inputs(Case(1, (length,)), CPU).values()
    out, partials, lse = (torch.full(n, math.nan) for n in (q.shape, [op.scratch_floats], [3]))
    tensors = (q, k, v, out := out.half(), partials, lse)
    options = {"longest": 500, "sm_scale": sm_scale}
    for step in single_decode.launches(op, SMALL_TILES, gpu(24), tensors, **options):
        step.run()
    exact_output, exact_lse = attend(q, k, v, window=window, alibi=True)
    assert_output(out, exact_output)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("short", [PARTIALS, COUNTERS])
def test_scratch_that_is_too_small_is_declined(short):
    op = GqaDecode("bfloat16", 2, 2, 64, 1)
    _, (step,), _ = decode_launches(op, (40, 40), units=4)
    tensors = [tensor[:3] if at == short else tensor for at, tensor in enumerate(step.tensors)]
    with pytest.raises(Declined):
        gqa_decode.launches(op, step.config, gpu(), tensors, cache_strides=(0,) * 4, sm_scale=1)


@pytest.mark.parametrize("kind", [RMSNorm, FusedAddRMSNorm])
@pytest.mark.parametrize(
    ("rows", "width", "gap", "warps", "lanes"),
    [
        (1, 1, 0, 1, 32),
        (37, 64, 8, 4, 32),  # several rows to a program, and the last one short
        (3, 1001, 3, 4, 64),
        (2, 4096, 0, 4, 32),
        (2, 1500, 4, 1, 32),  # too long for the registers: read twice
    ],
)
def test_norms_in_place_on_views_of_a_wider_tensor(kind, rows, width, gap, warps, lanes):
    torch.manual_seed(0)
    for dtype, magnitude in [("float16", 300.0), ("bfloat16", 1e-3)]:
        op = kind(dtype, width, 1e-5)
        whole = (torch.randn(2, rows + 1, width + gap) * magnitude).to(op.torch_dtype)
        (x, residual), weight = whole[:, :rows, :width], torch.randn(width).to(op.torch_dtype)
        fused, expected = kind is FusedAddRMSNorm, whole.clone()
        normalised = exact.rmsnorm(x, weight, op.eps, residual if fused else None)
        if fused:
            expected[1, :rows, :width] += x
        config = {"num_warps": warps}
        for step in rmsnorm.launches(op, config, gpu(lanes=lanes), x, residual, weight, x):
            step.run()
        exact.assert_rounded(x, normalised)
        expected[0, :rows, :width] = x
        assert whole.equal(expected)
