"""Reads the arguments of a prefill wrapper's `plan` into a plan."""

import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import Observer, require, require_like
from fib_apply.adapters.flashinfer import schedules, sink_wrappers
from fib_apply.adapters.flashinfer.attention import op_fields, paged_lengths, require_stock, steps
from fib_apply.adapters.flashinfer.decode_plan import AITER
from fib_apply.adapters.flashinfer.plans import Plans, Replays, kind_of
from fib_apply.ops.prefill import PagedPrefill, Prefill, RaggedPrefill
from fib_apply.ops.prefill_sizes import size_of
from fib_apply.ops.sizes import power_above

HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))  # of keys and of values
FEW_REQUESTS = 8  # smaller batches share a launch, whose surplus programs end at once
# These show in the wrapper's attributes, or do not change the result.
IGNORED = (
    "fixed_split_size=-1",
    *("custom_mask", "packed_custom_mask", "causal", "sm_scale", "rope_scale", "rope_theta"),
    *("q_data_type", "kv_data_type", "o_data_type", "non_blocking", "uniform_q_len"),
    *("pos_encoding_mode", "use_fp16_qk_reduction", "window_left", "logits_soft_cap"),
    *("max_token_per_sequence", "max_sequence_kv"),
)
# Of ragged, paged and block-sparse wrappers. A kind's details are the most requests, and the most
# keys in a request: both rounded up, and the latter 0 if splitting them would not pay.
PLANS = Plans(
    *("_plan_info", "_float_workspace_buffer", "_qo_indptr", "_qo_indptr_buf", "_kv_indptr_buf"),
    *("_paged_kv_indptr_buf", "_paged_kv_indices_buf", "_paged_kv_last_page_len"),
    *("_paged_kv_last_page_len_buf", "_custom_mask_buf", "_packed_mask_buf", "_mask_indptr_buf"),
)


def observer(op_class: type[Prefill]) -> Observer:
    planned = _planned_paged if op_class is PagedPrefill else _planned_ragged
    return PLANS.observer([f"flashinfer.prefill:{op_class.api}.plan"], planned, IGNORED)


def variant_of(dims: tuple[int, int], *others: Any) -> dict[str, Any]:
    """`op_fields`, given the head sizes of keys and of values."""
    require(dims in HEAD_DIMS, "the head size is not 64, 128, 256, 512, or 192 with 128")
    return op_fields(dims[0], *others)


def _planned_ragged(
    self: Any,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim_qk: int,
    head_dim_vo: int | None,
    qo_indptr_cpu: Tensor | None = None,
    kv_indptr_cpu: Tensor | None = None,
) -> Replays:
    dims = (head_dim_qk, head_dim_vo or head_dim_qk)
    op = RaggedPrefill(**_fields(self, RaggedPrefill, dims, (num_qo_heads, num_kv_heads)))
    # flashinfer has just read these on the host, so the device has nothing left to wait for.
    starts = (kv_indptr if kv_indptr_cpu is None else kv_indptr_cpu).tolist()
    on_host = qo_indptr if qo_indptr_cpu is None else qo_indptr_cpu
    return _note(self, op, on_host, steps(starts), (self._kv_indptr_buf,) * 3, (starts, []), 0)


def _planned_paged(
    self: Any,
    qo_indptr: Tensor,
    paged_kv_indptr: Tensor,
    paged_kv_indices: Tensor,
    paged_kv_last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim_qk: int,
    page_size: int,
    head_dim_vo: int | None,
    seq_lens: Tensor | None = None,
) -> Replays:
    dims = (head_dim_qk, head_dim_vo or head_dim_qk)
    fields = _fields(self, PagedPrefill, dims, (num_qo_heads, num_kv_heads))
    require(dims[0] == dims[1], "paged keys and values differ in size")
    op = sink_wrappers.planned(self, PagedPrefill(**fields, page_size=int(page_size)))
    starts, filled = paged_kv_indptr.tolist(), paged_kv_last_page_len.tolist()
    stated = None if seq_lens is None else seq_lens.tolist()
    lengths = paged_lengths(starts, filled, page_size, stated)
    indptr, indices = self._paged_kv_indptr_buf, self._paged_kv_indices_buf
    room = indices.numel() * op.page_size
    require(0 < room < 2**30, "the page table is empty or too long")
    table = (indptr, indices, self._paged_kv_last_page_len_buf)
    return _note(self, op, qo_indptr, lengths, table, (starts, filled), room)


