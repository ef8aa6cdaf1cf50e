"""Reads a `config.json` or a GGUF file's metadata, under the names that `config.json` uses."""

import json
from pathlib import Path
from typing import Any

from fib_apply.data import files
from fib_apply.errors import UserError

Fields = dict[str, Any]
_TEXT = ("text_config", "llm_config", "language_config")
_GGUF_NAMES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.indexer.top_k": "index_topk",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "rope.dimension_count": "rotary_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
    "ssm.state_size": "ssm_state_size",
}
# What the presence of a layer's tensor says.
_GGUF_TENSORS = {"attn_q_norm.weight": "use_qk_norm", "attn_q.bias": "qkv_bias"}
_GGUF_TENSORS |= {"attn_output.bias": "attention_bias", "attn_sinks.weight": "sinks"}


def read_fields(path: Path) -> Fields:
    """Those that are not null. Raises ValueError for any other kind of file."""
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    fields = _of_gguf(path) if is_gguf else _of_json(path)
    return {name: value for name, value in fields.items() if value is not None}


def _of_json(path: Path) -> Fields:
    if not isinstance(outer := json.loads(files.read_document(path)), dict):
        raise ValueError("it holds no JSON object")
    text: Fields = next((outer[name] for name in _TEXT if isinstance(outer.get(name), dict)), {})
    shared = ("model_type", "dtype", "torch_dtype", "quantization_config", "vision_config")
    fields = {name: outer.get(name) for name in (*shared, "audio_config")} if text else outer
    return fields | {name: value for name, value in text.items() if value is not None}


def _of_gguf(path: Path) -> Fields:
    try:
        import gguf
    except ImportError:
        raise UserError(f"{path} is a GGUF file: `pip install 'fib-apply[gguf]'`") from None
    try:
        reader = gguf.GGUFReader(path)
        kind = reader.fields["general.architecture"].contents()
    except (IndexError, KeyError):
        raise ValueError("it is cut short, or is not the first part of a split file") from None

    def value(name: str) -> Any:
        field = reader.get_field(f"{kind}.{name}")
        given = field.contents() if field else None
        if isinstance(given, list) and len(set(given)) == 1:  # one for each layer
            given = given[0]
        # 1e-6 is stored as the nearest float32, which would name another definition.
        return float(f"{given:.6g}") if isinstance(given, float) else given

    fields = {ours: value(theirs) for theirs, ours in _GGUF_NAMES.items()} | {"model_type": kind}
    if tokens := reader.get_field("tokenizer.ggml.tokens"):
        fields["vocab_size"] = fields["vocab_size"] or len(tokens.data)
    if fields["kv_lora_rank"] and (rope := fields["rotary_dim"]):
        keys, values = (
            value(f"attention.{x}_length_mla") or value(f"attention.{x}_length")
            for x in ("key", "value")
        )
        fields |= {"qk_rope_head_dim": rope, "v_head_dim": values}
        fields["qk_nope_head_dim"] = keys and keys - rope
    layers = [each for each in reader.tensors if each.name.startswith("blk.")]
    names = {each.name.split(".", 2)[-1] for each in layers}
    fields |= {ours: True for theirs, ours in _GGUF_TENSORS.items() if theirs in names}
    matrices = {each.name: each.tensor_type.name for each in layers if len(each.shape) > 1}
    if "F16" in matrices.values():
        fields["dtype"] = "float16"
    if packed := {n: x for n, x in matrices.items() if x not in ("F32", "F16", "BF16")}:
        plain = [] if any(".attn_" in name for name in packed) else ["self_attn"]
        method = "/".join(sorted(set(packed.values())))
        fields["quantization_config"] = {"quant_method": method, "ignore": plain}
    return fields
