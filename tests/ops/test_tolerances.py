"""An op's test inputs and tolerance let rounding through, and expose each usual mistake."""

import math
from dataclasses import replace

import pytest
import torch

from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.grouped_gemm import GroupedGemm
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.rope import ComputedRope
from fib_apply.ops.sizes import Case
from tests.ops import exact
from tests.ops.rejecting import each_dtype, rejected


@each_dtype
@pytest.mark.parametrize("kind", [RMSNorm, FusedAddRMSNorm])
@pytest.mark.parametrize(
    ("eps", "wrong"), [(1e-5, 1e-6), (1e-6, 1e-5), (1e-6, 0.0), (1e-6, 1.2e-6), (1e-8, 1e-6)]
)
def test_a_wrong_eps(dtype, kind, eps, wrong):
    assert rejected(kind(dtype, 128, eps), Case(1), kind(dtype, 128, wrong).reference)


def test_a_sum_of_squares_in_half_precision():
    def solve(inputs):
        x, weight = inputs.values()
        return (x * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + 1e-5) * weight,)

    assert rejected(RMSNorm("float16", 128, 1e-5), Case(1), solve)


@each_dtype
def test_a_norm_in_float64_or_rounded_before_its_weight_passes(dtype):
    op = RMSNorm(dtype, 4096, 1e-5)

    def as_llama_does(inputs):
        x, weight = inputs.values()
        return (exact.rmsnorm(x, torch.ones_like(weight), op.eps).to(x.dtype) * weight,)

    assert not rejected(op, Case(8), lambda inputs: [exact.rmsnorm(*inputs.values(), op.eps)])
    assert not rejected(op, Case(8), as_llama_does)


@each_dtype
@pytest.mark.parametrize("length", [2, 100, 2000])
def test_a_dropped_token(dtype, length):
    op = GqaDecode(dtype, 4, 2, 64, 16)

    def solve(inputs):
        return op.reference(inputs | {"kv_last_page_len": inputs["kv_last_page_len"] - 1})

    assert rejected(op, Case(1, (length,)), solve)


@each_dtype
@pytest.mark.parametrize(
    ("asked", "done"),
    [
        ({"soft_cap": 50.0}, {}),
        ({"soft_cap": 50.0}, {"soft_cap": 30.0}),
        ({"window_left": 63}, {}),
        ({"window_left": 63}, {"window_left": 64}),
        ({"window_left": 63, "soft_cap": 50.0}, {"window_left": 62, "soft_cap": 50.0}),
    ],
    ids=str,
)
def test_a_wrong_cap_or_window(dtype, asked, done):
    op = GqaDecode(dtype, 4, 2, 64, 16)
    assert rejected(replace(op, **asked), Case(1, (100,)), replace(op, **done).reference)


@each_dtype
def test_decode_in_float64_passes_and_a_wrong_scale_does_not(dtype):
    op, case = GqaDecode(dtype, 4, 2, 64, 16), Case(3, (300, 0, 1))
    assert not rejected(op, case, lambda inputs: exact.decode(op, inputs, case.lengths))
    assert rejected(op, case, lambda inputs: op.reference(inputs | {"sm_scale": 1 / 7.9}))


@pytest.mark.parametrize(
    ("got", "expected", "wrong"),
    [
        (5.001, 5.0, False),
        (5.0 * math.log(2), 5.0, True),
        (-math.inf, -math.inf, False),
        (0.0, -math.inf, True),
        (-math.inf, 5.0, True),
        (math.nan, 5.0, True),
        (math.nan, math.nan, True),
    ],
)
def test_an_lse(got, expected, wrong):
    op = GqaDecode("bfloat16", 4, 2, 64, 16)
    assert op.mismatches("lse", torch.tensor([got]), torch.tensor([expected])).item() == wrong


@each_dtype
def test_the_largest_cap_excuses_no_gross_error(dtype):
    op = GqaDecode(dtype, 4, 2, 64, 16, soft_cap=1024.0)
    assert rejected(op, Case(1, (100,)), lambda inputs: [op.reference(inputs)[0] * 1.2])


@pytest.mark.parametrize(("scale", "theta"), [(1e-6, 1e4), (1.0, 1e-6)])
def test_no_rope_constant_excuses_a_wrong_angle(scale, theta):
    op = ComputedRope("bfloat16", 1, 1, 64, 64, False, scale, theta)
    near_and_far, angles = torch.ones(2, 1, 64), torch.tensor([0.05, 0.8]).view(2, 1, 1)
    wrong = op.mismatches("q_out", near_and_far * (angles.cos() - angles.sin()), near_and_far)
    assert wrong.all()


def test_no_depth_of_a_grouped_product_excuses_a_gross_error():
    op, expected = GroupedGemm("float16", 8, 1 << 24), torch.ones(1, 8)
    assert op.mismatches("y", expected * 1.02, expected).all()
