"""Shipped kernels as functions of their definitions' inputs, and names as ops."""

import pytest
import torch

from fib_apply import hardware, ops
from fib_apply.candidates import by_name
from fib_apply.candidates.candidate import Candidate
from fib_apply.candidates.codegen import CallRecorder
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.naming import op_named
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import Case

DEVICE = hardware.torch_device(hardware.default_index())
FNUZ = GqaDecode("bfloat16", 8, 2, 128, 16, "HND", kv_dtype="float8_e4m3fnuz")
SAMPLES = [sample for kind in ops.kinds().values() for sample in kind.samples()]


def default_of(op, kernel=None):
    kernel = kernel or next(each for each in kernels().values() if each.serves(op))
    config = kernel.space(hardware.identify(hardware.default_index()).arch)[0]
    return Candidate(kernel.name, kernel.digest, config)


def ordered(op, inputs):
    return [inputs[name] for name in op.definition()["inputs"]]


def assert_right(op, inputs, got, expected):
    pairs = zip(*(op.comparable(inputs, each) for each in (got, expected)), strict=True)
    for name, (ours, theirs) in zip(op.definition()["outputs"], pairs, strict=True):
        assert ours.shape == theirs.shape and not op.mismatches(name, ours, theirs).any(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", kernels())
def test_a_kernel_that_was_bound_to_one_call_computes_another(name, monkeypatch):
    kernel = kernels()[name]
    served = [each for each in SAMPLES if kernel.serves(each[0])]
    op, case = min(served, key=lambda each: each[1].rows + sum(each[1].lengths))
    candidate = default_of(op, kernel)
    function = by_name.function_of(candidate, op, ordered(op, op.inputs(case, DEVICE)))
    monkeypatch.setattr(kernel.module, "from_inputs", None)
    inputs = op.inputs(case, DEVICE)
    before = {n: x.clone() for n, x in inputs.items() if torch.is_tensor(x)}
    expected = op.reference(inputs)
    got = function(*ordered(op, inputs))
    assert_right(op, inputs, got, expected)
    changed = {n for n, x in before.items() if not inputs[n].float().equal(x.float())}
    assert changed == ({"k_cache", "v_cache"} if op.op_type == "page_append" else set())


def test_scalars_destinations_and_a_tensor_passed_twice():
    op = GqaDecode("bfloat16", 2, 1, 64, 1)
    inputs = op.inputs(Case(1, (5,)), DEVICE)
    twice = {**inputs, "v_cache": inputs["k_cache"]}
    function = by_name.function_of(default_of(op), op, ordered(op, twice))
    inputs["sm_scale"] = 0.7
    expected = op.reference(inputs)
    out = [torch.empty_like(each) for each in expected]
    got = function(*ordered(op, inputs), out=out)
    assert got[0] is out[0]
    assert_right(op, inputs, got, expected)


def test_a_draw_follows_its_seed():
    op = Draw("float32", "top_k_sampling_from_probs", 100)
    inputs = op.inputs(Case(4, scalars={"spread": 0.1}), DEVICE)
    function = by_name.function_of(default_of(op), op, ordered(op, inputs))
    draws = [function(*ordered(op, inputs | {"seed": n}))[0].tolist() for n in (1, 1 << 50, 1)]
    assert draws[0] == draws[2] != draws[1]


def test_a_recording_repeats_what_is_needed_and_refuses_what_it_cannot():
    x = torch.tensor([3, 1, 2])
    with CallRecorder({"x": x}) as recorded:
        x.flip(0)
        scratch = x.new_zeros(4)
        scratch[1:] = x.sort()[0]
        result = scratch.add_(1).cumsum(0)
        with pytest.raises(TypeError, match="on the host"):
            int(x.max())
    lines = recorded.lines([result], [])
    scope = recorded.scope | {"x": torch.tensor([9, 0, 4])}
    exec("\n".join(lines), scope)
    assert scope[recorded.source(result)].tolist() == [1, 2, 7, 17]
    assert torch.Tensor.flip not in recorded.scope.values()


@pytest.mark.parametrize("op", dict.fromkeys(op for op, _ in SAMPLES), ids=lambda op: op.name)
def test_a_samples_name_stands_for_it_alone(op):
    assert op_named(op.name) == op


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("rmsnorm_h4096", RMSNorm("bfloat16", 4096, 1e-5)),
        ("rmsnorm_h896", RMSNorm("bfloat16", 896, 1e-6)),
        ("rmsnorm_h896_eps3e-05_fp16", RMSNorm("float16", 896, 3e-5)),
        (
            "gqa_paged_decode_h28_kv4_d128_ps32_window9",
            GqaDecode("bfloat16", 28, 4, 128, 32, window_left=9),
        ),
        (FNUZ.name, FNUZ),
        ("rmsnorm_h896_mine", None),
        ("scale_w4", None),
        ("", None),
    ],
)
def test_any_sizes_can_be_named(name, op):
    assert op_named(name) == op
