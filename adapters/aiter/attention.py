"""aiter's paged decode and prefill, which are SGLang's defaults, and its other attention calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Form, Reading, require
from fib_apply.adapters.batches import (
    CSR,
    LONG,
    RAGGED,
    TABLE,
    Attention,
    Batch,
    Index,
    Options,
    first_of,
    unified_arguments,
)
from fib_apply.adapters.unplanned import Unplanned, reading, window_of
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill

PARTITION = 256  # keys in a split of aiter's decode


class RaggedPagedDecode(Unplanned):
    name = "aiter_paged_decode"
    target = "aiter.ops.attention:paged_attention_ragged"
    addressing, op_class, op_classes = CSR, GqaDecode, (GqaDecode,)
    layouts = ("NHD", "HND")
    ignored = ("workspace_buffer", "max_num_partitions", "partition_size")

    @staticmethod
    def read(
        out: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        scale: float,
        kv_indptr: Tensor,
        kv_page_indices: Tensor,
        kv_last_page_lens: Tensor,
        block_size: int,
        alibi_slopes: Tensor | None,
        kv_cache_dtype: str,
        kv_cache_layout: str,
        logits_soft_cap: float,
        k_scale: Tensor,
        v_scale: Tensor,
    ) -> Reading:
        require(alibi_slopes is None, "alibi_slopes was given")
        layout, fp8 = kv_cache_layout, key_cache.itemsize == 1
        names = ("fp8", "fp8_e4m3") if fp8 else ("auto",)
        require(kv_cache_dtype in names, "kv_cache_dtype is not the cache's, or not e4m3")
        paged = layout in ("NHD", "HND") and key_cache.ndim == 4
        require(paged and key_cache.shape[1 + layout.index("N")] == block_size, "the layout is odd")
        last = kv_last_page_lens if block_size > 1 else None
        index = Index(None, kv_indptr, kv_page_indices, last, *((k_scale, v_scale) if fp8 else ()))
        options = Options(CSR, scale, soft_cap=logits_soft_cap, layout=layout)
        return reading(Batch(query, key_cache, value_cache, out, index), options, 1, 0)

    def serves(self, op: Any) -> bool:
        return super().serves(op) and op.window_left < 0

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        assert isinstance(op, GqaDecode)
        (q, k, v, out, index, _), partitions = batch, -(-maxima[1] // PARTITION)
        each = op.head_dim * q.itemsize + 8  # a split's output, its greatest score and its sum
        workspace = q.new_empty(q.shape[:2].numel() * partitions * each, dtype=torch.uint8)
        last = index.starts.new_ones(len(q)) if index.lengths is None else index.lengths
        table = (index.starts, index.indices, last, op.page_size, partitions)
        options = (None, "fp8" if op.kv_dtype else "auto", op.layout, op.soft_cap)
        return (out, workspace, q, k, v, sm_scale, *table, *options, *batch.scales()), {}


class PagedPrefillCall(Unplanned):
    name = "aiter_paged_prefill"
    target = "aiter.ops.mha:mha_batch_prefill_func"
    addressing, op_class, op_classes = CSR, PagedPrefill, (PagedPrefill,)
    takes_fp8, sinks_parameter = False, "sink_ptr"

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        kv_indptr: Tensor,
        kv_page_indices: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float | None,
        logits_soft_cap: float,
        causal: bool,
        window_size: Sequence[int],
        out: Tensor | None,
        kv_last_page_lens: Tensor | None = None,
        sink_ptr: Tensor | None = None,
    ) -> Reading:
        require(len(kv_indptr) == len(cu_seqlens_q), "the index tensors do not describe one batch")
        index = Index(cu_seqlens_q, kv_indptr, kv_page_indices, kv_last_page_lens, sinks=sink_ptr)
        window = window_of(window_size, causal)
        options = Options(CSR, softmax_scale, window, logits_soft_cap, causal, decodes=False)
        return reading(Batch(q, k, v, out, index), options, max_seqlen_q, max_seqlen_k)

    def serves(self, op: Any) -> bool:
        """aiter neither says nor tests what a cap does to sinks."""
        return super().serves(op) and not (op.sinks and op.soft_cap)

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        q, k, v, out, index, _ = batch
        options = _options(op, sm_scale, out)
        if index.lengths is None:
            k, v = k[:, 0], v[:, 0]
        else:
            options["kv_last_page_lens"] = index.lengths
        # aiter reads a whole tile of indices, even past their end.
        indices = torch.cat([index.indices, index.indices.new_zeros(PARTITION)])
        return (q, k, v, index.query_starts, index.starts, indices, *maxima), options


class Varlen(Unplanned):
    name = "aiter_ragged_prefill"
    target = "aiter.ops.mha:flash_attn_varlen_func"
    addressing, op_class, op_classes = RAGGED, RaggedPrefill, (RaggedPrefill,)
    takes_fp8, sinks_parameter = False, "sink_ptr"

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float | None,
        logits_soft_cap: float,
        causal: bool,
        window_size: Sequence[int],
        out: Tensor | None,
        sink_ptr: Tensor | None = None,
    ) -> Reading:
        window = window_of(window_size, causal)
        options = Options(RAGGED, softmax_scale, window, logits_soft_cap, causal, decodes=False)
        batch = Batch(q, k, v, out, Index(cu_seqlens_q, cu_seqlens_k, sinks=sink_ptr))
        return reading(batch, options, max_seqlen_q, max_seqlen_k)

    def serves(self, op: Any) -> bool:
        """Its assembly kernels drop sinks, and take any call whose keys all fit in the window."""
        assembly = op.dtype == "bfloat16" and getattr(op, "head_dim", 0) in (128, 192)
        return super().serves(op) and not (op.sinks and (op.soft_cap or assembly))

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        q, k, v, out, index, _ = batch
        return (q, k, v, index.query_starts, index.starts, *maxima), _options(op, sm_scale, out)


class AiterUnified(Unplanned):
    name = "aiter_unified_attention"
    target = "aiter.ops.triton.attention.unified_attention:unified_attention"
    addressing, op_class, op_classes = TABLE, GqaDecode, (GqaDecode, PagedPrefill)
    sinks_parameter = "sinks"

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor,
        max_seqlen_q: int,
        seqused_k: Tensor,
        max_seqlen_k: int,
        softmax_scale: float,
        causal: bool,
        window_size: Sequence[int],
        block_table: Tensor,
        softcap: float,
        q_descale: Tensor | None,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
        sinks: Tensor | None = None,
    ) -> Reading:
        require(q_descale is None, "q_descale was given")
        require(causal is True, "the call is not causal")
        # Unlike vLLM's, it applies the scales to a cache of any dtype.
        scales = first_of(k_descale), first_of(v_descale)
        index = Index(cu_seqlens_q, None, block_table, seqused_k, *scales, sinks)
        flags = (LONG,) if seqused_k.dtype is torch.int64 else ()
        window = window_of(window_size, causal)
        options = Options(TABLE, softmax_scale, window, softcap, flags=flags)
        return reading(Batch(q, k, v, out, index), options, max_seqlen_q, max_seqlen_k)

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        return (*unified_arguments(op, batch, sm_scale, maxima), *batch.small[4:6]), {}


def _options(op: Attention, sm_scale: float, out: Tensor | None) -> dict[str, Any]:
    assert not isinstance(op, GqaDecode)
    options = {"softmax_scale": sm_scale, "logits_soft_cap": op.soft_cap, "causal": op.causal}
    return options | {"window_size": (op.window_left, -1), "out": out}


ADAPTERS = (RaggedPagedDecode(), PagedPrefillCall(), Varlen(), AiterUnified())