def _fields(
    wrapper: Any, op_class: type[Prefill], dims: tuple[int, int], heads: tuple[int, int]
) -> dict[str, Any]:
    require_stock(wrapper, getattr(sys.modules["flashinfer.prefill"], op_class.api))
    known = ("fa2", AITER if torch.version.hip else "fa3")
    require(wrapper._backend in known, f"the back end is {wrapper._backend}")
    dtypes = (wrapper._cached_q_data_type, wrapper._cached_kv_data_type)
    output = getattr(wrapper, "_cached_o_data_type", dtypes[0])
    require(output == dtypes[0], "query and output differ in dtype")
    # A wrapper that has had a mask may keep it, and then uses it whatever the plan says.
    masked = wrapper._custom_mask_buf is not None
    require(not masked or wrapper._backend == "fa2", "only fa2 has custom masks")
    options = (wrapper._pos_encoding_mode, wrapper._window_left, wrapper._logits_soft_cap)
    fields = variant_of(dims, heads, dtypes, *options)
    return fields | {"layout": wrapper._kv_layout, "masked": masked}


def _note(
    wrapper: Any,
    op: Prefill,
    planned_rows: Tensor,
    lengths: list[int],
    table: tuple[Tensor, ...],
    on_host: tuple[list[int], list[int]],
    room: int,
) -> Replays:
    """`on_host` is the first and the last of `table`. `room` is the tokens that it can hold, or 0
    if only a run can tell."""
    workspace: Tensor = wrapper._float_workspace_buffer
    device, graph = workspace.get_device(), wrapper._use_cuda_graph
    starts = planned_rows.tolist()
    queries, batch, rows = steps(starts), len(starts) - 1, starts[-1]
    require(not starts[0], "qo_indptr does not start at 0")
    require(rows, "the batch is empty")
    require(len(lengths) == batch and min(*queries, *lengths) >= 0, "the lengths are not valid")
    qo_indptr = wrapper._qo_indptr_buf
    masks = (wrapper._custom_mask_buf, wrapper._mask_indptr_buf) if op.masked else (qo_indptr,) * 2
    for name, indptr in (("qo_indptr", qo_indptr), ("kv_indptr", table[0]), ("a mask", masks[1])):
        require_like(indptr, name, (batch + 1,), torch.int32, device)
    if room:
        require_like(table[1], "indices", (table[1].numel(),), torch.int32, device)
        require_like(table[2], "last_page_len", (batch,), torch.int32, device)
    if op.masked:
        require_like(masks[0], "the mask", (masks[0].numel(),), torch.uint8, device)
    size = size_of(queries, lengths)._replace(capacity=power_above(room) if graph and room else 0)
    split = op.worth_splitting(queries, lengths, hardware.identify(device).compute_units)
    most_keys = power_above(max(lengths)) if split and not graph else 0
    requests = power_above(max(batch, min(size.rows, FEW_REQUESTS)))
    kind = kind_of(op, wrapper._backend, graph, size, device, (requests, most_keys))
    plan = PLANS.store(wrapper, kind, schedules.note(wrapper) if kind.backend == "fa3" else None)
    plan.batch, plan.rows, plan.pages = batch, rows, on_host[0][-1] if room else 0
    plan.partials, counter = plan.scratch.reserve(workspace, 1)
    # For most page sizes, the port has just listed every token's place, and will read only that.
    listed = getattr(wrapper, "_aiter_flat_gather_idx", None) is not None
    if (plan.schedule or listed) and not graph:
        qo_indptr, kv_indptr, last = plan.scratch.copies(qo_indptr, starts, *on_host)
        table = (kv_indptr, table[1].clone() if listed else table[1], last if room else kv_indptr)
    plan.operands = (counter, qo_indptr, *table, *masks)
    return plan.replays()
