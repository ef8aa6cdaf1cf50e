import enum

from server_maths import paged

KVQuantMode = enum.IntEnum("KVQuantMode", "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD", start=0)


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, seq_threshold_3D=None,
    num_par_softmax_segments=None, softmax_segm_output=None, softmax_segm_max=None,
    softmax_segm_expsum=None, alibi_slopes=None, output_scale=None, qq_bias=None, sinks=None,
    mm_prefix_range=None, rswa_prefix_lens=None, rswa_window=None, use_alibi_sqrt=False,
    kv_quant_mode=KVQuantMode.NONE, k_scale_cache=None, v_scale_cache=None, chunk_lookback=-1,
    use_td=False, mm_prefix_clamp_sliding_window=False, window_aware_segments=True,
):  # fmt: skip
    options = {"scale": softmax_scale, "causal": causal, "left": window_size[0], "cap": softcap}
    if kv_quant_mode == KVQuantMode.FP8_PER_TENSOR:
        options |= {"k_scale": k_descale, "v_scale": v_descale}
    paged(q, k, v, out, cu_seqlens_q, block_table, seqused_k.tolist(), sinks=sinks, **options)
