"""Every family of calls is traced into one dataset, measured by one `run`, and then substituted."""

import functools

import pytest
import torch

from fib_apply import Benchmark, BenchmarkConfig, TraceSet, apply, enable_apply, enable_tracing
from fib_apply.cli import main
from tests.adapters.shared import from_source
from tests.builders.solutions import solution
from tests.cli.commands import output
from tests.dispatch.counting import counted
from tests.loop import applications as apps
from tests.loop.applications import DRAW, MASK
from tests.records import ones, store
from tests.substitution import DEVICE, normal, substituting
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("flashinfer"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

APPEND, ROPE = "append_paged_kv_cache_kv1_d64_ps4_hnd", "rope_with_cos_sin_cache_h2_kv1_d64_rd32"
LLAMA = "llama31_rope_h2_kv1_d64_theta500000.0_scale8.0"
MLA_PREFILL = "mla_paged_prefill_causal_h16_ckv512_kpe64_ps4"
GROUPED, EXPERTS = "grouped_gemm_n32_k64", "expert_layer_e3_top2_h64_i32"
# Each definition that is traced, and the shipped kernel for it.
KERNELS = {
    "mla_paged_decode_h16_ckv512_kpe64_ps4": "mla",
    "mla_paged_decode_h16_ckv512_kpe64_ps1": "mla",
    MLA_PREFILL: "mla",
    "merge_state_h6_d128": "merge",
    "merge_states_h6_d128_n2": "merge",
    "gqa_block_sparse_h2_kv1_d128_ps8_r16": "prefill",
    "gqa_paged_prefill_causal_h2_kv1_d128_ps1": "prefill",
    "gqa_ragged_prefill_causal_h2_kv1_d128": "prefill",
    "gqa_single_prefill_causal_h2_kv1_d128": "prefill",
    EXPERTS: "expert_layer",
}
if DEVICE == "cpu":
    KERNELS |= {
        "rmsnorm_h64": "rmsnorm",
        "gemma_fused_add_rmsnorm_h256": "rmsnorm",
        "layernorm_h256": "layernorm",
        "gelu_tanh_and_mul_i128": "activation",
        ROPE: "rope",
        LLAMA: "rope",
        APPEND: "append",
        GROUPED: "grouped_gemm",
        DRAW: "token_draw",
        MASK: "row_filter",
    }
ATTENTION = {apps.mla_decode: 1, apps.mla_prefill: 1, apps.merges: 3, apps.sparse: 1}
HITS = ATTENTION | {apps.mla_by_name: 1, apps.prefill: 3}
# Each solution is its definition's reference, with this after it.
AS_IT_IS = ""
IN_PLACE = """
right = run
def run(*inputs):
    return tuple(x.copy_(y) for x, y in zip(inputs[{0}:], right(*inputs)))
"""
FUSED = """
right = run
def run(x, residual, weight):
    result = right(x, residual, weight)
    residual += x
    return x.copy_(result)
"""
OWN = {
    ("rmsnorm_h64", "returns"): AS_IT_IS,
    ("gelu_tanh_and_mul_i128", "returns"): AS_IT_IS,
    ("layernorm_h256", "returns"): AS_IT_IS,
    (LLAMA, "overwrites"): IN_PLACE.format(0),
    ("gemma_fused_add_rmsnorm_h256", "overwrites"): FUSED,
    (ROPE, "overwrites"): IN_PLACE.format(0),
    (APPEND, "overwrites"): IN_PLACE.format(4),
    (DRAW, "returns"): AS_IT_IS,
    (APPEND, "copies"): AS_IT_IS,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, python):
    import flashinfer  # noqa: F401

    root = tmp_path_factory.mktemp("dataset")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIB_CACHE_PATH", str(tmp_path_factory.mktemp("cache")))
        model = apps.expert_model()
        with enable_tracing(root):
            for application in HITS:
                application()
            with torch.inference_mode():
                for tokens in (1, 4):
                    model(normal(1, tokens, 64))
            if DEVICE == "cpu":
                apps.layer()
                apps.sampling()
                apps.grouped(0, 1, 1, 4)
                apps.grouped(0, 9, 20, 30)
        traced = TraceSet.from_path(root)
        for (name, habit), text in OWN.items() if DEVICE == "cpu" else ():
            source = traced.definitions[name].reference + text
            traced.add_solution(solution(f"{name}.{habit}", source, name))
        python("-m", "fib_apply", "run", "--local", root, *apps.QUICKLY)
    return TraceSet.from_path(root)


@pytest.fixture(autouse=True)
def _even_if_slower(monkeypatch):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")  # an interpreted kernel wins nowhere


def served(dataset, application):
    """Its result with apply on, and what was counted."""
    with counted() as tally, enable_apply(dataset.root):
        result = application()
    return result, tally


def evaluations(dataset, name, solution):
    return [trace.evaluation for trace in dataset.traces[name] if trace.solution == solution]


def test_the_applications_calls_are_traced_and_flashinfers_inner_ones_are_not(dataset):
    assert dataset.workloads.keys() == dataset.traces.keys() == KERNELS.keys()
    for name, traces in dataset.workloads.items():
        assert len(traces) == {EXPERTS: 2, GROUPED: 4, "merge_state_h6_d128": 2}.get(name, 1), name
        assert {dataset.why_not_runnable(name, each.workload) for each in traces} == {None}


@on_the_cpu_back_end
def test_a_workload_has_the_calls_form_layout_and_scalars(dataset):
    origins = {name: traces[0].workload.fib_apply for name, traces in dataset.workloads.items()}
    view = {"strides": [256, 64, 1]}
    assert origins["rmsnorm_h64"]["form"][1] == ["in_place", "per_head"]
    assert origins["rmsnorm_h64"]["layout"] == {"hidden_states": view | {"heads": 2}}
    assert origins[ROPE]["form"][0] == "apply_rope_with_cos_sin_cache_inplace"
    assert origins[ROPE]["layout"] == {"q": view, "k": view}
    assert origins[APPEND]["layout"] == {"append_key": view, "append_value": view, "kv_cache": {}}
    assert origins[MASK]["form"][1] == ["k128"]
    assert dataset.workloads[DRAW][0].workload.inputs["top_p"].value == 0.75


def test_a_workload_has_the_routing_to_experts(dataset):
    kinds = {each.workload.inputs["topk_ids"].type for each in dataset.workloads[EXPERTS]}
    assert kinds == {"safetensors"}


@pytest.mark.parametrize(("name", "kernel"), KERNELS.items())
def test_the_shipped_kernel_passes_around_the_traced_size(dataset, name, kernel):
    own = {f"{name}.{habit}" for each, habit in OWN if each == name}
    assert {each.solution for each in dataset.traces[name]} == {f"fib_apply.{kernel}", *own}
    found = evaluations(dataset, name, f"fib_apply.{kernel}")
    assert len(found) > 1 and [each.log for each in found if each.status != "PASSED"] == []


@on_the_cpu_back_end
def test_a_grouped_product_is_measured_at_each_spread(dataset):
    facts = [trace.evaluation.fib_apply for trace in dataset.traces[GROUPED]]
    # The traced spread and an even one; all in one segment.
    assert {each["longest"] for each in facts if each["length"] == 32} == {11, 32}


@on_the_cpu_back_end
@pytest.mark.parametrize(("name", "habit"), OWN)
def test_a_datasets_own_solution_passes_unless_it_copies_the_cache(dataset, name, habit):
    found = evaluations(dataset, name, f"{name}.{habit}")
    statuses, log = {each.status for each in found}, found[-1].log
    if habit == "copies":
        assert statuses == {"RUNTIME_ERROR"} and "in place" in log
    else:
        assert statuses == {"PASSED"}, log


@pytest.mark.parametrize(("application", "hits"), [*HITS.items(), (apps.experts, 1)])
def test_apply_serves_every_call(dataset, application, hits):
    assert served(dataset, application)[1] == {"hits": hits}


@on_the_cpu_back_end
def test_apply_serves_the_calls_around_attention(dataset):
    expected, (got, tally) = apps.layer(), served(dataset, apps.layer)
    assert tally == {"hits": 7}
    for ours, stock in zip(got, expected, strict=True):
        assert (ours - stock).float().norm() < 2**-7 * stock.float().norm()


@on_the_cpu_back_end
@pytest.mark.parametrize(("rows", "counter"), [(13, "hits"), (200, "misses")])
def test_a_grouped_product_is_served_within_the_measured_sizes(dataset, rows, counter):
    application = functools.partial(apps.grouped, 0, 0, rows, rows)
    assert served(dataset, application)[1] == {counter: 2}


@on_the_cpu_back_end
@pytest.mark.parametrize(("setting", "hits", "hints"), [("0", 1, 1), ("1", 2, 0)])
def test_a_draw_is_served_only_on_request(dataset, monkeypatch, caplog, setting, hits, hints):
    monkeypatch.setenv("FIB_APPLY_SAMPLING", setting)
    expected, (got, tally) = apps.sampling(), served(dataset, apps.sampling)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert (tally["hits"], caplog.text.count("FIB_APPLY_SAMPLING=1")) == (hits, hints)


def test_training_keeps_the_models_own_code(dataset):
    model = apps.expert_model()
    _, tally = served(dataset, lambda: model(normal(1, 4, 64)).sum().backward())
    assert tally == {"gradients are needed": 1} and model.down.grad.any()


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (MLA_PREFILL, ["batch_mla", "fib_apply.mla"]),
        pytest.param(
            GROUPED, ["rows 3, length 4-32: fib_apply.grouped_gemm"], marks=on_the_cpu_back_end
        ),
    ],
)
def test_explain_names_the_kernel(dataset, name, phrases):
    printed = output("explain", "--local", dataset.root, name)
    assert all(phrase in printed for phrase in phrases), printed


