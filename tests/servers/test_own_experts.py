"""The servers' own expert layers and fp8 product against ours.

`.ci/servers` installs vLLM and SGLang, and mini-sglang is used if it is on the path.
Their Triton kernels run. Torch stands in for their compiled helpers.
"""

import importlib
import sys

import pytest
import torch
from torch.nn.functional import silu

from fib_apply.adapters.base import adapters
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.ops import fp8
from fib_apply.ops.fused_experts import FusedExperts
from fib_apply.ops.scaled_gemm import BLOCK, ScaledGemm
from fib_apply.ops.sizes import Case
from tests.benchmarks.fused_experts import aligned
from tests.conftest import CHECKOUT
from tests.servers.conftest import needs
from tests.servers.test_sglang import aiter_backend  # noqa: F401
from tests.substitution import shipped
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
each_kind = pytest.mark.parametrize("kind", ["", fp8.E4M3FN])


def check(name, op):
    """Ours agrees with the host's function, and that with the op's reference."""
    harness = AdapterHarness(op, adapters()[name].usual_forms()[0], Case(5))
    Checker().check(harness, harness.substituted(shipped()(harness.read()[0]).eager)[0])
    (expected,) = op.reference(harness.values)
    ((output, theirs),) = harness.results(harness.stock[0]()).items()
    assert not op.mismatches(output, theirs, expected).any()


def activated(both):
    gate, up = both.float().chunk(2, -1)
    return silu(gate) * up


def quantised(x, *_, **__):
    scale = x.float().unflatten(-1, (-1, 128)).abs().amax(-1) / 448
    return (x / scale.repeat_interleave(128, -1)).to(torch.float8_e4m3fn), scale


def align(ids, tile, experts, *_, **__):
    return aligned(ids, experts, tile)


@needs("vllm")
def test_vllms_product():
    check("vllm_block_scaled_mm", ScaledGemm("bfloat16", 144, 256, scaling=BLOCK))


@needs("vllm")
@each_kind
def test_vllms_layer(kind, monkeypatch):
    module = importlib.import_module(adapters()["vllm_triton_experts"].module)
    kernels = sys.modules[module.invoke_fused_moe_triton_kernel.__module__]
    for owner, name, function in [
        (kernels, "moe_align_block_size", align),
        (kernels, "get_device_name_as_file_name", lambda: "cpu"),
        (module.TritonExperts, "activation", lambda _, __, out, both: out.copy_(activated(both))),
        (module.ops, "silu_and_mul_per_block_quant", lambda x, **_: quantised(activated(x))),
        (module.ops, "moe_sum", lambda results, out: out.copy_(results.float().sum(1))),
    ]:
        monkeypatch.setattr(owner, name, function)
    op = FusedExperts("bfloat16", 3, 2, 256, 128, fp8_dtype=kind, quantised=bool(kind))
    check("vllm_triton_experts", op)


@needs("sglang")
@pytest.mark.usefixtures("aiter_backend")
@each_kind
def test_sglangs_layer(kind, monkeypatch):
    module = importlib.import_module(adapters()["sglang_fused_experts"].module)
    kernels = sys.modules[module.invoke_fused_moe_kernel.__module__]
    monkeypatch.setattr(module, "moe_align_block_size", align)
    configs = sys.modules[module.try_get_optimal_moe_config.__module__]
    monkeypatch.setattr(configs, "get_device_name", lambda: "cpu")
    monkeypatch.setattr(module, "_has_vllm_ops", False)
    for name in ("per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8"):
        monkeypatch.setattr(kernels, name, quantised, raising=False)
    op = FusedExperts("bfloat16", 3, 2, 256, 128, fp8_dtype=kind, factor=2.5)
    check("sglang_fused_experts", op)


@needs("minisgl")
def test_mini_sglangs_layer(flashinfer, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "tests" / "benchmarks" / "stand_ins")
    check("minisgl_fused_experts", FusedExperts("bfloat16", 3, 2, 256, 128))
