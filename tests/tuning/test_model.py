"""Reading a `config.json` and a GGUF file."""

import json
import math
import re
import sys

import numpy as np
import pytest
import torch

from fib_apply.errors import UserError
from fib_apply.tuning.model import read_model

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}


@pytest.fixture
def read(tmp_path):
    def read(ranks=1, **changes):
        text = json.dumps(LLAMA | changes, indent=1).replace("\n", "\r\n")
        (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
        return read_model(str(tmp_path / "config.json"), ranks)

    return read


@pytest.mark.parametrize(
    ("ranks", "share"), [(1, (32, 8, 14336)), (4, (8, 2, 3584)), (16, (2, 1, 896))]
)
def test_ranks_share_heads_and_the_mlp(read, ranks, share):
    layer = read(ranks)
    assert (layer.num_attention_heads, layer.num_key_value_heads, layer.intermediate_size) == share
    assert (layer.hidden_size, layer.head_dim) == (4096, 128)


def test_what_a_config_leaves_unsaid(read):
    assert read(num_key_value_heads=None).num_key_value_heads == 32
    assert read(torch_dtype="float16").dtype == "float16"
    assert read(model_type="mistral", sliding_window=64).windows == [64]
    assert read(model_type="qwen2", sliding_window=64).windows == [0]
    assert read(sliding_window=8192).windows == [0]
    assert read(hidden_size=2048.0).head_dim == 64


def test_an_unknown_type_is_read_by_its_fields(read):
    model = read(model_type="new\x1b", use_qk_norm=True, layer_types=["mamba", "full_attention"])
    assert model.use_qk_norm and model.intermediate_size == 14336
    assert "'new\\x1b' models" in model.left_out[0] and model.left_out[1:] == ["the 'mamba' layers"]


def float8(strategy, **more):
    groups = {"a": {"weights": {"type": "float", "num_bits": 8, "strategy": strategy}}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("config", "weights", "in_attention"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "block", True),
        ({"quant_method": "fp8", "ignored_layers": ["h.0.self_attn.q_norm"]}, "tensor", True),
        (float8("channel", ignore=["re:.*self_attn"]), "row", False),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["h.*.self_attn"]}, "'mxfp4'", False),
        ({"quant_method": "awq", "modules_to_not_convert": None}, "'awq'", True),
    ],
)
def test_quantisation_is_read_beside_a_nested_config(read, config, weights, in_attention):
    found = read(hidden_size=1, text_config=LLAMA, quantization_config=config)
    assert found.hidden_size == 4096 and found.quantisation.weights == weights
    assert found.quantisation.attention == (weights if in_attention else "")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"ranks": 3}, "--tp 3 does not divide"),
        ({"hidden_size": 2048.5}, "hidden_size: .*integer"),
        ({"quantization_config": "fp8"}, "not a model's configuration"),
        ({"hidden_size": None}, "hidden_size: Field required"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "among 5 KV heads"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(read, changes, complaint):
    with pytest.raises(UserError, match=complaint):
        read(**changes)


@pytest.mark.parametrize("text", [b"", b"[1]", b"\xff\x00\x01"])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "config.json").write_bytes(text)
    with pytest.raises(UserError, match="not a model's configuration"):
        read_model(str(tmp_path), 1)


