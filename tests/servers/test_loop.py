"""A server's calls are traced, measured against its own functions, and substituted."""

import os

import pytest
import torch

from fib_apply import TraceSet, enable_apply, enable_tracing
from tests.adapters import test_experts as layers
from tests.adapters import test_scaled_products as products
from tests.attention import assert_output
from tests.conftest import CHECKOUT, STAND_INS
from tests.dispatch.counting import counted
from tests.loop.applications import QUICKLY
from tests.servers import calls
from tests.servers.calls import Step, function
from tests.substitution import normal
from tests.tracing.calls import on_the_cpu_back_end

SMALL = {"heads": 2, "kv_heads": 1}


def split_scratch(step):
    sums = step.q.float().new_empty(4, step.heads, 16)
    options = {"seq_threshold_3D": 4, "num_par_softmax_segments": 16}
    options |= {"softmax_segm_max": sums, "softmax_segm_expsum": sums.clone()}
    return options | {"softmax_segm_output": sums.new_empty(*sums.shape, step.dim)}


def vllm():
    step = Step(((1, 20), (1, 3)), **SMALL)
    step.table = step.table[:, :2].contiguous()  # a CPU measures no longer requests than that
    assert_output(calls.vllm_paged_decode(step), step.expected())
    step = Step(((1, 9), (3, 3)), **SMALL)
    assert_output(calls.vllm_unified_attention(step, **split_scratch(step)), step.expected())
    function("vllm_wvsplitk")(normal(32, 64), normal(5, 64), 304)


def aiter():
    step = Step(((1, 20),), page=1, **SMALL)
    assert_output(calls.aiter_paged_decode(step), step.expected())
    step = Step(((1, 9),), **SMALL)
    step.k, step.v = step.k.nan_to_num(), step.v.nan_to_num()
    step.table = step.table[:, :1].contiguous()
    assert_output(calls.aiter_unified_attention(step, torch.int64), step.expected())
    x, residual, out, total = (normal(2, 64) for _ in range(4))
    function("aiter_rmsnorm2d_with_add")(out, x, residual, total, normal(64), 1e-6)


@pytest.mark.slow
@on_the_cpu_back_end  # a stand-in cannot be captured in a graph
def test_the_whole_loop(python, dataset_path, monkeypatch):
    def application():
        vllm(), aiter()

    with enable_tracing():
        application()
    path = os.pathsep.join(map(str, (CHECKOUT, os.getenv("PYTHONPATH", ""), STAND_INS)))
    report = python("-m", "fib_apply", "run", *QUICKLY, PYTHONPATH=path).stdout
    assert "Against aiter or vllm" in report

    traces = [each for own in TraceSet.from_path(dataset_path).traces.values() for each in own]
    assert all(trace.is_successful() for trace in traces), report
    assert {(each.solution, each.evaluation.fib_apply["form"][0]) for each in traces} == {
        ("fib_apply.unplanned_decode", "vllm_paged_decode"),
        ("fib_apply.prefill", "vllm_unified_attention"),
        ("fib_apply.gemm", "vllm_wvsplitk"),
        ("fib_apply.unplanned_decode", "aiter_paged_decode"),
        ("fib_apply.unplanned_decode", "aiter_unified_attention"),
        ("fib_apply.rmsnorm", "aiter_rmsnorm2d_with_add"),
    }

    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")  # an interpreted kernel wins nowhere
    with counted() as tally, enable_apply():
        application()
    assert tally == {"hits": 6}

    monkeypatch.setattr("vllm.__version__", "99.0")
    with counted() as tally, enable_apply():
        application()
    assert tally == {"hits": 3, "misses": 3}


@pytest.mark.exhaustive
@on_the_cpu_back_end
def test_the_whole_loop_of_fp8_products_and_experts(python, dataset_path, monkeypatch, flashinfer):
    def application():
        for name in ("torch, out", "flashinfer", "vllm", "aiter, shuffled blocks"):
            scaling, call = products.CALLS[name]
            products.assert_exact(call(*(given := products.operands(scaling))), scaling, *given)
        for name, kind in (layers.VLLM, layers.FP8), (layers.SGLANG, ""), (layers.AITER, ""):
            layer, arguments, keywords, *_ = layers.call_of(name, kind, tokens=1)
            layer(*arguments, **keywords)

    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    with enable_tracing():
        application()
    path = os.pathsep.join(map(str, (CHECKOUT, os.getenv("PYTHONPATH", ""), STAND_INS)))
    report = python("-m", "fib_apply", "run", *QUICKLY, PYTHONPATH=path).stdout
    traces = [each for own in TraceSet.from_path(dataset_path).traces.values() for each in own]
    assert all(trace.is_successful() for trace in traces), report
    assert len({each.evaluation.fib_apply["form"][0] for each in traces}) == 7, report

    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    with counted() as tally, enable_apply():
        application()
    assert tally == {"hits": 7}
