from server_maths import experts
from sglang.srt.runtime_context import get_exec  # noqa: F401

_use_aiter = False


def fused_experts_impl(
    hidden_states, w1, w2, topk_weights, topk_ids, b1=None, b2=None, inplace=False,
    activation="silu", is_gated=True, apply_router_weight_on_input=False, use_fp8_w8a8=False,
    use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False, per_channel_quant=False,
    w1_scale=None, w2_scale=None, w1_zp=None, w2_zp=None, a1_scale=None, a2_scale=None,
    block_shape=None, no_combine=False, routed_scaling_factor=None, gemm1_alpha=None,
    gemm1_limit=None, filter_expert=True, swiglu_limit=None, gate_up_interleaved=True, a1_q=None,
    fuse_swiglu_interleaved=False, defer_sum=False, no_combine_keep_router_weight=False,
    w2_block_shape=None,
):  # fmt: skip
    shares = topk_weights * (routed_scaling_factor or 1)
    maths = hidden_states.dtype, activation, (w1_scale, w2_scale)
    result = experts(hidden_states, w1, w2, shares, topk_ids, *maths)
    return hidden_states.copy_(result) if inplace else result
