"""`xqa_batch_decode_with_kv_cache`, vLLM's usual decode through flashinfer. It has no plan."""

import functools
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Form, Reading, number, require
from fib_apply.adapters.batches import TABLE, Attention, Batch, Index, Options
from fib_apply.adapters.flashinfer.attention import workspace
from fib_apply.adapters.unplanned import Unplanned, reading
from fib_apply.ops.gqa_decode import GqaDecode


class Xqa(Unplanned):
    name = "xqa_decode"
    target = "flashinfer.decode:xqa_batch_decode_with_kv_cache"
    addressing, op_class, op_classes = TABLE, GqaDecode, (GqaDecode,)
    layouts = ("NHD", "HND")
    takes_fp8, sinks_parameter = False, "sinks"
    ignored = ("workspace_buffer", "max_seq_len", "enable_pdl")

    @staticmethod
    def read(
        query: Tensor,
        kv_cache: Any,
        block_tables: Tensor,
        seq_lens: Tensor,
        bmm1_scale: float,
        bmm2_scale: float,
        window_left: int,
        out: Tensor | None,
        kv_layout: str,
        sinks: Tensor | None = None,
    ) -> Reading:
        k, v = kv_cache if type(kv_cache) is tuple else kv_cache.unbind(1)
        # Over an fp8 cache, Hopper's kernel is further from exact than rounding allows.
        require(k.itemsize == 2, "the cache is fp8")
        require(number(bmm2_scale, "bmm2_scale") == 1, "bmm2_scale was given")
        scale = number(bmm1_scale, "bmm1_scale")
        require(block_tables.is_contiguous(), "block_tables is not contiguous")
        options = Options(TABLE, scale, max(window_left, -1), layout=kv_layout)
        # It reads them as float32, whatever they are.
        require(sinks is None or sinks.dtype is torch.float32, "the sinks are not float32")
        index = Index(None, None, block_tables, seq_lens, sinks=sinks)
        return reading(Batch(query, k, v, out, index), options, 1, 0)

    def serves(self, op: Any) -> bool:
        return super().serves(op) and not op.soft_cap and op.page_size in (16, 32, 64, 128)

    def backend(self) -> str:
        return "xqa"

    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        q, k, v, out, index, _ = batch
        scratch = _zeroed(q.device)
        options = {"bmm1_scale": sm_scale, "window_left": op.window_left, "kv_layout": op.layout}
        return (q, (k, v), scratch, index.indices, index.lengths, maxima[1]), options | {"out": out}


@functools.cache
def _zeroed(device: torch.device) -> Tensor:
    """A workspace of its own, since it keeps counters there."""
    return torch.zeros_like(workspace(device))


ADAPTERS = (Xqa(),)
