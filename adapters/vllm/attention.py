"""`chunked_prefill_paged_decode`, vLLM's default on ROCm, and its `unified_attention`."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fib_apply.adapters.base import Arguments, Form, Reading, require
from fib_apply.adapters.batches import (
    FRESH,
    INTERLEAVED,
    OUT,
    PACKED,
    TABLE,
    Attention,
    Batch,
    Index,
    Options,
    first_of,
    unified_arguments,
)
from fib_apply.adapters.unplanned import MOST_TOKENS, Unplanned, reading, window_of
from fib_apply.ops.base import Op
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.sizes import power_above

FP8_PER_TENSOR = 1  # a `KVQuantMode`, of which 0 is none
SPLIT = "split_"  # starts a flag with the most requests to split, their rows, and their segments


class ChunkedPrefillPagedDecode(Unplanned):
    name = "vllm_paged_decode"
    target = "vllm.v1.attention.ops.chunked_prefill_paged_decode:chunked_prefill_paged_decode"
    addressing, op_class, op_classes = TABLE, GqaDecode, (GqaDecode, PagedPrefill)
    returns_output, sinks_parameter = False, "sinks"
    ignored = ("max_seq_len",)
    usual_flags = (OUT, PACKED)

    @staticmethod
    def read(
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        output: Tensor,
        kv_cache_dtype: str,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        query_start_loc: Tensor,
        seq_lens: Tensor,
        max_query_len: int,
        k_scale: Tensor,
        v_scale: Tensor,
        sliding_window: int | None,
        sm_scale: float | None,
        sinks: Tensor | None = None,
        use_interleaved_v_cache: bool = False,
    ) -> Reading:
        require(key is None or key.shape[1] == key_cache.shape[1], "key has other heads")
        fp8 = kv_cache_dtype in ("fp8", "fp8_e4m3")
        require(fp8 == (key_cache.itemsize == 1), "kv_cache_dtype is not the cache's, or not e4m3")
        scales: tuple[Any, Any] = (k_scale, v_scale) if fp8 else (None, None)
        index = Index(query_start_loc, None, block_table, seq_lens, *scales, sinks)
        fresh: Any = () if max_query_len == 1 or key is value is None else (key, value)
        flags = (PACKED, *[INTERLEAVED] * bool(use_interleaved_v_cache), *[FRESH] * bool(fresh))
        options = Options(TABLE, sm_scale, max(sliding_window or 0, 0) - 1, flags=flags)
        batch = Batch(query, key_cache, value_cache, output, index, fresh)
        return reading(batch, options, max_query_len, MOST_TOKENS)

    def serves(self, op: Any) -> bool:
        plain = super().serves(op) and not op.soft_cap and getattr(op, "causal", True)
        return plain and op.page_size % 16 == 0

    def kernel_operands(self, op: Op) -> str:
        return super().kernel_operands(op) or "packed"

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        q, k, v, out, index, fresh = batch
        tensors = (q, *(fresh or (None, None)), out, "fp8" if op.kv_dtype else "auto", k, v)
        table = (index.indices, index.query_starts, index.lengths, *maxima[::-1])
        options = {"sliding_window": op.window_left + 1, "sm_scale": sm_scale}
        options |= {"use_interleaved_v_cache": True} if INTERLEAVED in form.flags else {}
        return (*tensors, *table, *batch.scales()), options


class VllmUnified(Unplanned):
    name = "vllm_unified_attention"
    target = "vllm.v1.attention.ops.triton_unified_attention:unified_attention"
    addressing, op_class, op_classes = TABLE, GqaDecode, (GqaDecode, PagedPrefill)
    returns_output, sinks_parameter = False, "sinks"
    # Scratch memory, and choices among its own kernels.
    ignored = ("softmax_segm_max", "softmax_segm_expsum", "use_td", "window_aware_segments")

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
        seq_threshold_3D: int | None = None,
        num_par_softmax_segments: int | None = None,
        softmax_segm_output: Tensor | None = None,
        sinks: Tensor | None = None,
        kv_quant_mode: int = 0,
    ) -> Reading:
        require(q_descale is None, "q_descale was given")
        fp8 = kv_quant_mode == FP8_PER_TENSOR
        require(fp8 == (k.itemsize == 1) and kv_quant_mode in (0, 1), "the cache's mode is unusual")
        scales = (first_of(k_descale), first_of(v_descale)) if fp8 else (None, None)
        index = Index(cu_seqlens_q, None, block_table, seqused_k, *scales, sinks)
        # How vLLM may split few requests' keys decides its speed, and so belongs to the form.
        flags: tuple[str, ...] = ()
        if softmax_segm_output is not None and seq_threshold_3D and num_par_softmax_segments:
            sizes = seq_threshold_3D, len(softmax_segm_output), num_par_softmax_segments
            flags = (SPLIT + "x".join(map(str, sizes)),)
        window = window_of(window_size, causal)
        options = Options(TABLE, softmax_scale, window, softcap, causal, flags=flags)
        return reading(Batch(q, k, v, out, index), options, max_seqlen_q, max_seqlen_k)

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        mode = sys.modules[self.module].KVQuantMode(FP8_PER_TENSOR if op.kv_dtype else 0)
        options = {"kv_quant_mode": mode}
        for flag in (each for each in form.flags if each.startswith(SPLIT)):
            requests, rows, segments = map(int, flag.removeprefix(SPLIT).split("x"))
            new, shape = batch.scales()[0].new_empty, (rows, op.num_qo_heads, segments)
            options |= {"seq_threshold_3D": requests, "num_par_softmax_segments": segments}
            options |= {"softmax_segm_max": new(shape), "softmax_segm_expsum": new(shape)}
            options["softmax_segm_output"] = new(*shape, power_above(op.head_dim))
        return (*unified_arguments(op, batch, sm_scale, maxima), *batch.scales()), options


ADAPTERS = (ChunkedPrefillPagedDecode(), VllmUnified())
