"""Tracing leaves a sampler's draws alone, and `run` tells a faulty sampler from an exact one."""

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import Form
from fib_apply.bench.checks.judging import Mismatch
from fib_apply.bench.harness import draws
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import TraceSet
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import Case
from tests.builders.solutions import solution
from tests.loop.applications import DRAW, MASK, sampling
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

TOP_K = """
import torch

def run(probs, top_k, seed, offset):
    values = probs * (probs >= probs.topk(top_k).values[:, -1:])
    generator = torch.Generator().manual_seed(hash((seed, offset)))
    return values.multinomial(1, generator=generator).view(-1).int()
"""


def test_a_draw_is_traced_once_and_not_applied_unasked(flashinfer, caplog):
    expected = sampling()
    with fib_apply.enable_tracing(), fib_apply.enable_apply():
        torch.testing.assert_close(sampling(), expected, rtol=0, atol=0)
    assert [name for name in TraceSet.from_path().workloads if MASK not in name] == [DRAW]
    assert "Set FIB_APPLY_SAMPLING=1" in caplog.text


def test_dumping_the_inputs_leaves_the_generator_alone(flashinfer):
    expected = sampling()
    config = fib_apply.TracingConfig(input_dump_policy="dump_all", filter_policy="keep_all")
    with fib_apply.enable_tracing(tracing_config={DRAW: config}):
        torch.testing.assert_close(sampling(), expected, rtol=0, atol=0)
    assert TraceSet.from_path().workloads[DRAW][0].workload.inputs["probs"].type == "safetensors"


@pytest.fixture
def examine(flashinfer, monkeypatch):
    monkeypatch.setattr(draws, "INTERPRETED_ROWS", 32)
    monkeypatch.setattr(draws, "INTERPRETED_CALLS", 128)
    op = Draw("float32", "top_k_sampling_from_probs", 100)

    def examine(source):
        written = solution("own", source, op.name)
        candidate = Candidate(written.name, written.digest, {}, written)
        case = Case(1, scalars={"top_k": 5, "spread": 1})
        draws.examine(op, Form(op.function, (), ""), case, candidate)

    return examine


def test_an_exact_sampler_passes(examine):
    examine(TOP_K)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("topk(top_k)", "topk(top_k + 1)", "excluded tokens"),
        ("topk(top_k)", "topk(top_k - 1)", "came up in"),
        ("values.multinomial", "values.square().multinomial", "came up in"),
        ("hash((seed, offset))", "seed", "came up in"),
        (", generator=generator", "", "other tokens from the same seed"),
    ],
)
def test_a_faulty_sampler_is_caught(examine, right, wrong, fault):
    with pytest.raises(Mismatch, match=fault):
        examine(TOP_K.replace(right, wrong))


def test_another_advance_of_the_generator_is_caught(examine, monkeypatch):
    monkeypatch.setattr("fib_apply.adapters.flashinfer.sampling.TopK.increment", 1)
    with pytest.raises(Mismatch, match="generator in another state"):
        examine(TOP_K)
