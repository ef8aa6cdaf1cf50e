from server_maths import experts


def fused_experts_impl(
    hidden_states, w1, w2, topk_weights, topk_ids, activation="silu",
    apply_router_weight_on_input=False,
):  # fmt: skip
    inputs = hidden_states, w1, w2, topk_weights, topk_ids
    return hidden_states.copy_(experts(*inputs, hidden_states.dtype, activation))
