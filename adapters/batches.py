"""The tensors and options of an attention call that has no plan, whatever the host calls them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill

Attention = GqaDecode | PagedPrefill | RaggedPrefill
# How keys are found: by a page table as in flashinfer, by a block table, or one after another.
CSR, TABLE, RAGGED = "csr", "table", "ragged"
# A form's flags. `kernels/attention/clamped_loop.py` describes the two layouts.
OUT, SCALED, PACKED, INTERLEAVED = "out", "scaled", "packed", "interleaved"
FRESH = "fresh"  # a request of several queries has its newest keys and values outside the cache
LONG = "long"  # the lengths beside a block table are int64, as SGLang's are
SHORT_SINKS = "short_sinks"  # of the queries' dtype, and not float32


class Index(NamedTuple):
    """The small tensors. Each is None where the host has none."""

    query_starts: Any = None  # without them, request n has the query n
    starts: Any = None  # of each request's pages or ragged keys
    indices: Any = None  # its pages: all in a row, or a row of a block table for each request
    lengths: Any = None  # of its last page or, beside a block table, of all its keys
    k_scale: Any = None
    v_scale: Any = None
    sinks: Any = None


class Batch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None
    small: Index
    fresh: tuple[Tensor, ...] = ()  # keys and values, a row for each query

    def scales(self) -> tuple[Tensor, ...]:
        """For a host that takes them even where it does not use them."""
        one = self.q.new_ones(1, dtype=torch.float32)
        return tuple(one if each is None else each for each in self.small[4:6])


class Options(NamedTuple):
    addressing: str
    sm_scale: float | None
    window_left: int = -1
    soft_cap: float = 0.0
    causal: bool = True
    decodes: bool = True  # whether the host has a path of its own for requests of one query
    layout: str = "NHD"
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class UnplannedRun:
    op: Attention
    addressing: str
    sm_scale: float
    requests: int  # for prefill, rounded up
    most_keys: int  # in a request, rounded up; 0 if they are not to be split
    returns_output: bool


def first_of(scale: Tensor | None) -> Tensor | None:
    """Servers expand one scale to a shape, of which the hosts' kernels read the first element."""
    return scale if scale is None or scale.numel() < 2 else scale.as_strided((1,), (1,))


def unified_arguments(
    op: Attention, batch: Batch, sm_scale: float, maxima: tuple[int, int]
) -> tuple[Any, ...]:
    """Those that vLLM's and aiter's `unified_attention` share, up to the scale of the keys."""
    q, k, v, out, index, _ = batch
    lengths = (index.query_starts, maxima[0], index.lengths, maxima[1])
    mask = (getattr(op, "causal", True), (op.window_left, 0 if op.window_left >= 0 else -1))
    return q, k, v, out, *lengths, sm_scale, *mask, index.indices, op.soft_cap, None


def as_page_table(run: UnplannedRun, index: Index, rows: int) -> dict[str, Tensor]:
    """The definition's index tensors, in its order. Nothing waits for the device."""
    op, starts, indices, last = run.op, index.starts, index.indices, index.lengths
    requests = rows if index.query_starts is None else len(index.query_starts) - 1
    table = {} if isinstance(op, GqaDecode) else {"qo_indptr": index.query_starts}
    if isinstance(op, RaggedPrefill):
        return table | {"kv_indptr": starts[: requests + 1]}
    if run.addressing == TABLE:
        last = last.int()
        pages = (last + (op.page_size - 1)) // op.page_size
        starts = torch.cat([pages.new_zeros(1), pages.cumsum(0, dtype=torch.int32)])
        last = torch.where(pages > 0, last - (pages - 1) * op.page_size, 0)
        width = indices.shape[1]
        place = torch.arange(requests * width, dtype=torch.int32, device=indices.device)
        request = torch.searchsorted(starts[1:], place, right=True).clamp(max=requests - 1)
        indices = indices[request, (place - starts[request]).clamp(max=width - 1)]
    table |= {"kv_indptr": starts[: requests + 1], "kv_indices": indices}
    if op.page_size > 1:
        table["kv_last_page_len"] = last[:requests]
    return table
