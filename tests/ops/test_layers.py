"""The ops around attention: their references, and what their inputs and tolerances expose."""

from dataclasses import replace

import pytest
import torch

from fib_apply.ops import activation, rope
from fib_apply.ops.activation import GeluAndMul, GeluTanhAndMul, SiluAndMul
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.layernorm import LayerNorm
from fib_apply.ops.rmsnorm import GemmaRMSNorm, RMSNorm
from fib_apply.ops.rope import CachedRope, ComputedRope, Llama31RaggedRope, Llama31Rope, RaggedRope
from fib_apply.ops.sizes import Case
from tests.ops import exact
from tests.ops.rejecting import each_dtype, rejected

CPU = torch.device("cpu")
HEADS = ("bfloat16", 2, 1, 64, 64, False)
LLAMA = Llama31Rope(*HEADS, 8.0, 5e5)


@each_dtype
@pytest.mark.parametrize("kind", activation.OPS)
def test_activations_agree_with_torchs(kind, dtype):
    op = kind(dtype, 4096)
    assert not rejected(op, Case(8), lambda inputs: [exact.activation(op.kind, inputs["input"])])


@each_dtype
@pytest.mark.parametrize(("error", "fails"), [(2**-11, False), (-(2**-11), False), (2**-6, True)])
def test_a_tanh_may_be_as_wrong_as_nvidias_instruction(dtype, error, fails):
    def solve(inputs):
        gate, up = inputs["input"].double().chunk(2, -1)
        tanh = torch.tanh(0.7978845608028654 * (gate + 0.044715 * gate**3))
        tanh = torch.where(tanh.float().abs() == 1, tanh, tanh * (1 + error))
        return [(gate * (1 + tanh) / 2 * up).to(inputs["input"].dtype)]

    assert rejected(GeluTanhAndMul(dtype, 4096), Case(8), solve) == fails


def positions_of(inputs):
    if "positions" in inputs:
        return inputs["positions"]
    requests = zip(inputs["offsets"], inputs["indptr"].diff(), strict=True)
    return torch.cat([offset + torch.arange(length) for offset, length in requests])


@each_dtype
@pytest.mark.parametrize("rows", [1, 2, 300])
@pytest.mark.parametrize("kind", rope.OPS[1:])
def test_rope_agrees_with_complex_numbers(kind, rows, dtype):
    op = kind(dtype, 2, 1, 64, 48, rows == 2, 4.0, 5e5)
    inputs, options = op.inputs(Case(rows), CPU), op.options
    del options["interleave"]
    angles = positions_of(inputs)[:, None] * exact.rope_frequencies(**options)
    for name, result in zip("qk", op.reference(inputs), strict=True):
        exact.assert_rounded(result, exact.rope(inputs[name], angles, op.interleave), atol=2e-6)


@each_dtype
@pytest.mark.parametrize("op", [LLAMA, RaggedRope(*HEADS, 0.5, 1e4)], ids=lambda op: op.kind)
def test_angles_in_float32_pass_at_far_positions(op, dtype):
    op = replace(op, dtype=dtype, head_dim=128, rotary_dim=96)

    def solve(inputs):
        powers = torch.arange(0, 96, 2) / 96 * torch.tensor(1 / op.rope_theta).log2()
        kept = (powers.exp2() * op.ramp[0] + op.ramp[1]).clamp(0, 1)
        frequencies = powers.exp2() * (kept + (1 - kept) / op.rope_scale)
        turns = positions_of(inputs)[:, None] * frequencies * (0.5 / torch.pi)
        assert turns.max() > 20000
        return [exact.rope(inputs[name], turns.double() * 2 * torch.pi, False) for name in "qk"]

    assert not rejected(op, Case(70), solve)


@pytest.mark.parametrize(
    ("asked", "done"),
    [
        (GemmaRMSNorm("bfloat16", 128, 1e-6), RMSNorm("bfloat16", 128, 1e-6)),
        (LayerNorm("bfloat16", 128, 1e-6), LayerNorm("bfloat16", 128, 1.2e-6)),
        (SiluAndMul("bfloat16", 64), GeluAndMul("bfloat16", 64)),
        (GeluAndMul("bfloat16", 64), GeluTanhAndMul("bfloat16", 64)),
        (GeluTanhAndMul("bfloat16", 64), SiluAndMul("bfloat16", 64)),
        (CachedRope(*HEADS), replace(CachedRope(*HEADS), interleave=True)),
        (ComputedRope(*HEADS, 8.0, 5e5), LLAMA),
        (LLAMA, replace(LLAMA, rotary_dim=48)),
        (LLAMA, replace(LLAMA, rope_theta=5.001e5)),
        (LLAMA, replace(LLAMA, rope_scale=8.01)),
        (LLAMA, replace(LLAMA, low_freq_factor=1.01)),
        (LLAMA, replace(LLAMA, high_freq_factor=4.01)),
        (LLAMA, replace(LLAMA, old_context_len=8200.0)),
    ],
    ids=lambda op: op.name,
)
def test_other_maths_is_rejected_and_has_another_name(asked, done):
    assert rejected(asked, Case(8), done.reference)
    assert asked.name != done.name


@pytest.mark.parametrize(
    ("op", "name", "spoil"),
    [
        (LLAMA, "positions", lambda positions: positions + 1),
        (LLAMA, "positions", lambda positions: positions.short()),
        (Llama31RaggedRope(*HEADS, 8.0, 5e5), "offsets", torch.zeros_like),
        (CachedRope(*HEADS), "cos_sin_cache", lambda cache: cache.bfloat16().float()),
        (AppendPagedKV("bfloat16", 2, 64, 16), "positions", lambda positions: positions // 16 * 16),
        (AppendPagedKV("bfloat16", 2, 64, 16), "kv_indices", lambda pages: pages.sort().values),
    ],
    ids=["one late", "16 bits", "no offsets", "rounded cache", "first slot", "no page table"],
)
def test_a_misread_input_is_rejected(op, name, spoil):
    assert rejected(op, Case(8), lambda inputs: op.reference(inputs | {name: spoil(inputs[name])}))


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("rows", [1, 5, 64, 65, 1025])
def test_each_appended_token_has_a_slot_of_its_own_in_its_request(rows, page_size):
    op = AppendPagedKV("bfloat16", 1, 8, page_size)
    requests, positions, indices, indptr = op.index_tensors(Case(rows)).values()
    entries = indptr[requests] + positions // page_size
    assert (entries < indptr[requests + 1]).all()
    assert len((indices[entries] * page_size + positions % page_size).unique()) == rows
