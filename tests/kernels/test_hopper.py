"""Hopper's own kernels build with the installed Triton. Only a GPU can run them."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

from fib_apply.adapters.base import adapters
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Candidate
from fib_apply.hardware import Gpu
from fib_apply.kernels.attention import prefill
from fib_apply.kernels.launch import catalog, precompile
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.mla import MlaDecode
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill, SinglePrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sinks import SinkPagedPrefill
from fib_apply.ops.sizes import Case

H100, SHARED_BYTES = Gpu("sm90", 132, 80, 32), 227 << 10
CONFIG = catalog.kernels()["fib_apply.prefill"].space("sm90")[0]


def launches(op, keys=50):
    inputs = op.inputs(batch_of((5, keys)), torch.device("cpu"))
    return prefill.from_inputs(op, CONFIG, H100, inputs)[0]


def build(recipe):
    compiled = precompile.compile_for(GPUTarget("cuda", 90, 32), recipe)
    return compiled.asm["ptx"], compiled.metadata.shared


@pytest.mark.exhaustive
def test_it_builds_and_fits_in_shared_memory():
    ops = [
        PagedPrefill("bfloat16", 8, 2, 128, 16),
        RaggedPrefill("float16", 5, 1, 64, causal=False),
        RaggedPrefill("bfloat16", 2, 2, 192),
        SinkPagedPrefill("bfloat16", 8, 1, 64, 16, window_left=127),
        SinglePrefill("bfloat16", 2, 1, 256, window_left=9, soft_cap=30.0),
    ]
    with precompile.pool(1) as pool:
        for ptx, shared in pool.map(build, [precompile.Recipe.of(*launches(op)) for op in ops]):
            assert "wgmma.mma_async" in ptx and "setmaxnreg" in ptx
            assert shared <= SHARED_BYTES


@pytest.mark.exhaustive
def test_latent_attention_builds_and_fits_in_shared_memory():
    kernel, op = catalog.kernels()["fib_apply.mla"], MlaDecode("bfloat16", 128, 64)
    config = next(each for each in kernel.space("sm90") if "hopper" in each)
    inputs = op.inputs(Case(2, (70, 3)), torch.device("cpu"))
    first, _ = kernel.module.from_inputs(op, config, H100, inputs)[0]
    with precompile.pool(1) as pool:
        ptx, shared = pool.submit(build, precompile.Recipe.of(first)).result()
    assert "wgmma.mma_async" in ptx and shared <= SHARED_BYTES


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there, other tests run it")
@pytest.mark.parametrize("adapter", ["vllm_paged_decode", "vllm_unified_attention"])
def test_decode_without_a_plan_builds_with_wide_loads(monkeypatch, adapter):
    op, kernel = GqaDecode("bfloat16", 32, 8, 128, 16), "fib_apply.unplanned_decode"
    harness = AdapterHarness(op, adapters()[adapter].usual_forms()[0], Case(2, (40, 3)))
    monkeypatch.setattr("fib_apply.hardware.identify", lambda _: H100)
    steps = harness.launches(Candidate(kernel, "", catalog.kernels()[kernel].space("sm90")[0]))
    with precompile.pool(1) as pool:
        for ptx, shared in pool.map(build, map(precompile.Recipe.of, steps)):
            assert "griddepcontrol.wait" in ptx and "ld.global.b16" not in ptx
            assert shared <= SHARED_BYTES


@pytest.mark.parametrize(
    ("variant", "keys", "served"),
    [
        ({}, 50, True),
        ({"masked": True}, 50, False),
        ({"alibi": True}, 50, False),
        ({}, 2000, False),
    ],
)
def test_the_portable_kernel_takes_what_it_lacks(variant, keys, served):
    first, *_ = launches(RaggedPrefill("bfloat16", 2, 1, 64, **variant), keys)
    assert ("hopper" in first.kernel.fn.__module__) == served
