"""Attention on block tables and on vLLM's packed cache, executed as AMD assembly."""

import pytest
import torch

from fib_apply.adapters.base import adapters
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Candidate
from fib_apply.kernels.launch import catalog
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case
from tests.cdna.device import assert_within_tolerance

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


@pytest.mark.skipif(torch.cuda.is_available(), reason="the emulator reads host memory")
@pytest.mark.parametrize(
    ("adapter", "flags"),
    [
        pytest.param("vllm_paged_decode", ("out", "packed"), marks=SLOW),
        pytest.param("vllm_paged_decode", ("interleaved", "out", "packed", "scaled"), marks=SLOW),
        pytest.param("vllm_unified_attention", ("out", "scaled"), marks=SLOW),
        pytest.param("vllm_paged_decode", ("fresh", "out", "packed"), marks=SLOW),
        pytest.param("vllm_paged_decode", ("fresh", "out", "packed", "scaled"), marks=EXHAUSTIVE),
    ],
)
def test_the_default_matches_the_original(device, monkeypatch, adapter, flags):
    check(device, monkeypatch, adapter, flags, 0)


@EXHAUSTIVE
@pytest.mark.skipif(torch.cuda.is_available(), reason="the emulator reads host memory")
@pytest.mark.parametrize("flags", [("out", "packed"), ("interleaved", "out", "packed", "scaled")])
@pytest.mark.parametrize("number", [1, 2])
def test_the_other_peeled_loops_match_the_original(device, monkeypatch, number, flags):
    check(device, monkeypatch, "vllm_paged_decode", flags, number)


def check(device, monkeypatch, adapter, flags, number):
    native = fp8.E4M3FNUZ if device.arch == "gfx942" else fp8.E4M3FN
    kind, case = GqaDecode, Case(2, (301, 5))
    if "fresh" in flags:
        kind, case = PagedPrefill, batch_of((1, 40), (50, 141))
    op = kind("bfloat16", 4, 1, 128, 16, kv_dtype=native * ("scaled" in flags))
    (kernel,) = catalog.kernels_for(op, adapters()[adapter].kernel_operands(op))
    form = adapters()[adapter].usual_forms()[0]._replace(flags=flags)
    harness = AdapterHarness(op, form, case)
    expected = harness.results(harness.stock[0]())["output"].clone()
    (out,) = harness.destinations
    out.fill_(torch.nan)
    monkeypatch.setattr("fib_apply.hardware.identify", lambda _: device.gpu)
    for launch in harness.launches(Candidate(kernel.name, "", kernel.space(device.arch)[number])):
        binary = device.build(launch)
        assert not binary.faults(True, may_spill=number > 0)
        device.run(launch, binary)
    assert_within_tolerance(op, "output", out, expected)
