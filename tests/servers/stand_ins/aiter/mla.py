import torch
from server_maths import attend, from_page_table


def mla_decode_fwd(
    q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q, page_size=1,
    nhead_kv=1, sm_scale=None, logit_cap=0.0, num_kv_splits=None, num_kv_splits_indptr=None,
    work_meta_data=None, work_indptr=None, work_info_set=None, reduce_indptr=None,
    reduce_final_map=None, reduce_partial_map=None, q_scale=None, kv_scale=None,
    intra_batch_mode=False, return_logits=False, return_lse=False, g_kv_indptr=None,
    cp_world_size=1, cp_rank=0, causal=True,
):  # fmt: skip
    """With a schedule, it takes its lengths from there, as the real kernel does."""
    starts = kv_indptr if work_meta_data is None else work_indptr
    kv_buffer = kv_buffer.double() * (kv_scale if kv_buffer.itemsize == 1 else 1)
    _attend(q, kv_buffer, o, qo_indptr, starts, kv_indices, kv_last_page_lens, sm_scale)
    return torch.rand(len(q), 3, *o.shape[1:], device=q.device), None


def mla_prefill_fwd(
    q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
    sm_scale=None, logit_cap=0.0, num_kv_splits=None,
):  # fmt: skip
    _attend(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, sm_scale)
    return o, torch.rand(len(q), 1, q.shape[1], 1, device=q.device)


def _attend(q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, sm_scale):
    rows = qo_indptr.tolist()
    table = from_page_table(kv_indptr, kv_indices, kv_last_page_lens, kv_buffer.shape[1])
    for first, end, pages, length in zip(rows, rows[1:], *table, strict=False):
        if end > first:
            keys = kv_buffer[pages].flatten(0, 1)[:length]
            o[first:end] = attend(q[first:end], keys, keys[..., : o.shape[2]], sm_scale)
