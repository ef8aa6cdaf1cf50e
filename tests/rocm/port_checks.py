"""What `test_port` checks, in a process whose flashinfer is the ROCm port."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from unittest import mock

import flashinfer
import pytest
import torch

import fib_apply
from fib_apply import cli
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.data import TraceSet
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case
from tests import latent
from tests.adapters.shared import expecting
from tests.attention import Problem, assert_output, workspace
from tests.prefill import Batch
from tests.rocm.ports import CUSTOM_OPS
from tests.servers.stand_ins.server_maths import norm
from tests.substitution import assert_declined, normal, shipped, substituting

WIDTH, EPS = 128, 1e-6


def _call_each_op():
    """One call of each, held against float64."""
    torch.manual_seed(0)
    x, residual, weight = normal(2, WIDTH), normal(2, WIDTH), normal(WIDTH)
    assert_output(flashinfer.rmsnorm(x, weight, EPS), norm(x, weight, EPS))
    total = x.double() + residual.double()
    assert flashinfer.fused_add_rmsnorm(x, residual, weight, EPS) is None
    assert_output(residual, total)
    assert_output(x, norm(total, weight, EPS))
    problem = Problem((3,), heads=2, kv_heads=1, dim=64)
    assert_output(problem.planned().run(problem.q, problem.cache), problem.exact()[0])


def check_the_three_commands():
    with fib_apply.enable_tracing():
        _call_each_op()
    traced = sorted(TraceSet.from_path().workloads)
    expected = ["fused_add_rmsnorm_h128", "gqa_paged_decode_h2_kv1_d64_ps1", "rmsnorm_h128"]
    assert traced == expected, traced
    assert cli.main(["run", "--num-trials", "1", "--iterations", "1", "--warmup-runs", "0"]) == 0
    before = fib_apply.stats()["hits"]
    with fib_apply.enable_apply():
        _call_each_op()
    assert fib_apply.stats()["hits"] - before == 3, fib_apply.stats()


def check_every_way_into_decode_is_substituted():
    module = importlib.import_module("flashinfer.decode")
    assert (
        module.BatchDecodeWithPagedKVCacheWrapper is flashinfer.BatchDecodeWithPagedKVCacheWrapper
    )
    torch.manual_seed(0)
    problem = Problem((21, 2), heads=2, kv_heads=1, dim=64, page=4)
    output, lse = problem.exact()
    for options in ({}, {"use_tensor_cores": True}, {"graph": True}):
        wrapper = problem.wrapper(**options)
        with expecting(hits=2):
            wrapper.begin_forward(*problem.arguments, q_data_type=problem.dtype)
            assert_output(wrapper.forward(problem.q, problem.cache), output)
            ours = wrapper.run_return_lse(problem.q, problem.cache)
        for got in (ours, wrapper.run_return_lse(problem.q, problem.cache)):
            assert_output(got[0], output)
            torch.testing.assert_close(got[1].double(), lse, rtol=0, atol=2**-7)


def check_the_rest_of_a_layer_is_substituted():
    activation, page, rope = (
        importlib.import_module(f"flashinfer.{name}") for name in ("activation", "page", "rope")
    )
    zero, one, indptr = (torch.tensor(x, dtype=torch.int32) for x in ([0], [1], [0, 1]))

    def layer():
        torch.manual_seed(0)
        q, k, v = activation.silu_and_mul(normal(1, 3, 128)).split(1, 1)
        rope.apply_llama31_rope_inplace(q, k, indptr, one * 300)
        cache = normal(1, 2, 4, 1, 64)
        page.append_paged_kv_cache(k, v, zero, one, cache, zero.clone(), indptr, one + 1)
        return *rope.apply_rope_pos_ids(q, k, one), cache

    expected = layer()
    with expecting(hits=4):
        torch.testing.assert_close(layer(), expected, rtol=2**-6, atol=2**-7)
    assert_declined(
        lambda: rope.apply_rope_pos_ids(*normal(2, 1, 1, 64), one.long()),
        "positions has an unexpected dtype",
    )


def check_sampling_is_substituted():
    sampling = importlib.import_module("flashinfer.sampling")
    if not hasattr(sampling, "get_seed_and_offset"):
        return "this release cannot sample"
    probs = normal(2, 100, dtype=torch.float32).softmax(-1)
    theirs, ours = (torch.Generator().manual_seed(3) for _ in range(2))
    sampling.top_k_top_p_sampling_from_probs(probs, 1, 0.9, generator=theirs)
    expected = sampling.top_k_renorm_probs(probs, 5)
    with substituting() as tally:
        tokens = sampling.top_k_top_p_sampling_from_probs(probs, 1, 0.9, generator=ours)
        torch.testing.assert_close(sampling.top_k_renorm_probs(probs, 5), expected)
    assert tally.hits == 2, tally
    assert tokens.tolist() == probs.argmax(-1).tolist()
    assert ours.get_state().equal(theirs.get_state())
    return None


def check_uninstall_restores_the_aliased_module():
    def functions():
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper
        return flashinfer.rmsnorm, flashinfer.fused_add_rmsnorm, wrapper.plan, wrapper.run

    originals = [function.__wrapped__ for function in functions()]
    fib_apply.uninstall()
    restored = list(functions())
    fib_apply.install()
    assert restored == originals


def _noting(forms):
    return lambda call: forms.append(call.form) or shipped()(call)


def _without_aiter(module, **others):
    """Replaces what would ask for an AMD GPU, or build one of aiter's kernels."""
    names = ("_require_aiter_runtime", "_aiter_bootstrap_batch_prefill", "_aiter_pa_v1_resolve")
    stubs = dict.fromkeys((*names, "get_batch_decode_aiter_module"), lambda *_, **__: (None, None))
    stubs = {name: stub for name, stub in stubs.items() if hasattr(module, name)}
    return mock.patch.multiple(module, create=True, _unused=None, **stubs, **others)


