"""The share of a decode step's memory traffic that passes through calls which we can serve.

    python -m tests.benchmarks.step_shares

These are bytes, not times, and it needs no GPU. The sizes are those of transformers' default
configurations, on one rank. A part counts if `tune --model` makes its call in that server's form
and no adapter declines it. vLLM, SGLang and aiter are the tests' stand-ins.
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import transformers

import fib_apply
from fib_apply import cpu_backend, settings
from fib_apply.tuning.model import read_model
from fib_apply.tuning.model_calls import ModelCalls

BATCH, CONTEXT, SERVERS = 16, 4096, ("sglang-rocm", "vllm-rocm", "sglang", "vllm")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
QWEN = {"num_hidden_layers": 48, "head_dim": 128}
# Each one's configuration, how its weights are published, and its ranks.
MODELS = {
    "DeepSeek-V3": (transformers.DeepseekV3Config(), FP8, 8),
    "Qwen3-30B-A3B": (transformers.Qwen3MoeConfig(**QWEN), FP8, 1),
    "gpt-oss-120b": (transformers.GptOssConfig(), MXFP4, 1),
}
BYTES = {"": 2, "block": 1, "'mxfp4'": 17 / 32}  # of a weight, with its share of the scales


def traffic(model, config):
    """By the names that `ModelCalls` gives the parts. Activations are too small to count."""
    hidden, heads, layers = model.hidden_size, model.num_attention_heads, config.num_hidden_layers
    dense, parts = getattr(config, "first_k_dense_replace", 0), Counter()

    def product(weights, scaling=""):
        parts["the quantised products" if scaling else "the products"] += weights * BYTES[scaling]

    if latent := model.kv_lora_rank:
        token, key = (
            latent + model.qk_rope_head_dim,
            model.qk_nope_head_dim + model.qk_rope_head_dim,
        )
        weights = hidden * (model.q_lora_rank + token + heads * model.v_head_dim)
        weights += model.q_lora_rank * heads * key
        absorbed = heads * latent * (model.qk_nope_head_dim + model.v_head_dim)
        parts["MLA's products for each head"] = layers * absorbed * 2
        parts["MLA decode"] = layers * BATCH * CONTEXT * token * 2
    else:
        token = 2 * model.num_key_value_heads * model.head_dim
        weights = hidden * (token + 2 * heads * model.head_dim)
        read = sum(window or CONTEXT for window in model.windows) / len(model.windows)
        parts["decode attention"] = layers * BATCH * read * token * 2
    product(layers * weights, model.quantisation.attention)
    sparse, scaling = layers - dense, model.quantisation.weights
    if inner := dense * model.intermediate_size + sparse * model.shared_expert_intermediate_size:
        product(3 * hidden * inner, scaling)
    product(hidden * (model.vocab_share + sparse * model.num_experts))
    unchosen = (1 - model.num_experts_per_tok / model.num_experts) ** BATCH  # at random
    experts = sparse * model.num_experts * (1 - unchosen)
    parts["the routed experts"] = (
        experts * 3 * hidden * model.moe_intermediate_size * BYTES[scaling]
    )
    return parts


def left_out(model, server):
    """With few experts and words, which changes no verdict, so that a CPU can make the calls."""
    few = {"num_experts": 16, "vocab_size": 1024, "vocab_share": 1024}
    calls = ModelCalls(model.model_copy(update=few), server, 0)
    with tempfile.TemporaryDirectory() as folder, fib_apply.enable_tracing(folder):
        calls.step(BATCH, 16, decoding=True)
    return calls.left_out


def main():
    sys.path.append(str(Path(__file__).parents[1] / "servers" / "stand_ins"))
    os.environ[settings.PATCH_TORCH] = "1"
    cpu_backend.install()
    for name, (config, quantisation, ranks) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            config.quantization_config = quantisation
            config.save_pretrained(folder)
            model = read_model(folder, ranks)
        parts = traffic(model, config)
        shares = {part: size / parts.total() for part, size in parts.items()}
        print(f"{name}, one of {ranks} ranks: {parts.total() / 1e9:.1f} GB a step")
        print(" ", ", ".join(f"{part} {share:.0%}" for part, share in shares.items()))
        for server in SERVERS:
            missed = {part: why for part, why in left_out(model, server).items() if part in parts}
            print(f"  {server}: {1 - sum(map(shares.get, missed)):.0%}, without {missed}")


if __name__ == "__main__":
    main()
