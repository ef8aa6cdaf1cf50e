"""The calls that `tune --model` makes. aiter and vLLM are their stand-ins."""

import json

import pytest

import fib_apply
from fib_apply.dispatch import fusion
from fib_apply.tuning import model_calls
from fib_apply.tuning.model import read_model
from tests.tracing import written
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = [pytest.mark.slow, on_the_cpu_back_end]
QWEN = {"model_type": "qwen3", "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
QWEN |= {"num_attention_heads": 4, "num_key_value_heads": 1, "vocab_size": 512}
KIMI = {"model_type": "kimi_k2", "hidden_size": 256, "num_attention_heads": 16, "q_lora_rank": 128}
KIMI |= {"kv_lora_rank": 512, "n_routed_experts": 4, "moe_intermediate_size": 128}


@pytest.fixture
def trace(tmp_path, dataset_path, capsys):
    """Gives the definitions, the forms as "adapter flag ...", and what was printed."""

    def trace(config, server="flashinfer"):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with fib_apply.enable_tracing():
            assert not model_calls.main(read_model(tmp_path, 1).model_dump_json(), server, "0")
        traced = written.workloads(dataset_path)
        forms = [each["fib_apply"]["form"] for workloads in traced.values() for each in workloads]
        printed = " ".join(capsys.readouterr().out.split())
        return set(traced), {" ".join([name, *flags]) for name, flags, _ in forms}, printed

    return trace


@pytest.mark.parametrize(
    ("server", "made", "absent"),
    [
        ("mini-sglang", {"rmsnorm in_place per_head", "batch_decode graph"}, "the KV append"),
        ("sglang", {"ragged_prefill lse", "paged_prefill lse", "merge_state"}, "RoPE"),
        ("vllm", {"xqa_decode out", "paged_prefill out"}, "the norms;"),
        ("sglang-rocm", {"aiter_paged_decode out", "aiter_rmsnorm2d_with_add out"}, "RoPE"),
        ("vllm-rocm", {"vllm_paged_decode fresh out packed", "vllm_wvsplitk"}, "the activation"),
    ],
)
def test_calls_have_the_servers_form(trace, server, made, absent):
    _, forms, printed = trace(QWEN, server)
    assert made <= forms and absent in printed and "attention" not in printed
    assert "append_paged_kv_cache" not in forms


@pytest.mark.parametrize("server", ["sglang", "sglang-rocm", "vllm-rocm"])
def test_latent_attention_is_traced(trace, server):
    names, _, _ = trace(KIMI, server)
    assert "mla_paged_decode_h16_ckv512_kpe64_ps1" in names
    assert "mla_ragged_prefill_causal_h16_qk192_vo128" in names


def test_a_latent_cache_in_fp8_is_traced(trace):
    config = {"quant_method": "fp8", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    names, _, _ = trace(KIMI | {"quantization_config": config}, "vllm-rocm")
    assert any("mla_paged_decode" in name and "e4m3fn" in name for name in names)


def test_gemmas_two_kinds_of_layer_are_traced(trace):
    text = {"model_type": "gemma3_text", "hidden_size": 128, "intermediate_size": 64}
    text |= {"sliding_window": 8, "vocab_size": 64}
    names, _, printed = trace({"text_config": text, "vision_config": {"hidden_size": 8}})
    decode = "gqa_paged_decode_h8_kv4_d256_ps1"
    assert {decode, f"{decode}_window7", "gemma_rmsnorm_h256", "gelu_tanh_and_mul_i64"} < names
    assert "Left out: the vision encoder" in printed


def test_what_cannot_be_traced_is_named_and_the_rest_goes_on(trace):
    odd = {"head_dim": 96, "hidden_act": "relu2", "quantization_config": {"quant_method": "awq"}}
    names, _, printed = trace(QWEN | odd)
    assert "rmsnorm_h96" in names and not any("prefill" in name for name in names)
    assert all(part in printed for part in ("prefill attention", "RoPE", "'relu2'", "'awq'"))


@pytest.mark.parametrize(
    ("server", "made"),
    [
        ("vllm-rocm", {"vllm_block_scaled_mm", "vllm_triton_experts out"}),
        ("sglang-rocm", {"aiter_triton_gemm_a8w8_blockscale", "aiter_fused_moe"}),
        ("sglang", {"sglang_fused_experts in_place"}),
    ],
)
def test_fp8_products_and_experts_are_traced(trace, server, made):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    _, forms, printed = trace(QWEN | fp8 | {"num_experts": 4, "moe_intermediate_size": 128}, server)
    assert made <= forms and "experts" not in printed


@pytest.mark.parametrize("server", ["vllm-rocm", "sglang-rocm"])
def test_gpt_oss_is_traced_with_sinks_and_without_its_experts(trace, server):
    mxfp4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config = {"model_type": "gpt_oss", "sliding_window": 8, "num_local_experts": 4}
    names, _, printed = trace(QWEN | config | {"quantization_config": mxfp4}, server)
    attention = {name for name in names if "gqa" in name}
    assert len(attention) == 4 and all("sinks" in name for name in attention)
    assert "the routed experts (no kernel reads weights in 'mxfp4')" in printed
    assert "gemm_n384_k256_bf16" in names


def test_the_chains_that_can_be_fused_are_traced(trace, monkeypatch):
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    monkeypatch.setattr(fusion, "follows", lambda adapter, _: fusion.chains_of(adapter))  # on a CPU
    names = " ".join(trace(QWEN, "mini-sglang")[0])
    assert all(x in names for x in ("qk_rmsnorm_rope", "gemm_silu_and_mul", "add_rmsnorm_gemm"))