FAMILIES = {
    "Qwen2": {},
    "Qwen3Moe": {"mlp_only_layers": [0]},
    "GptOss": {},
    "DeepseekV3": {},
    "Gemma3": {},
    "Llama4": {},
    "Mixtral": {},
    "Glm4Moe": {"head_dim": 128, "use_qk_norm": True, "attention_bias": True},
    "Phi3": {"num_key_value_heads": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_read_as_transformers_builds_it(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family])
    config.save_pretrained(tmp_path)
    model, text = read_model(str(tmp_path), 1), config.get_text_config()
    text.num_hidden_layers = 6
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(text)
    shapes = {n.split(".", 3)[-1]: tuple(x.shape) for n, x in built.named_parameters()}
    shapes = {name.replace("feed_forward", "mlp"): shape for name, shape in shapes.items()}

    def width(name):
        return shapes.get(name, [0])[-1]

    heads, layers = model.num_attention_heads, [each.self_attn for each in built.model.layers]
    if model.kv_lora_rank:
        keys = model.qk_nope_head_dim + model.qk_rope_head_dim
        assert shapes["self_attn.q_b_proj.weight"] == (heads * keys, model.q_lora_rank)
        assert width("self_attn.kv_b_proj.weight") == model.kv_lora_rank
    else:
        rows = sum(x[0] for n, x in shapes.items() if re.match(r"self_attn.[qkv]+_proj.w", n))
        assert rows == (heads + 2 * model.num_key_value_heads) * model.head_dim
        assert width("self_attn.o_proj.weight") == heads * model.head_dim
        rope = built.model.rotary_emb
        assert {2 * len(x) for n, x in rope.named_buffers() if "inv" in n} == {model.rotary_dim}
    assert model.sinks == ("self_attn.sinks" in shapes)
    assert model.qkv_bias == ("self_attn.q_proj.bias" in shapes)
    assert model.use_qk_norm == any(hasattr(layers[0], name) for name in ("q_norm", "qk_norm"))
    assert model.windows == sorted({getattr(x, "sliding_window", 0) or 0 for x in layers})
    assert model.intermediate_size == width("mlp.down_proj.weight")
    shared = max(width(f"mlp.shared_expert{s}.down_proj.weight") for s in ("", "s"))
    assert model.shared_expert_intermediate_size == shared
    experts = math.prod(shapes.get("mlp.experts.down_proj", [0]))
    assert experts == model.num_experts * model.moe_intermediate_size * model.hidden_size
    assert ("the vision encoder" in model.left_out) == (text is not config)


def write_gguf(path, kind, tensors=(), **metadata):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, kind)
    for name, value in metadata.items():
        getattr(writer, f"add_{name}")(value)
    for name, stored in tensors:
        stored = gguf.GGMLQuantizationType[stored]
        values = np.zeros((2, 32) if "norm" not in name else 32, np.float32)
        writer.add_tensor(f"blk.0.{name}", gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def test_a_gguf_file_says_what_its_config_does(tmp_path, read):
    sizes = {"embedding_length": 4096, "feed_forward_length": 14336, "context_length": 8192}
    sizes |= {"head_count": 32, "head_count_kv": [8, 8], "layer_norm_rms_eps": 1e-5}
    tensors = [("attn_q_norm.weight", "F32"), ("attn_q.weight", "F16")]
    path = write_gguf(tmp_path / "a.gguf", "llama", tensors, token_list=[*"abcd"], **sizes)
    same = {"rms_norm_eps": 1e-5, "use_qk_norm": True, "dtype": "float16", "vocab_size": 4}
    assert read_model(path, 2) == read(2, **same)


def test_a_gguf_file_of_latent_attention_and_quantised_experts(tmp_path):
    sizes = {"embedding_length": 7168, "feed_forward_length": 18432, "head_count": 64}
    sizes |= {"kv_lora_rank": 512, "key_length": 576, "key_length_mla": 192, "value_length": 512}
    sizes |= {"value_length_mla": 128, "rope_dimension_count": 64, "leading_dense_block_count": 1}
    sizes |= {"expert_count": 384, "expert_used_count": 8, "expert_feed_forward_length": 2048}
    tensors = [("ffn_up_exps.weight", "Q4_0"), ("attn_q_b.weight", "BF16")]
    model = read_model(write_gguf(tmp_path / "a.gguf", "deepseek2", tensors, **sizes), 4)
    assert (model.num_attention_heads, model.qk_nope_head_dim, model.v_head_dim) == (16, 128, 128)
    assert (model.num_experts, model.moe_intermediate_size) == (384, 512)
    assert (model.quantisation.weights, model.quantisation.attention) == ("'Q4_0'", "")


def test_a_gguf_file_that_cannot_be_read_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.gguf"
    write_gguf(path, "llama", [("attn_q.weight", "F16")], embedding_length=64, head_count=2)
    whole = path.read_bytes()
    for size in (4, 20, 70, len(whole) - 100):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match="not a model's configuration"):
            read_model(str(path), 1)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match=r"fib-apply\[gguf\]"):
        read_model(str(path), 1)
