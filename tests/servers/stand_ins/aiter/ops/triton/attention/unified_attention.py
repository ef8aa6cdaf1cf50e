from server_maths import paged


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, q_scales=None,
    alibi_slopes=None, output_scale=None, qq_bias=None, sinks=None, shuffled_kv_cache=False,
    skip_reduce=False,
):  # fmt: skip
    assert causal
    options = {"scale": softmax_scale, "left": window_size[0], "cap": softcap}
    options |= {"k_scale": k_descale, "v_scale": v_descale, "sinks": sinks}
    return paged(q, k, v, out, cu_seqlens_q, block_table, seqused_k.tolist(), **options)
