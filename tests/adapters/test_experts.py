"""Expert layers against float64. No host's own kernel runs on a CPU, so all are stand-ins."""

import importlib
import sys

import pytest
import torch
from server_maths import experts, shuffle

from fib_apply.adapters.base import adapters
from fib_apply.bench.harness.through_adapter import site_of
from fib_apply.ops import fp8
from fib_apply.ops.fused_experts import SHUFFLED, UP_FIRST, FusedExperts
from fib_apply.ops.sizes import Case
from tests.adapters.shared import expecting
from tests.servers.conftest import is_real
from tests.substitution import DEVICE, assert_declined, substituting

VLLM, SGLANG, AITER = "vllm_triton_experts", "sglang_fused_experts", "aiter_fused_moe"
FLASHINFER = "cutlass_fused_moe"
FP8 = fp8.E4M3FNUZ if torch.version.hip else fp8.E4M3FN

pytestmark = pytest.mark.usefixtures("flashinfer")


def call_of(name, kind="", tokens=2, change=lambda values: None, **fields):
    """The host's function, its arguments, where its result is, and what that should be."""
    adapter, sizes = adapters()[name], (128, 128) if kind else (64, 32)
    fields |= {"weights": adapter.layout, "quantised": adapter.quantised and bool(kind)}
    op = FusedExperts("bfloat16", 3, 2, *sizes, fp8_dtype=kind, **fields)
    values = op.inputs(Case(tokens), torch.device(DEVICE))
    values = {name: fp8.as_stored(each) for name, each in values.items()}
    x, ids, shares, w1, w2, *scales = values.values()
    ids[0, 0] = -1
    maths = op.torch_dtype, op.activation, scales[:2] or (None, None), *scales[2:]
    expected = experts(x, w1, w2, shares * op.factor, ids, *maths)
    if op.weights == SHUFFLED:
        values |= {"gate_up_weights": shuffle(w1), "down_weights": shuffle(w2)}
    if op.weights == UP_FIRST:
        for key in values.keys() & {"gate_up_weights", "gate_up_scale"}:
            values[key] = torch.cat(values[key].chunk(2, 1)[::-1], 1)
    change(values)
    form = adapter.usual_forms()[0]
    function = site_of(form).wrapper
    setup = adapter.setup(op, form, Case(tokens), values, lambda _: 1)
    return function, *setup.calls[0], setup.results, expected


def pad(values):
    """As vLLM does on ROCm."""
    for name in ("gate_up_weights", "down_weights"):
        *outer, terms = (weights := values[name]).shape
        values[name] = weights.new_empty(*outer, terms + 32)[..., :terms].copy_(weights)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        (VLLM, "", {"change": pad, "tokens": 9}),
        (VLLM, FP8, {"change": pad}),
        (SGLANG, "", {"activation": "gelu", "factor": 2.5}),
        (SGLANG, FP8, {"tokens": 3, "factor": 2.5}),
        (AITER, "", {"tokens": 3}),
        (AITER, FP8, {}),
        ("minisgl_fused_experts", "", {"activation": "gelu"}),
        (FLASHINFER, "", {}),
        (FLASHINFER, FP8, {}),
    ],
)
def test_a_layer(name, kind, options):
    function, arguments, keywords, results, expected = call_of(name, kind, **options)
    with expecting(hits=1):
        got = results(function(*arguments, **keywords))["output"]
    assert got.dtype == expected.dtype
    # The two round to 16 bits in different places. In fp8, a few activations then differ by a step.
    error = (got - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    assert error.max() < (2**-4 if kind else 2**-6)


def test_calls_that_are_timed_take_other_experts_in_turn():
    op, adapter = FusedExperts("bfloat16", 4, 2, 64, 32), adapters()[SGLANG]
    form, inputs = adapter.usual_forms()[0], op.inputs(Case(1), torch.device(DEVICE))
    site = site_of(form)
    calls = adapter.setup(op, form, Case(1), inputs, lambda _: 24).calls
    assert sorted(torch.cat([arguments[4][0] for arguments, _ in calls]).tolist()) == [0, 1, 2, 3]
    with expecting(hits=2):
        for arguments, keywords in calls:
            site.wrapper(*arguments, **keywords)


def test_flashinfers_result_comes_first_in_a_list():
    function, arguments, keywords, *_ = call_of(FLASHINFER)
    theirs = function(*arguments, **keywords)
    with substituting():
        ours = function(*arguments, **keywords)
    assert len(ours) == len(theirs) and ours[0] is theirs[0] is keywords["output"]


def at(position, change):
    return lambda arguments, _: arguments.__setitem__(position, change(arguments[position]))


def given(**options):
    return lambda _, keywords: keywords.update(options)


def mxfp4(arguments, keywords):
    keywords["quant_type"] = importlib.import_module("aiter.fused_moe").QuantType.per_1x32


DECLINED = {
    "the experts are spread over ranks": (VLLM, at(9, lambda _: torch.arange(3, device=DEVICE))),
    "the activation is swigluoai": (VLLM, at(7, lambda usual: type(usual)("swigluoai"))),
    "the sum is deferred": (VLLM, lambda x, _: setattr(x[0], "defer_finalize", True)),
    "topk_ids has an unexpected dtype": (SGLANG, at(4, torch.Tensor.long)),
    "a new result may have to lie in memory that ranks share": (SGLANG, given(inplace=False)),
    "swiglu_limit was given": (AITER, given(swiglu_limit=7.0)),
    "the weights are MXFP4, or MXFP8": (AITER, mxfp4),
    "the weights are not marked as shuffled": (AITER, at(2, torch.clone)),
    "the weights are MXFP4, or integers": (FLASHINFER, at(4, lambda w: w.view(torch.int64))),
    "ep_size was given": (FLASHINFER, given(ep_size=2)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_is_declined(reason):
    name, change = DECLINED[reason]

    def scenario():
        function, arguments, keywords, results, _ = call_of(name)
        change(arguments := [*arguments], keywords)
        return results(function(*arguments, **keywords))

    assert_declined(scenario, reason)


@pytest.mark.skipif(is_real("sglang"), reason="its own settings cannot be assigned")
def test_sglang_stays_deterministic_if_asked(monkeypatch):
    function, arguments, keywords, *_ = call_of(SGLANG)
    settings = sys.modules["sglang.srt.runtime_context"].get_exec().deterministic
    monkeypatch.setattr(settings, "enable_deterministic_inference", True)
    with substituting() as tally:
        function(*arguments, **keywords)
    assert tally.declined == {"deterministic inference is on": 1}
