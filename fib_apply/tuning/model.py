"""One rank's share of a model's layers, from what its file says."""

import re
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AliasChoices, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from fib_apply.errors import UserError
from fib_apply.tuning.model_files import Fields, read_fields

_SCALINGS = {"tensor": "tensor", "channel": "row", "block": "block"}
_GEMMA: Fields = {"gemma_norm": True, "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256}
_QWEN: Fields = {"use_sliding_window": False}
# What a type's code does, or takes by default, and its files leave unsaid. A file overrules it, and
# a type need not be here. The keys lack punctuation, in which GGUF's names differ.
_UNSAID: dict[str, Fields] = {
    "llama|mistral|mixtral|phi3|deepseekv?[23]|kimik2|glm4moe": {},
    "qwen2(moe)?": _QWEN | {"qkv_bias": True},
    "qwen3": _QWEN | {"use_qk_norm": True, "head_dim": 128},
    "qwen3moe": _QWEN | {"use_qk_norm": True},
    "gptoss": {"sinks": True, "sliding_window_pattern": 2, "swiglu_limit": 7.0},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3(text)?": _GEMMA
    | {"use_qk_norm": True, "sliding_window_pattern": 6, "vocab_size": 262208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4},
    "llama4(text)?": {"rope_interleave": True, "n_shared_experts": 1, "attention_chunk_size": 8192}
    | {"weighs_input": True},
}
_OTHER_PARTS = {
    "vision_config": "the vision encoder",
    "audio_config": "the audio encoder",
    "num_nextn_predict_layers": "the layers that predict further tokens",
    "attention_chunk_size": "the chunks of local attention, which is traced as full attention",
    "index_topk": "the indexer of sparse attention, which is traced as dense attention",
    "ssm_state_size": "the state-space layers",
    "mamba_d_state": "the state-space layers",
}


def _named(*names: str, default: Any = 0) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class Quantisation(pydantic.BaseModel):
    weights: str = ""  # how fp8 is scaled, or in quotes the file's name for another method
    attention: str = ""  # the same of attention's projections, which are often exempt
    fp8_cache: bool = False


class Model(pydantic.BaseModel):
    """Fields have the names of `config.json`. A size of 0 says that there is no such part."""

    hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: NonNegativeInt = 0
    head_dim: NonNegativeInt = 0
    vocab_size: NonNegativeInt = 0
    max_position_embeddings: PositiveInt = 128 << 10
    dtype: str = _named("dtype", "torch_dtype", default="bfloat16")
    quantisation: Quantisation = Quantisation()

    rms_norm_eps: NonNegativeFloat = 1e-6
    gemma_norm: bool = False
    use_qk_norm: bool = False
    rotary_dim: NonNegativeInt = 0
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1)] = 1
    rope_interleave: bool = False
    qkv_bias: bool = _named("qkv_bias", "attention_bias", default=False)
    windows: list[NonNegativeInt] = [0]  # of each kind of layer; 0 for full attention
    attn_logit_softcapping: NonNegativeFloat = 0
    sinks: bool = False

    kv_lora_rank: NonNegativeInt = 0
    q_lora_rank: NonNegativeInt = 0
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128

    hidden_act: str = _named("hidden_activation", "hidden_act", default="silu")
    intermediate_size: NonNegativeInt = _named("intermediate_size_mlp", "intermediate_size")
    num_experts: NonNegativeInt = _named("num_experts", "num_local_experts", "n_routed_experts")
    num_experts_per_tok: PositiveInt = _named("num_experts_per_tok", "experts_per_token", default=1)
    moe_intermediate_size: NonNegativeInt = _named("moe_intermediate_size", "intermediate_size")
    n_shared_experts: NonNegativeInt = 0
    shared_expert_intermediate_size: NonNegativeInt = 0
    swiglu_limit: NonNegativeFloat = 0
    weighs_input: bool = False  # whether the router's weights scale the experts' input
    routed_scaling_factor: float = 1

    vocab_share: int = 0  # the rows of the output layer that a rank holds
    left_out: list[str] = []

    def share(self, ranks: int) -> "Model":
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        names = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
        sizes = {name: getattr(self, name) for name in names}
        # With more ranks than KV heads, each rank holds a copy of one.
        uneven = max(kv_heads, ranks) % min(kv_heads, ranks)
        if uneven or any(size % ranks for size in (heads, *sizes.values())):
            widths = " and ".join(str(size) for size in sizes.values() if size) or "nothing"
            raise UserError(
                f"--tp {ranks} does not divide {heads} heads, {kv_heads} KV heads and an MLP of "
                f"{widths}"
            )
        shares = {name: size // ranks for name, size in sizes.items()}
        shares["num_attention_heads"] = heads // ranks
        shares["num_key_value_heads"] = max(kv_heads // ranks, 1)
        shares["vocab_share"] = -(-self.vocab_size // ranks)
        return self.model_copy(update=shares)


def read_model(given: str, ranks: int) -> Model:
    """`given` is a `config.json`, its folder, or a GGUF file."""
    path = Path(given).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise UserError(
            f"{path} is missing. --model takes a config.json, its folder, or a GGUF file."
        )
    try:
        model = _parse(read_fields(path))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{path}: {first['loc'][0]}: {first['msg']}. "
            "For other models, trace the server: `fib-apply tune -- COMMAND`."
        ) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a model's configuration: {error}") from None
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    if heads % kv_heads:
        raise UserError(f"{path}: {heads} heads do not divide among {kv_heads} KV heads")
    return model.share(ranks)


def _parse(stated: Fields) -> Model:
    kind = stated.get("model_type", "")
    plain = re.sub("[-_]", "", kind)
    unsaid = next((x for pattern, x in _UNSAID.items() if re.fullmatch(pattern, plain)), None)
    fields = (unsaid or {}) | stated.get("rope_parameters", {}) | stated
    left_out = [part for name, part in _OTHER_PARTS.items() if fields.get(name)]
    if unsaid is None:
        left_out.append(f"what {kind!r} models do without their file saying so, such as a q norm")
    if "rms_norm_eps" not in fields and {"layer_norm_eps", "layer_norm_epsilon"} & set(fields):
        left_out.append("the norms, which are not RMS norms")
        fields["rms_norm_eps"] = 0
    known = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
    left_out += [f"the {x!r} layers" for x in sorted(set(fields.get("layer_types", ())) - known)]
    derived = {"windows": _windows(fields), "quantisation": _quantisation(fields)}
    model = Model.model_validate(fields | derived | {"left_out": left_out})

    heads = model.num_attention_heads
    model.num_key_value_heads = model.num_key_value_heads or heads
    model.head_dim = model.head_dim or model.hidden_size // heads
    model.rotary_dim = model.rotary_dim or int(model.head_dim * model.partial_rotary_factor)
    model.windows = sorted({x if x < model.max_position_embeddings else 0 for x in model.windows})
    if model.kv_lora_rank:
        model.num_key_value_heads, model.rope_interleave = 1, fields.get("rope_interleave", True)
    if not model.num_experts:
        model.moe_intermediate_size = 0
    elif not _has_dense_layers(fields):
        model.intermediate_size = 0
    shared = model.n_shared_experts * model.moe_intermediate_size
    model.shared_expert_intermediate_size = model.shared_expert_intermediate_size or shared
    return model


def _windows(fields: Fields) -> list[Any]:
    window = fields.get("sliding_window", 0) if fields.get("use_sliding_window", True) else 0
    if kinds := fields.get("layer_types"):
        return [window if kind == "sliding_attention" else 0 for kind in kinds]
    mixed = fields.get("sliding_window_pattern") or fields.get("max_window_layers")
    return [0, window] if mixed else [window]


def _has_dense_layers(fields: Fields) -> bool:
    steps = (fields.get(name, 1) for name in ("decoder_sparse_step", "interleave_moe_layer_step"))
    listed = fields.get("first_k_dense_replace") or fields.get("mlp_only_layers")
    return bool(listed) or max(steps) > 1 or "dense" in fields.get("mlp_layer_types", ())


def _quantisation(fields: Fields) -> Quantisation:
    """From the forms of transformers, compressed-tensors, Quark and ModelOpt."""
    if not (config := fields.get("quantization_config")):
        return Quantisation()
    method = str(config.get("quant_algo") or config.get("quant_method", "an unnamed method"))
    groups: list[Fields] = [*(config.get("config_groups") or {}).values(), {}]
    group = groups[0].get("weights") or {}
    quark = (config.get("global_quant_config") or {}).get("weight") or {}
    scales = None
    if method.lower() == "fp8":
        scales = "block" if config.get("weight_block_size") else "tensor"
    elif method == "fbgemm_fp8":
        scales = "channel"
    elif (group.get("type"), group.get("num_bits")) == ("float", 8):
        scales = group.get("strategy", "tensor")
    elif quark.get("dtype") == "fp8_e4m3":
        scales = quark.get("qscheme", "").removeprefix("per_")
    blocks = config.get("weight_block_size") or group.get("block_structure") or [128, 128]
    if blocks != [128, 128]:
        scales, method = None, f"fp8 in blocks of {blocks}"
    weights = _SCALINGS.get(scales or "", repr(method))
    lists = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude")
    exempt = [name for each in lists for name in config.get(each) or ()]
    plain = any(re.search(r"self_attn(\.o_proj|\.?\*)?$", x) and "vis" not in x for x in exempt)
    cache = config.get("kv_cache_scheme") or {}
    fp8_cache = (cache.get("type"), cache.get("num_bits")) == ("float", 8)
    return Quantisation(weights=weights, attention="" if plain else weights, fp8_cache=fp8_cache)
