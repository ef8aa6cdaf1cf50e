import enum

from server_maths import experts, shuffle

ActivationType = enum.Enum("ActivationType", "Silu Gelu Swiglu")
QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128")


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False, w1_scale=None, w2_scale=None, a1_scale=None,
    a2_scale=None, block_size_M=None, num_local_tokens=None, moe_sorting_dispatch_policy=0,
    dtype=None, hidden_pad=0, intermediate_pad=0, bias1=None, bias2=None, splitk=0,
    swiglu_limit=None, beta=None, linear_beta=None, gate_mode="separated", shared_w1=None,
    shared_w2=None, shared_w1_scale=None, shared_w2_scale=None, shared_expert_id=-1,
    stage2_scatter=None,
):  # fmt: skip
    weights = (shuffle(each, undo=True) for each in (w1, w2))
    maths = dtype or hidden_states.dtype, activation.name.lower(), (w1_scale, w2_scale)
    return experts(hidden_states, *weights, topk_weight, topk_ids, *maths)
