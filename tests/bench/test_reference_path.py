"""Definitions that no adapter computes are measured against their reference."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fib_apply.data import TraceSet, read_definitions
from fib_apply.log import logger
from tests.bench import datasets
from tests.bench.datasets import RIGHT_GEMM, RIGHT_NORM, add_workload, definition, statuses

MLA, PREFILL = "mla_paged_decode_h16_ckv512_kpe64_ps1", "gqa_ragged_prefill_causal_h32_kv8_d128"
# As a kernel would: scores in float32, and probabilities rounded to bf16 before they are summed.
ATTEND = """
def attend(scores, values):
    top = scores.amax(-1, keepdim=True) * SHIFT
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    return weights.bfloat16().float() @ values.float() / total, (top + total.log())[..., 0] * BASE
"""
MLA_DECODE = """
def run(q, q_pe, ckv, kpe, indptr, indices, scale, output, lse):
    for row, (start, end) in enumerate(zip(indptr.tolist(), indptr[1:].tolist())):
        pages = indices[start:end].long()
        if start == end:
            EMPTY
            continue
        keys = torch.cat([ckv[pages, 0], kpe[pages, 0]], -1).float()
        scores = torch.cat([q[row], q_pe[row]], -1).float() @ keys.T * scale
        output[row], lse[row] = attend(scores, ckv[pages, 0])
"""
CAUSAL_PREFILL = """
def run(q, k, v, qo_indptr, kv_indptr, scale):
    q = (q * scale).float()  # rounds q once more, as many kernels do
    k, v = (each.repeat_interleave(4, 1).transpose(0, 1).float() for each in (k, v))
    mask = torch.full((len(q), k.shape[1]), -torch.inf).triu(k.shape[1] - len(q) + 1)
    output, lse = attend(q.transpose(0, 1) @ k.mT + mask, v)
    return output.transpose(0, 1).bfloat16(), lse.T
"""
EXPERTS = """
import torch

def run(logits, hidden, up, down):
    weights, chosen = logits.softmax(-1).topk(2)
    gate, value = torch.einsum("th,teih->tei", hidden.float(), up[chosen].float()).chunk(2, -1)
    inner = (torch.nn.functional.silu(gate) * value)  # ROUNDED
    return torch.einsum("tei,tehi,te->th", inner, down[chosen].float(), weights).bfloat16()
