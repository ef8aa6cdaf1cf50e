"""vLLM's own Python, from its wheel, down to the patched functions. `.ci/servers` installs it."""

import ast
import importlib
import inspect
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fib_apply.adapters.base import adapters
from tests.adapters.shared import expecting
from tests.attention import assert_output, int32
from tests.conftest import STAND_INS
from tests.prefill import starts
from tests.servers.calls import Step, function
from tests.servers.conftest import needs
from tests.substitution import DEVICE, normal, substituting

pytestmark = needs("vllm")


@pytest.mark.parametrize("name", [name for name in adapters() if name.startswith("vllm_")])
def test_the_stand_in_has_the_real_parameters(name):
    module, _, attribute = adapters()[name].target.partition(":")
    attribute = attribute.rpartition(".")[2]
    source = Path(STAND_INS, *module.split(".")).with_suffix(".py").read_text()
    (ours,) = (x for x in ast.walk(ast.parse(source)) if getattr(x, "name", "") == attribute)
    assert [each.arg for each in ours.args.args] == [*inspect.signature(function(name)).parameters]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from transformers import LlamaConfig
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config

    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    model = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16")
    config = VllmConfig(model_config=model, device_config=DeviceConfig(DEVICE))
    with set_current_vllm_config(config):
        yield config


def packed_cache(step):
    k = step.k.unflatten(3, (-1, 8)).movedim(1, 3).flatten(1)
    return torch.stack([k, step.v.movedim(1, 3).flatten(1)], 1)


def side_by_side_cache(step):
    return torch.cat([step.k, step.v], -1).transpose(1, 2).contiguous()


@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize(
    ("backend", "cache_of", "requests"),
    [
        ("rocm_attn.RocmAttentionBackend", packed_cache, ((1, 150), (1, 9))),
        ("rocm_attn.RocmAttentionBackend", packed_cache, ((1, 70), (20, 33))),
        ("triton_attn.TritonAttentionBackend", side_by_side_cache, ((1, 150), (1, 9))),
        ("triton_attn.TritonAttentionBackend", side_by_side_cache, ((1, 70), (20, 33))),
    ],
)
def test_a_back_ends_call_passes_the_live_check(config, backend, cache_of, requests, window):
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import AttentionSpec

    module, name = backend.split(".")
    backend = getattr(importlib.import_module(f"vllm.v1.attention.backends.{module}"), name)
    step = Step(requests, left=(window or 0) - 1)
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=64, dtype=step.dtype)
    common = CommonAttentionMetadata(
        *(starts(step.queries), starts(step.queries).cpu(), int32(step.lengths), len(requests)),
        *(len(step.q), max(step.queries), max(step.lengths), step.table),
        slot_mapping=int32(range(len(step.q))).long(),
    )
    builder = backend.get_builder_cls()(spec, [], config, torch.device(DEVICE))
    attention = backend.get_impl_cls()(4, 64, 0.1, 2, None, window, "auto")
    layer = SimpleNamespace(_k_scale=step.scales[0], _v_scale=step.scales[1])
    pairs = zip(step.keys, step.queries, strict=True)
    new, cache = torch.cat([own[:, -count:] for own, count in pairs], 1), cache_of(step)
    with substituting(checked=True) as tally:
        for _ in range(3):
            out = torch.empty_like(step.out)
            attention.forward(layer, step.q, *new, cache, builder.build(0, common), out)
    assert tally.hits == 3 or (DEVICE == "cuda" and "differ" not in str(tally)), tally
    assert_output(out, step.expected())


@pytest.mark.parametrize("rows", [3, 12])
def test_its_linear_layer_reaches_the_products(monkeypatch, rows):
    from vllm.model_executor.layers import utils

    monkeypatch.setattr(utils, "num_compute_units", lambda: 256)
    x, weight = normal(rows, 1024), normal(32, 1024)
    with expecting(hits=1):
        result = utils.rocm_unquantized_gemm_impl(x, weight)
    assert_output(result, x.double() @ weight.double().T)
