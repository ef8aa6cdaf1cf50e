"""Reads the arguments of an MLA wrapper's `plan` into a plan.

flashinfer's kernel takes its lengths from the planned schedule and never from the wrapper's
buffers. So only runs after an observed plan are served, while its schedule stands.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import Tensors, dtype_name, require, require_like
from fib_apply.adapters.flashinfer import schedules
from fib_apply.adapters.flashinfer.attention import cache_kind, steps
from fib_apply.adapters.flashinfer.plans import Plans, Replays, kind_of
from fib_apply.ops.mla import Mla, MlaDecode, MlaPrefill, Scratch
from fib_apply.ops.mla_fp8 import with_cache
from fib_apply.ops.sizes import Case, power_above

WRAPPER = "BatchMLAPagedAttentionWrapper"
# These show in the wrapper's attributes, or do not change the result.
IGNORED = (
    *("kv_indices", "sm_scale", "metadata", "cum_seq_lens_q", "block_tables", "seq_lens"),
    *("max_q_len", "query_layout", "kv_cache_layout", "lse_mode", "output_dtype", "enable_pdl"),
    "scale_mode='kv-per-tensor'",
)
PLANS = Plans("_plan_info")


def _planned(
    self: Any,
    qo_indptr: Tensor | None,
    kv_indptr: Tensor,
    kv_len_arr: Tensor,
    num_heads: int,
    head_dim_ckv: int,
    head_dim_kpe: int,
    page_size: int,
    causal: bool,
    q_data_type: torch.dtype,
    kv_data_type: torch.dtype,
) -> Replays:
    exact = getattr(sys.modules["flashinfer.mla"], WRAPPER)
    require(type(self) is exact, "the wrapper is a subclass")
    name = getattr(self, "_backend", "aiter")  # the ROCm port's, whose calls to aiter are adapted
    require(name in ("fa2", "fa3"), f"the back end is {name}")
    sizes = map(int, (num_heads, page_size, head_dim_ckv, head_dim_kpe))
    op: Mla = (MlaPrefill if causal else MlaDecode)(dtype_name(q_data_type), *sizes)
    op = with_cache(op, cache_kind(kv_data_type, q_data_type))
    require(op.head_dim_kpe, "there is no positional part")
    schedule = schedules.note(self)

    held: Tensors = (self._qo_indptr_buf, self._kv_indptr_buf, self._kv_len_arr_buf)
    # flashinfer has just read these on the host, so the device has nothing left to wait for.
    given = held if qo_indptr is None else (qo_indptr, kv_indptr, kv_len_arr)
    rows, starts, lengths = (tensor.tolist() for tensor in given)
    case = _case(op, rows, starts, lengths)
    workspace, indices = self._float_workspace_buffer, self._kv_indices_buf
    device, graph = workspace.get_device(), bool(self._use_cuda_graph)
    require(not hardware.capturing(device), "the wrapper was planned under graph capture")
    require_like(indices, "kv_indices", (indices.numel(),), torch.int32, device)
    require(starts[-1] <= len(indices) < 2**30 // page_size, "kv_indices is too short or long")
    require(workspace.is_contiguous(), "the workspace is not contiguous")
    for buffer, values in zip(held, (rows, starts, lengths), strict=True) if graph else ():
        require_like(buffer, "a length buffer", (len(values),), torch.int32, device)
    raw, boundary = workspace.view(-1).view(torch.uint8), 4 * Scratch.PARTIAL_LSE
    require(len(raw) > boundary, "the wrapper's workspace is too small")

    size = op.size(case)._replace(capacity=power_above(len(indices) * page_size) * graph)
    # The number of requests is among the details, since a launch is bound for one.
    kind = kind_of(op, self._backend, graph, size, device, (case.rows, *_contract(self)))
    plan = PLANS.store(self, kind, schedule)
    counters = plan.scratch.counters(indices, Scratch.SPLIT_STATE)
    if not graph:
        held = plan.scratch.copies(indices, rows, starts, lengths)
    plan.partials = raw[boundary : len(raw) // 2 * 2].view(op.torch_dtype)
    partial_lse = raw[:boundary].view(torch.float32)
    plan.operands, plan.pages = (*held[:2], indices, held[2], partial_lse, counters), starts[-1]
    backend = getattr(self, "_planned_backend", self)
    plan.least_cache = getattr(backend, "_planned_kv_page_range", (0, 0))[1]
    return plan.replays()


def _case(op: Mla, rows: list[int], starts: list[int], lengths: list[int]) -> Case:
    require(len(rows) == len(starts) == len(lengths) + 1, "the index tensors differ in length")
    require(rows[-1] and starts[-1], "the batch is empty")
    queries = tuple(steps(rows))
    case = Case(len(lengths), tuple(lengths), queries=queries)
    require(rows[0] == 0 and min(queries) >= 0, "qo_indptr does not count up from 0")
    require(op.paging.pages_of(case) == steps(starts), "kv_len_arr differs from the page table")
    if op.causal:
        require(all(map(operator.le, queries, lengths)), "a request has more queries than keys")
    else:
        require(queries.count(1) == len(queries), "a prefill is not causal")
    return case


def _contract(wrapper: Any) -> tuple[str, tuple[bool, ...]]:
    """Recent releases hold a run to the planned LSE mode, which is "" if the run decides, and to
    whether the query and the cache are packed."""
    contract = getattr(wrapper, "_input_contract", None)
    if contract is None:
        return "", (False, False)
    free = wrapper._legacy_flat_csr_plan and contract.lse_mode == "none"
    layouts = (contract.query_layout, contract.kv_cache_layout)
    return "" if free else contract.lse_mode, tuple(each == "packed" for each in layouts)


OBSERVER = PLANS.observer([f"flashinfer.mla:{WRAPPER}.plan"], _planned, IGNORED)
