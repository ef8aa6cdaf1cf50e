import torch
from server_maths import from_page_table, paged


def mha_batch_prefill_func(
    q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1), alibi_slopes=None,
    deterministic=False, return_lse=False, return_attn_probs=False, out=None,
    kv_last_page_lens=None, block_table=None, seqlen_k=None, q_descale=None, k_descale=None,
    v_descale=None, kv_block_descale=None, sink_ptr=None, sink_size=0,
):  # fmt: skip
    k, v = (x[:, None] if x.ndim == 3 else x for x in (k, v))
    table = from_page_table(kv_indptr, kv_page_indices, kv_last_page_lens, k.shape[1])
    options = {"scale": softmax_scale, "causal": causal, "cap": logits_soft_cap, "sinks": sink_ptr}
    out = q.new_empty(*q.shape[:2], v.shape[-1]) if out is None else out
    return paged(q, k, v, out, cu_seqlens_q, *table, left=window_size[0], **options)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q=0, dropout_p=0.0,
    softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0), bias=None,
    alibi_slopes=None, deterministic=False, return_lse=False, return_attn_probs=False,
    how_v3_bf16_cvt=1, block_table=None, out=None, cu_seqlens_q_padded=None,
    cu_seqlens_k_padded=None, sink_ptr=None,
):  # fmt: skip
    table = from_page_table(cu_seqlens_k, torch.arange(len(k)), None, 1)
    options = {"scale": softmax_scale, "causal": causal, "cap": logits_soft_cap, "sinks": sink_ptr}
    out = q.new_empty(*q.shape[:2], v.shape[-1]) if out is None else out
    k, v = k[:, None], v[:, None]
    return paged(q, k, v, out, cu_seqlens_q, *table, left=window_size[0], **options)


def flash_attn_varlen_fp8_pertensor_func(
    q, k, v, q_descale, k_descale, v_descale, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
    max_seqlen_k, min_seqlen_q=0, logits_soft_cap=0.0, causal=False, window_size=(-1, -1, 0),
    softmax_scale=None, sink_ptr=None,
):  # fmt: skip
    raise NotImplementedError("SGLang imports this, and calls it only on gfx950")
