"""Where the ROCm port departs from upstream: ops that it lacks, and aiter on its main branch."""

import sys

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import adapters
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.candidates.candidate import Candidate
from fib_apply.errors import Declined
from fib_apply.evidence.currency import Machine
from fib_apply.evidence.records import Evidence
from fib_apply.kernels.aot.amd_report import ARCHITECTURES
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from tests import latent
from tests.adapters.shared import expecting
from tests.attention import Problem
from tests.substitution import assert_declined, normal, substituting
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


@pytest.mark.parametrize(("error", "lines"), [("ImportError", 0), ("RuntimeError", 1)])
def test_a_submodule_that_raises_costs_only_its_own_ops(
    flashinfer, stock, tmp_path, caplog, error, lines
):
    (tmp_path / "decode.py").write_text(f"raise {error}('not ported')")
    stock.setattr(flashinfer, "__path__", [str(tmp_path), *flashinfer.__path__])
    stock.delitem(sys.modules, "flashinfer.decode")
    stock.delattr(flashinfer.norm, "fused_add_rmsnorm")
    fib_apply.install()
    with expecting(hits=1):
        flashinfer.rmsnorm(normal(2, 128), normal(128))
    assert caplog.text.count("not ported") == len(caplog.records) == lines
    with pytest.raises(Exception, match="not ported"):
        __import__("flashinfer.decode")


def test_rmsnorm_asked_of_aiter_is_declined(flashinfer, stock):
    native = flashinfer.norm.rmsnorm

    def rmsnorm(input, weight, eps=1e-6, out=None, enable_pdl=None, backend="auto"):
        return input * weight if backend == "aiter" else native(input, weight, eps, out)

    stock.setattr(flashinfer.norm, "rmsnorm", rmsnorm)
    fib_apply.install()
    x, weight = normal(2, 128), normal(128)
    with expecting(hits=2):
        flashinfer.norm.rmsnorm(x, weight, backend="auto")
        flashinfer.norm.rmsnorm(x, weight, backend="native")
    assert_declined(
        lambda: flashinfer.norm.rmsnorm(x, weight, backend="aiter"), "backend was given"
    )


def test_decode_is_declined_when_plan_resolves_auto_to_aiter(flashinfer, monkeypatch):
    get_module = flashinfer.decode.get_batch_decode_module

    def scenario():
        problem = Problem(dtype=torch.float16)
        wrapper = problem.wrapper(backend="auto")

        def choose_aiter(*arguments):
            wrapper._backend = "aiter"
            return get_module(*arguments)

        monkeypatch.setattr(flashinfer.decode, "get_batch_decode_module", choose_aiter)
        return problem.planned(wrapper).run(problem.q, problem.cache)

    assert_declined(scenario, "the back end is aiter")


def test_an_mla_wrapper_without_a_choice_of_back_end_is_declined_quietly(flashinfer, caplog):
    problem = latent.Problem((9,))
    with substituting() as tally:
        wrapper = problem.planned()
        del wrapper._backend
        (observer,) = adapters()["batch_mla"].observers()
        with pytest.raises(Declined, match="the back end is aiter"):
            observer.observe(wrapper, *[None] * 10)
    assert (tally.declined, caplog.text) == ({}, "")


def test_top_k_first_keeps_ties_on_rocm_whatever_limits_the_port_has(flashinfer, monkeypatch):
    for name, limit in {"MAX_K": 256, "MIN_VOCAB": 65536}.items():
        monkeypatch.setattr(flashinfer.sampling, f"_TOP_K_FIRST_FAST_PATH_{name}", limit, False)
    rule = adapters()["top_k_top_p_sampling_from_probs"].rule
    assert rule(128256, 50, "top_k_first") == "exact_k"
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    assert rule(128256, 50, "top_k_first") == "top_k_first"


@pytest.mark.parametrize(("backend", "stale"), [("aiter", True), ("auto", True), ("fa2", False)])
def test_upgrading_aiter_voids_the_evidence_of_calls_that_it_may_serve(backend, stale):
    facts = {"op": {}, "gpu": "x", "digest": "", "sweep": "", "rows": 1, "length": 1, "longest": 1}
    evidence = Evidence(form=["single_prefill", [], backend], **facts)
    then, now = ({"flashinfer": "0.6.18+amd.2", "aiter": each} for each in ("0.1.21", "0.1.22"))
    reason = Machine("x", now).why_stale("fib_apply.prefill", evidence, then)
    assert reason == "aiter was 0.1.21, is 0.1.22" * stale


@pytest.mark.parametrize(("triton", "arch"), [("3.4.0", "gfx942"), ("3.5.1", "gfx950")])
def test_fp8_prefill_is_offered_except_where_triton_miscompiles_it(monkeypatch, triton, arch):
    op = PagedPrefill("bfloat16", 2, 1, 64, 4, kv_dtype="float8_e4m3fn")
    harness = OpHarness(op, op.reference, batch_of((2, 5)))
    candidate = Candidate("fib_apply.prefill", "", kernels()["fib_apply.prefill"].space(arch)[0])

    def launches(triton, arch):
        monkeypatch.setattr("triton.__version__", triton)
        monkeypatch.setattr("fib_apply.hardware.identify", lambda _: ARCHITECTURES[arch].gpu)
        return harness.launches(candidate)

    assert launches(triton, arch)
    with pytest.raises(Declined, match="miscompiles"):
        launches("3.4.0", "gfx950")
