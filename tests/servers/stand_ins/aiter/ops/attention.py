import torch
from server_maths import from_page_table, paged


def paged_attention_ragged(
    out, workspace_buffer, query, key_cache, value_cache, scale, kv_indptr, kv_page_indices,
    kv_last_page_lens, block_size, max_num_partitions, alibi_slopes, kv_cache_dtype,
    kv_cache_layout, logits_soft_cap, k_scale, v_scale, fp8_out_scale=None, partition_size=256,
    mtp=1,
):  # fmt: skip
    k, v = (x.transpose(1, 2) if kv_cache_layout == "HND" else x for x in (key_cache, value_cache))
    table = from_page_table(kv_indptr, kv_page_indices, kv_last_page_lens, block_size)
    scales = {} if kv_cache_dtype == "auto" else {"k_scale": k_scale, "v_scale": v_scale}
    starts = torch.arange(len(query) + 1)
    return paged(query, k, v, out, starts, *table, scale=scale, cap=logits_soft_cap, **scales)


def get_mla_metadata_info_v1(
    batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype, is_sparse, fast_mode=True,
    num_kv_splits=32, intra_batch_mode=False, max_split_per_batch=-1,
):  # fmt: skip
    return (2, torch.uint64), (batch_size + 1, torch.int32), *[((1, 8), torch.int32)] * 4


def get_mla_metadata_v1(
    seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens, num_heads_per_head_k, num_heads_k,
    is_causal, work_metadata_ptrs, work_info_set, work_indptr, reduce_indptr, reduce_final_map,
    reduce_partial_map, page_size=1, kv_granularity=16, max_seqlen_qo=-1, uni_seqlen_qo=-1,
    fast_mode=True, topk=-1, max_split_per_batch=-1, intra_batch_mode=False,
    is_cp_round_robin=False, dtype_q=None, dtype_kv=None,
):  # fmt: skip
    work_indptr[: len(seqlens_kv_indptr)] = seqlens_kv_indptr


# SGLang imports the rest, and calls them only on gfx950.
def get_ps_metadata_info_v1(batch_size, num_head_k, max_qlen, qlen_granularity=256):
    raise NotImplementedError


def get_ps_metadata_v1(
    seqlens_qo_indptr, pages_kv_indptr, context_lens, gqa_ratio, num_heads_k, work_metadata_ptrs,
    work_indptr, work_info, reduce_indptr, reduce_final_map, reduce_partial_map,
    qhead_granularity=1, qlen_granularity=256, kvlen_granularity=16, block_size=16, is_causal=True,
):  # fmt: skip
    raise NotImplementedError


def mla_prefill_ps_asm_fwd(
    Q, K, V, qo_indptr, kv_indptr, kv_page_indices, work_indptr, work_info_set, max_seqlen_q,
    softmax_scale, is_causal, splitData, splitLse, output, q_scale=None, k_scale=None, v_scale=None,
):  # fmt: skip
    raise NotImplementedError


def mla_reduce_v1(
    partial_output, partial_lse, reduce_indptr, reduce_final_map, reduce_partial_map, max_seqlen_q,
    num_kv_splits, final_output, final_lse=None,
):  # fmt: skip
    raise NotImplementedError