"""
TO_FP8 = "; s = inner.abs().amax(-1, True) / 448; inner = (inner / s).to(up.dtype).float() * s"
MOE = definition(
    "moe_fp8",
    "moe",
    {"T": None, "E": 4, "H": 128, "I": 64, "U": 128},
    {
        "logits": "float32 T E",
        "hidden": "float8_e4m3fn T H",
        "up": "float8_e4m3fn E U H",
        "down": "float8_e4m3fn E H I",
    },
    {"output": "bfloat16 T H"},
    EXPERTS,
)
FUSED = definition(
    "fused_add_rmsnorm_h64_fp32",
    "rmsnorm",
    {"B": None, "H": 64},
    {"hidden_states": "float32 B H", "residual": "float32 B H", "weight": "float32 H"},
    {"output": "float32 B H"},
    f"import torch\n{RIGHT_NORM}\ndef run(hidden_states, residual, weight):\n"
    "    return right(hidden_states + residual, weight)",
)
ODD_EPS = datasets.norm().model_copy(
    update={
        "name": "norm_of_another_eps",
        "fib_apply": None,
        "reference": f"import torch\n{RIGHT_NORM.replace('1e-6', '1e-4')}\n"
        "def run(x, w): return right(x, w)",
    }
)
PLAIN = {"plain": "def run(x, w): return right(x, w)"}
BROKEN = {
    "dies_at_4": "import os\ndef run(A, B):\n    return A @ B.T if len(A) < 4 else os._exit(7)",
    "changes_an_input": "def run(A, B):\n    return A.mul_(2) @ B.T / 2",
    "wants_squares": "def run(A, B):\n    assert len(A) in (1, 4)\n    return A @ B.T",
    "gives_nan": "def run(A, B):\n    return (A @ B.T).log()",
    "is_random": "import torch\ndef run(A, B):\n    return torch.randn_like(A @ B.T)",
}

pytestmark = pytest.mark.slow


def attention(
    source, shift=1, base=1.4426950408889634, empty="lse[row] = -torch.inf; output[row] = 0"
):
    return f"SHIFT, BASE = {shift}, {base}\n{ATTEND}{source.replace('EMPTY', empty)}"


def indices(**lists):
    return {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}


@pytest.fixture(scope="module")
def public(corpus, tmp_path_factory):
    dataset, definitions = datasets.fresh(tmp_path_factory), read_definitions(corpus / "public")
    solutions = {
        "right": attention(MLA_DECODE),
        "natural_log": attention(MLA_DECODE, base=1),
        "overflows": attention(MLA_DECODE, shift=0),
        "skips_empty_requests": attention(MLA_DECODE, empty="lse[row] = -torch.inf"),
        "spoils_the_table": attention(MLA_DECODE) + "    indices[0] = 0",
    }
    datasets.add(dataset, datasets.unadapted(definitions[MLA]), [], solutions)
    axes = {"batch_size": 3, "num_pages": 50, "len_indptr": 4, "num_kv_indices": 40}
    table = indices(kv_indptr=[0, 33, 33, 40], kv_indices=range(49, 9, -1))
    add_workload(dataset, MLA, "whole", axes, table, sm_scale=0.135)
    solutions = {"right": attention(CAUSAL_PREFILL)}
    datasets.add(dataset, datasets.unadapted(definitions[PREFILL]), [], solutions)
    axes = {"total_q": 20, "total_kv": 30, "len_indptr": 2}
    table = indices(qo_indptr=[0, 20], kv_indptr=[0, 30])
    add_workload(dataset, PREFILL, "whole", axes, table, sm_scale=128**-0.5)
    return datasets.measure(dataset)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("natural_log", "of lse differ"),
        ("overflows", "a NaN"),
        ("skips_empty_requests", "of output differ"),
        ("spoils_the_table", "overwrote kv_indices"),
    ],
)
def test_wrong_attention_is_refused(public, name, reason):
    (found,) = public[f"{MLA}.{name}"]
    assert found.status == "INCORRECT_NUMERICAL" and reason in found.log


@pytest.mark.parametrize("name", [MLA, PREFILL])
def test_attention_with_a_kernels_rounding_passes_and_so_does_minus_infinity(public, name):
    (found,) = public[f"{name}.right"]
    assert found.status == "PASSED", found.log
    assert 0 < found.correctness.max_absolute_error < 0.1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    dataset = datasets.fresh(tmp_path_factory)
    experts = {
        "requantises": EXPERTS.replace("  # ROUNDED", TO_FP8),
        "swaps_gate_and_value": EXPERTS.replace("gate, value =", "value, gate ="),
    }
    datasets.add(dataset, MOE, [16], experts)
    in_place = "def run(x, r, w): r += x; return x.copy_(right(r, w))"
    datasets.add(dataset, FUSED, [3], {"in_place": in_place}, RIGHT_NORM)
    calls = "import flashinfer\ndef run(x, w): return flashinfer.rmsnorm(x, w, {})"
    sources = {"calls_flashinfer": calls.format(1e-4), "usual_eps": calls.format(1e-6)}
    datasets.add(dataset, ODD_EPS, [3], sources)
    for name, reference in BROKEN.items():
        broken = datasets.gemm(name=name, reference=reference)
        datasets.add(dataset, broken, [1, 4], PLAIN, RIGHT_GEMM)

    stored = datasets.gemm(name="stored")
    remembers = "kept = []\ndef run(x, w): kept.append(right(x, w)); return kept[0].clone()"
    sources = PLAIN | {"remembers": remembers, "unbuildable": "import absent_library"}
    datasets.add(dataset, stored, [], sources, RIGHT_GEMM)
    tensors = {"A": torch.randn(2, 64).bfloat16(), "B": torch.randn(48, 64).bfloat16()}
    add_workload(dataset, "stored", "absent", {"M": 2}, tensors).unlink()
    add_workload(dataset, "stored", "whole", {"M": 2}, tensors)
    add_workload(dataset, "stored", "misshapen", {"M": 3}, tensors)

    with mock.patch.object(logger, "warning") as warning:
        found = datasets.measure(dataset)
    notes = "\n".join(text % tuple(values) for (text, *values), _ in warning.call_args_list)
    return SimpleNamespace(found=found, notes=notes, root=dataset.root)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("moe_fp8.requantises", ["PASSED"]),
        ("moe_fp8.swaps_gate_and_value", ["INCORRECT_NUMERICAL"]),
        ("norm_of_another_eps.calls_flashinfer", ["PASSED"]),
        ("norm_of_another_eps.usual_eps", ["INCORRECT_NUMERICAL"]),
        ("wants_squares.plain", ["PASSED"] * 2),
        ("stored.plain", ["PASSED"]),
        ("stored.remembers", ["INCORRECT_NUMERICAL"]),
        ("stored.unbuildable", ["COMPILE_ERROR"] * 2),
    ],
)
def test_each_solution_gets_its_verdict(run, name, expected):
    assert statuses(run.found[name]) == expected, run.found[name][0].log


def test_a_solution_may_overwrite_what_flashinfers_op_does(run):
    (found,) = run.found[f"{FUSED.name}.in_place"]
    assert found.status == "PASSED"
    assert found.fib_apply["overwrites"] == ["hidden_states", "residual"]


def test_a_workload_without_a_fitting_blob_is_reported_as_not_runnable(run):
    assert "1 of 3 workloads of stored are skipped" in run.notes
    assert "not runnable (blob blob/workloads/gemm/stored/stored_absent" in run.notes
    assert "{'M': 3} is not runnable" in run.notes and "[2, 64]" in run.notes


def test_a_references_fault_is_not_blamed_on_the_solution(run):
    assert statuses(run.found["dies_at_4.plain"]) == ["PASSED"]
    assert not {"gives_nan.plain", "is_random.plain"} & set(run.found)
    for reason in ("exit status 7", "the reference gives NaN", "another C each time"):
        assert reason in run.notes


def test_a_side_effect_that_is_no_output_keeps_a_solution_from_apply(run):
    for found in run.found["changes_an_input.plain"]:
        assert found.status == "PASSED" and "definition" not in found.fib_apply
    assert "the reference also changes A" in run.notes


def test_the_evidence_has_the_reference_in_the_place_of_stock(run):
    traces = TraceSet.from_path(run.root).traces["stored"]
    (trace,) = (each for each in traces if each.is_successful())
    evidence, performance = trace.evaluation.fib_apply, trace.evaluation.performance
    assert (trace.workload.uuid, trace.workload.axes) == ("whole", {"M": 2})
    assert evidence["form"] == ["apply", [], "reference"]
    assert evidence["op"] == {"definition": evidence["definition"]}
    stock, ours = evidence["device"]["stock"], evidence["device"]["ours"]
    assert performance.reference_latency_ms == pytest.approx(stock / 1e3, rel=1e-3)
    assert performance.speedup_factor == pytest.approx(stock / ours, rel=1e-3)
    assert "flashinfer" not in trace.evaluation.environment.libs
