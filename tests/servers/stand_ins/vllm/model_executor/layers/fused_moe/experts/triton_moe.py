import enum
from types import SimpleNamespace

from server_maths import experts

MoEActivation = enum.Enum("MoEActivation", {x.upper(): x for x in ("silu", "gelu", "swigluoai")})


def is_deep_gemm_e8m0_used():
    return False


class TritonExperts:
    _lora_context = post_gemm2_hook = w1_bias = w2_bias = None

    def __init__(self, moe_config, quant_config, *, defer_finalize=False):
        vars(self).update(quant_config, defer_finalize=defer_finalize)
        self.activation_config = SimpleNamespace(clamp_limit=moe_config.swiglu_limit)

    def apply(
        self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts,
        expert_map, a1q_scale, a2_scale, workspace13, workspace2, expert_tokens_meta,
        apply_router_weight_on_input,
    ):  # fmt: skip
        ids = topk_ids if expert_map is None else expert_map[topk_ids]
        maths = output.dtype, activation.value, (self.w1_scale, self.w2_scale), a1q_scale
        output.copy_(experts(hidden_states, w1, w2, topk_weights, ids, *maths))
