"""The calls around attention, traced, measured by `fib-apply run`, and then substituted."""

import os
from unittest import mock

import pytest
import torch

import fib_apply
from fib_apply import cli
from fib_apply.data import TraceSet
from tests.bench import datasets
from tests.builders.solutions import solution
from tests.substitution import normal
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = [on_the_cpu_back_end, pytest.mark.slow]

APPEND, ROPE = "append_paged_kv_cache_kv1_d64_ps4_hnd", "rope_with_cos_sin_cache_h2_kv1_d64_rd32"
SHIPPED = {
    "rmsnorm_h64": "rmsnorm",
    "gemma_fused_add_rmsnorm_h256": "rmsnorm",
    "layernorm_h256": "layernorm",
    "gelu_tanh_and_mul_i128": "activation",
    ROPE: "rope",
    "llama31_rope_h2_kv1_d64_theta500000.0_scale8.0": "rope",
    APPEND: "append",
}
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
    ("llama31_rope_h2_kv1_d64_theta500000.0_scale8.0", "overwrites"): IN_PLACE.format(0),
    ("gemma_fused_add_rmsnorm_h256", "overwrites"): FUSED,
    (ROPE, "overwrites"): IN_PLACE.format(0),
    (APPEND, "overwrites"): IN_PLACE.format(4),
    (APPEND, "copies"): AS_IT_IS,
}


def layer():
    import flashinfer

    torch.manual_seed(0)
    (x, residual), weight, cache = normal(2, 2, 256), normal(256), normal(3, 2, 1, 4, 64)
    q, k, v = x.view(2, 4, 64).split([2, 1, 1], 1)
    requests, positions, offsets = torch.tensor([[0, 1], [3, 1], [70, 5]], dtype=torch.int32)
    pages, indptr = torch.tensor([[2, 0, 1], [0, 1, 2]], dtype=torch.int32)
    flashinfer.gemma_fused_add_rmsnorm(x, residual, weight)
    flashinfer.rmsnorm(q, weight[:64], out=q)
    cos_sin = torch.randn(4, 32)
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        positions.long(), q.flatten(1), k.flatten(1), 64, cos_sin
    )
    turned = flashinfer.apply_llama31_rope(q, k, indptr, offsets)
    flashinfer.append_paged_kv_cache(
        k, v, requests, positions, cache, pages, indptr, positions + 1, "HND"
    )
    x = flashinfer.norm.layernorm(x, *torch.randn(2, 256))
    return flashinfer.gelu_tanh_and_mul(x[None], out=normal(1, 2, 128)), residual, cache, *turned


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")
    with fib_apply.enable_tracing(root):
        layer()
    dataset = TraceSet.from_path(root)
    for (name, habit), text in OWN.items():
        source = dataset.definitions[name].reference + text
        dataset.add_solution(solution(f"{name}.{habit}", source, name))
    quickly = ["--num-trials", "1", "--iterations", "1", "--warmup-runs", "0"]
    with mock.patch.dict(os.environ, FIB_CACHE_PATH=str(tmp_path_factory.mktemp("cache"))):
        cli.main(["run", "--local", str(root), *quickly])
    return root


def test_a_workload_has_the_calls_form_and_layout(root):
    dataset = TraceSet.from_path(root)
    assert dataset.workloads.keys() == SHIPPED.keys()
    origins = {name: trace.workload.fib_apply for name, (trace,) in dataset.workloads.items()}
    view = {"strides": [256, 64, 1]}
    assert origins["rmsnorm_h64"]["form"][1] == ["in_place", "per_head"]
    assert origins["rmsnorm_h64"]["layout"] == {"hidden_states": view | {"heads": 2}}
    assert origins[ROPE]["form"][0] == "apply_rope_with_cos_sin_cache_inplace"
    assert origins[ROPE]["layout"] == {"q": view, "k": view}
    assert origins[APPEND]["layout"] == {"append_key": view, "append_value": view, "kv_cache": {}}
    for name, (trace,) in dataset.workloads.items():
        assert dataset.why_not_runnable(name, trace.workload) is None


@pytest.mark.parametrize(("name", "kernel"), SHIPPED.items())
def test_the_shipped_kernel_passes_around_the_traced_size(root, name, kernel):
    traces = [
        t for t in TraceSet.from_path(root).traces[name] if t.solution == f"fib_apply.{kernel}"
    ]
    assert len(traces) > 1
    assert {trace.evaluation.status.value for trace in traces} == {"PASSED"}


@pytest.mark.parametrize(("name", "habit"), OWN)
def test_a_datasets_own_solution_passes_unless_it_copies_the_cache(root, name, habit):
    measured = datasets.evaluations(TraceSet.from_path(root))[f"{name}.{habit}"]
    if habit == "copies":
        assert set(datasets.statuses(measured)) == {"RUNTIME_ERROR"}
        assert "in place" in measured[-1].log
    else:
        assert set(datasets.statuses(measured)) == {"PASSED"}, measured[-1].log


def test_apply_then_substitutes_every_call(root, monkeypatch):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    expected, before = layer(), fib_apply.stats()["hits"]
    with fib_apply.enable_apply(root):
        got = layer()
    assert fib_apply.stats()["hits"] - before == len(SHIPPED)
    for ours, stock in zip(got, expected, strict=True):
        assert (ours - stock).float().norm() < 2**-7 * stock.float().norm()
