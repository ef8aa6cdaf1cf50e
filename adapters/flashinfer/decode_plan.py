"""Reads the arguments of a decode wrapper's planners into a plan."""

import functools
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import require, require_like
from fib_apply.adapters.flashinfer import schedules, sink_wrappers
from fib_apply.adapters.flashinfer.attention import op_fields, paged_lengths, require_stock
from fib_apply.adapters.flashinfer.plans import Plan, Plans, Replays, kind_of
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size, power_above

WRAPPER, AITER = "BatchDecodeWithPagedKVCacheWrapper", "aiter"
# These show in the wrapper's attributes, or do not change the result.
IGNORED = (
    *("q_data_type", "kv_data_type", "o_data_type", "data_type", "sm_scale", "rope_scale"),
    *("rope_theta", "non_blocking", "is_causal", "fixed_split_size=-1"),
)
PLANS = Plans(
    *("_plan_info", "_paged_kv_indices_buf", "_paged_kv_indptr_buf"),
    *("_paged_kv_last_page_len_buf", "_float_workspace_buffer"),
)
_op_of = functools.lru_cache(maxsize=1024)(GqaDecode)  # every step plans the same few


def caught_up(wrapper: Any) -> Plan:
    """For a run whose plan is still unread, or was made by a planner of the application's own.

    After the latter, the lengths are known only on the device.
    """
    plan: Plan | None = wrapper.__dict__.get("_fib_apply_plan")
    if plan and plan.unread and plan.is_current(wrapper):
        return PLANS.read(wrapper, plan.unread)
    return PLANS.read(wrapper, lambda _: _note(wrapper, PLANS.previous(wrapper).op, None))


def _planned(
    self: Any,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    seq_lens: Tensor | None = None,
) -> Replays:
    backend = _backend(self)  # first, as other kinds of wrapper lack the attributes below
    # flashinfer has just read these on the host, so the device has nothing left to wait for.
    starts, filled = indptr.tolist(), last_page_len.tolist()
    lengths = None if seq_lens is None else seq_lens.tolist()

    def read(wrapper: Any) -> Plan:
        dtypes = (wrapper._cached_q_data_type, wrapper._cached_kv_data_type)
        output = getattr(wrapper, "_cached_o_data_type", dtypes[0])
        require(output == dtypes[0], "q and the output differ in dtype")
        options = (pos_encoding_mode, window_left, logits_soft_cap)
        fields = op_fields(head_dim, (num_qo_heads, num_kv_heads), dtypes, *options)
        op = _op_of(**fields, page_size=int(page_size), layout=wrapper._kv_layout)
        op = sink_wrappers.planned(wrapper, op)
        plain = not (op.alibi or op.kv_dtype)
        require(backend != "fa3" or plain, "fa3 has no ALiBi or mixed dtypes")
        paged_lengths(starts, filled, page_size, lengths)  # for its checks
        return _note(wrapper, op, starts, filled)

    return PLANS.store_lazily(self, read)


def _planned_fast(
    self: Any,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    global_override_indptr_cpu: Tensor | None = None,
) -> Replays:
    # It keeps the module that the last full plan chose, with or without a window and a cap.
    op = PLANS.previous(self).op
    asked = (num_qo_heads, num_kv_heads, head_dim, page_size, window_left >= 0)
    built = (op.num_qo_heads, op.num_kv_heads, op.head_dim, op.page_size, op.window_left >= 0)
    require(asked == built, "the fast plan differs from the full plan before it")
    if not (same_op := window_left == op.window_left):
        op = replace(op, window_left=int(window_left))
    on_host = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu
    rows = last_page_len.numel()
    filled = [1] * rows if page_size == 1 else None  # as it takes for granted
    read = functools.partial(_note, op=op, starts=on_host[: rows + 1].tolist(), filled=filled)
    return PLANS.store_lazily(self, read, same_op)


def _note(
    wrapper: Any, op: GqaDecode, starts: list[int] | None, filled: list[int] | None = None
) -> Plan:
    """The lists are `indptr` and `last_page_len`, if the host knows them."""
    backend = _backend(wrapper)
    workspace: Tensor = wrapper._float_workspace_buffer
    device, graph = workspace.get_device(), wrapper._use_cuda_graph
    indptr, indices = wrapper._paged_kv_indptr_buf, wrapper._paged_kv_indices_buf
    last_page_len = wrapper._paged_kv_last_page_len_buf
    rows, room = last_page_len.numel(), indices.numel()
    require(rows and room, "the batch is empty")
    require_like(indptr, "indptr", (rows + 1,), torch.int32, device)
    require_like(indices, "indices", (room,), torch.int32, device)
    require_like(last_page_len, "last_page_len", (rows,), torch.int32, device)
    require(room * op.page_size < 2**30, "the page table is too long")
    capacity = power_above(room * op.page_size)
    if starts is None:
        require(backend != "fa3", schedules.CHANGED)
        size = Size(rows, UNKNOWN_LENGTH, capacity)
    else:
        size = Size(rows, op.length_bucket(starts[-1] - starts[0], rows), capacity * graph)
    schedule = schedules.note(wrapper) if backend == "fa3" else None
    plan = PLANS.store(wrapper, kind_of(op, backend, graph, size, device), schedule)
    if starts and schedule and not graph:
        lengths = (starts, filled or last_page_len.tolist())  # fa3's planner has read it too
        indptr, last_page_len = plan.scratch.copies(indices, *lengths)
    plan.partials, counters = plan.scratch.reserve(workspace, op.counters(rows))
    plan.operands = (indptr, indices, last_page_len, counters)
    plan.pages = starts[-1] if starts else None
    return plan


def _backend(wrapper: Any) -> str:
    module = sys.modules["flashinfer.decode"]
    require_stock(wrapper, getattr(module, WRAPPER), getattr(module, f"CUDAGraph{WRAPPER}", None))
    name = getattr(wrapper, "resolved_backend", None) or getattr(wrapper, "_backend", "auto")
    if name == AITER and torch.version.hip:  # which reads the same three buffers as it runs
        return AITER
    require(name in ("auto", "fa2", "fa3"), f"the back end is {name}")
    return ("fa3" if name == "fa3" else "fa2") if wrapper._use_tensor_cores else "cuda-cores"


# Recent releases' `plan` is variadic, and forwards to `_plan_impl`.
_FULL = [f"flashinfer.decode:{WRAPPER}.{name}" for name in ("_plan_impl", "plan")]
OBSERVERS = (
    PLANS.observer(_FULL, _planned, IGNORED),
    PLANS.observer(["flashinfer.decode:fast_decode_plan"], _planned_fast, IGNORED),
    sink_wrappers.observer(sink_wrappers.DECODE),
)