def check_aiters_decode_is_a_form_of_its_own():
    if "backend" not in inspect.signature(flashinfer.BatchDecodeWithPagedKVCacheWrapper).parameters:
        return "this release has no choice of back end"

    problem, forms = Problem((5, 2), heads=2, kv_heads=1, dim=64), []

    def scenario(**options):
        wrapper = problem.planned(problem.wrapper(backend="aiter"))
        return wrapper.run(problem.q, problem.cache, **options)

    stubs = _without_aiter(importlib.import_module("flashinfer.decode"))
    with substituting(_noting(forms)) as tally, stubs:
        assert_output(scenario(), problem.exact()[0])
        op = GqaDecode("bfloat16", 2, 1, 64, 1)
        for form in (forms[0], forms[0]._replace(backend="cuda-cores")):
            assert AdapterHarness(op, form, Case(1, (3,))).form() == form
    assert (tally.hits, forms[0].backend) == (1, "aiter")
    with stubs:
        assert_declined(lambda: scenario(return_lse=True), "aiter has no LSE")
    return None


def check_aiters_prefill_is_a_form_of_its_own():
    """Its compiled module is fa2's stand-in."""
    module, forms = importlib.import_module("flashinfer.prefill"), []
    batch, module_of = Batch("paged", ((3, 9), (1, 4))), module.get_batch_prefill_module

    as_fa2 = {"get_batch_prefill_module": lambda _, *rest: module_of("fa2", *rest)}
    with substituting(_noting(forms)) as tally, _without_aiter(module, **as_fa2):
        wrapper = batch.planned(batch.wrapper(backend="aiter"))
        assert_output(wrapper.run(batch.q, *batch.cache), batch.exact()[0])
        op = PagedPrefill("bfloat16", 2, 1, 64, 1)
        assert AdapterHarness(op, forms[0], batch_of((2, 3))).form() == forms[0]
    assert (tally.hits, forms[0].backend) == (1, "aiter")


def check_mla_is_served_where_it_calls_aiter():
    if not importlib.util.find_spec("flashinfer.mla_rocm"):
        return "this release has no MLA"
    sys.path.append(str(Path(__file__).parents[1] / "servers" / "stand_ins"))
    module = importlib.import_module("flashinfer.mla_rocm")
    for queries in ((1, 1), (3, 2)):
        problem = latent.Problem((9, 4), queries)
        with expecting(hits=1), mock.patch.object(module, "_require_aiter_mla"):
            wrapper = problem.planned(module.BatchMLAPagedAttentionWrapper(workspace()))
            problem.assert_solved(wrapper.run(*problem.operands))
    return None


def check_an_e4m3fn_cache_is_declined():
    q, k = normal(2, 64), normal(3, 1, 64).to(torch.float8_e4m3fn)
    decode = flashinfer.decode.single_decode_with_kv_cache
    assert_declined(lambda: decode(q, k, k.clone()), "the ROCm port has no e4m3fn")


def check_custom_ops_compile_as_they_did():
    stock = flashinfer.fused_add_rmsnorm.__wrapped__
    if not isinstance(stock, torch.library.CustomOpDef):
        assert os.environ[CUSTOM_OPS] == "0" or not hasattr(flashinfer, "decode_rocm")
        return "flashinfer has registered no custom ops"
    graphs = []

    def backend(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph.forward

    def step(x, residual, weight):
        flashinfer.fused_add_rmsnorm(x, residual, weight, EPS)
        return flashinfer.rmsnorm(x, weight, EPS)

    torch.manual_seed(0)
    x, residual, weight = normal(2, WIDTH), normal(2, WIDTH), normal(WIDTH)
    total = x.double() + residual.double()
    with expecting(hits=0):
        result = torch.compile(step, backend=backend, fullgraph=True)(x, residual, weight)
    (graph,) = graphs
    called = [target for target in graph if target.startswith("flashinfer.")]
    assert called == ["flashinfer.fused_add_rmsnorm.default", "flashinfer.rmsnorm.default"], graph
    assert_output(residual, total)
    assert_output(result, norm(x, weight, EPS))


def check_what_the_port_rejects_is_still_rejected():
    """Its norm kernels take matrices only."""
    with substituting() as tally, pytest.raises(RuntimeError, match="must be a 2D tensor"):
        flashinfer.rmsnorm(normal(2, 2, WIDTH), normal(WIDTH))
    assert tally.hits == 0, tally