@pytest.mark.parametrize(("application", "hits"), ATTENTION.items())
def test_a_solution_gets_the_definitions_inputs(application, hits):
    def choose(call):
        return from_source(call.op.definition()["reference"], call.op.name)(call)

    with substituting(choose) as tally:
        application()
    assert (tally.hits, tally.declined) == (hits, {})


SOURCES = {
    "scale_w4": "def run(x, factor, y):\n    y.copy_(x * factor)\n",
    "fused_add_rmsnorm_h64": (
        "import flashinfer\n\n"
        "def run(x, residual, weight):\n"
        "    flashinfer.norm.fused_add_rmsnorm(x, residual, weight, 1e-6)\n"
        "    return x\n"
    ),
}


def test_added_solutions_serve_apply_and_flashinfer(dataset_path, tmp_path, flashinfer, capsys):
    """In a dataset of its own, where no shipped kernel competes."""
    store(dataset_path)
    x, residual, weight = normal(2, 64), normal(2, 64), normal(64)
    expected = x.clone(), residual.clone()
    with enable_tracing():
        apply("scale_w4", args=(ones(2), 3.0), fallback=torch.mul)
        flashinfer.fused_add_rmsnorm(*expected, weight, 1e-6)
    for name, source in SOURCES.items():
        (tmp_path / "mine.py").write_text(source)
        assert main(["add", str(tmp_path / "mine.py"), "--definition", name]) == 0
    solutions = [f"{name}_mine" for name in SOURCES]
    config = BenchmarkConfig(warmup_runs=1, iterations=2, num_trials=1, solutions=solutions)
    Benchmark(TraceSet.from_path(), config).run_all()
    assert [TraceSet.from_path().get_best_trace(name).solution for name in SOURCES] == solutions
    assert main(["report", "best"]) == main(["validate"]) == 0
    assert capsys.readouterr().out.count(" current ") == 2

    with counted() as tally, enable_apply():
        assert apply("scale_w4", args=(ones(2), 5.0), fallback=torch.mul).max() == 5
        result = apply("fused_add_rmsnorm_h64", args=(x, residual, weight))
        flashinfer.fused_add_rmsnorm(x, residual, weight, 1e-6)
    assert tally["hits"] == 3
    assert all(map(torch.equal, (result, x, residual), (expected[0], *expected)))
