import itertools

from server_maths import paged


def chunked_prefill_paged_decode(
    query, key, value, output, kv_cache_dtype, key_cache, value_cache, block_table,
    query_start_loc, seq_lens, max_seq_len, max_query_len, k_scale, v_scale, alibi_slopes=None,
    sliding_window=None, sm_scale=None, output_scale=None, sinks=None, is_block_table_ptr=False,
    use_interleaved_v_cache=False, causal=True,
):  # fmt: skip
    pages, heads, width, size = value_cache.shape
    run = key_cache.shape[4] if use_interleaved_v_cache else size
    k = key_cache.movedim(3, 1).flatten(3)
    v = value_cache.reshape(pages, heads, -1, width, run).movedim((2, 4), (1, 2)).flatten(1, 2)
    scales = {"k_scale": k_scale, "v_scale": v_scale} if "fp8" in kv_cache_dtype else {}
    options = {"scale": sm_scale, "left": (sliding_window or 0) - 1, "causal": causal, **scales}
    if max_query_len > 1 and key is not None:  # for requests of several queries, these count
        k, v = (x.double() * scales.get(name, 1) for x, name in ((k, "k_scale"), (v, "v_scale")))
        options |= dict.fromkeys(scales)
        starts = query_start_loc.tolist()
        for n, (first, end) in enumerate(itertools.pairwise(starts)):
            for row in range(first, end) if end - first > 1 else ():
                page, token = divmod(int(seq_lens[n]) - end + row, size)
                at = block_table[n, page], token
                k[at], v[at] = key[row], value[row]
    paged(
        query, k, v, output, query_start_loc, block_table, seq_lens.tolist(), sinks=sinks, **options
    )
