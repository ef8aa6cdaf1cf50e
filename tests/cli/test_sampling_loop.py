"""Trace, `fib-apply run` and apply, for samplers on the CPU back end."""

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import Form
from fib_apply.bench import draws
from fib_apply.bench.checking import Mismatch
from fib_apply.cli import main
from fib_apply.data import TraceSet
from fib_apply.dispatch.candidate import Candidate
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import Case
from tests.builders.solutions import solution
from tests.dispatch.counting import counted
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

DRAW = "top_k_top_p_sampling_from_probs_v200_top_k_first_rows_top_k_seeded"
MASK = "top_k_mask_logits_v200"
TOP_K = """
import torch

def run(probs, top_k, seed, offset):
    values = probs * (probs >= probs.topk(top_k).values[:, -1:])
    generator = torch.Generator().manual_seed(hash((seed, offset)))
    return values.multinomial(1, generator=generator).view(-1).int()
"""


def application(flashinfer):
    logits = torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1)
    masked = flashinfer.top_k_mask_logits(logits, 100)
    token = flashinfer.top_k_top_p_sampling_from_probs(
        masked.softmax(-1), torch.tensor([4]), 0.75, generator=generator
    )
    assert token.item() in logits.topk(3).indices
    return masked, generator.get_state()


def test_the_whole_loop(flashinfer, dataset_path, monkeypatch, caplog):
    expected = application(flashinfer)
    with fib_apply.enable_tracing():
        torch.testing.assert_close(application(flashinfer), expected, rtol=0, atol=0)
    # The samplers that flashinfer's own top-k, top-p calls are not traced as well.
    workloads = TraceSet.from_path().workloads
    mask = next(name for name in workloads if name.startswith(MASK))
    assert set(workloads) == {DRAW, mask}
    assert workloads[DRAW][0].workload.inputs["top_p"].value == 0.75
    assert workloads[mask][0].workload.fib_apply["form"][1] == ["k128"]

    dataset = TraceSet.from_path()
    dataset.add_solution(solution("own", dataset.definitions[DRAW].reference, DRAW))
    assert main(["run", "--warmup-runs", "0", "--iterations", "1", "--num-trials", "1"]) == 0
    traces = TraceSet.from_path().traces
    statuses = {(t.solution, t.evaluation.status) for name in workloads for t in traces[name]}
    names = ("own", "fib_apply.token_draw", "fib_apply.row_filter")
    assert statuses == {(name, "PASSED") for name in names}

    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    for setting, hits in (("0", 1), ("1", 2)):
        monkeypatch.setenv("FIB_APPLY_SAMPLING", setting)
        with counted() as tally, fib_apply.enable_apply():
            torch.testing.assert_close(application(flashinfer), expected, rtol=0, atol=0)
        assert tally["hits"] == hits
    assert caplog.text.count("FIB_APPLY_SAMPLING=1") == 1


def test_dumping_the_inputs_leaves_the_generator_alone(flashinfer):
    expected = application(flashinfer)
    config = fib_apply.TracingConfig(input_dump_policy="dump_all", filter_policy="keep_all")
    with fib_apply.enable_tracing(tracing_config={DRAW: config}):
        torch.testing.assert_close(application(flashinfer), expected, rtol=0, atol=0)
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
    monkeypatch.setattr("fib_apply.adapters.sampling.TopK.increment", 1)
    with pytest.raises(Mismatch, match="generator in another state"):
        examine(TOP_K)
