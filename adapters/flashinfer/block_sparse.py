"""`BlockSparseAttentionWrapper.run`, and so `forward`. It is served as a paged prefill."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import (
    Call,
    CallSetup,
    Copies,
    Form,
    Inputs,
    Observer,
    Reading,
    Tensors,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer import plans, schedules
from fib_apply.adapters.flashinfer.attention import planned_cap, scales, steps, workspace
from fib_apply.adapters.flashinfer.batch_prefill import BatchPrefill
from fib_apply.adapters.flashinfer.prefill_plan import PLANS, variant_of
from fib_apply.adapters.flashinfer.prefill_run import PrefillRun
from fib_apply.adapters.flashinfer.run_setup import named_results
from fib_apply.adapters.layouts import lay_out
from fib_apply.errors import Declined
from fib_apply.ops.block_sparse import BlockSparse
from fib_apply.ops.sizes import Case, power_above

CLASS = f"flashinfer.sparse:{BlockSparse.api}"
# These show in the wrapper's attributes, or do not change the result.
IGNORED = (
    *("indices", "N", "mask", "pos_encoding_mode", "use_fp16_qk_reduction", "sm_scale"),
    *("rope_scale", "rope_theta", "o_data_type", "non_blocking"),
)


class _SparseRun(PrefillRun):
    def cache(self, tensors: Tensors) -> Tensors:
        """The keys and the values, a block to a page."""
        assert isinstance(self.op, BlockSparse)
        size = self.op.page_size
        whole = all(half.ndim == 3 and not len(half) % size for half in tensors[1:3])
        require(whole, "k or v is not [tokens, heads, head_dim] in whole blocks")
        return tuple(half.view(-1, size, *half.shape[1:]) for half in tensors[1:3])


def _planned(
    self: Any,
    indptr: Tensor,
    M: int,
    R: int,
    C: int,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    causal: bool,
    logits_soft_cap: float | None,
    q_data_type: Any,
    kv_data_type: Any,
) -> plans.Replays:
    exact = getattr(sys.modules["flashinfer.sparse"], BlockSparse.api)
    require(type(self) is exact, "the wrapper is a subclass")
    require(self._backend in ("auto", "fa2", "fa3"), f"the back end is {self._backend}")
    given = (q_data_type, kv_data_type or q_data_type)
    q_dtype, kv_dtype = (getattr(torch, x) if isinstance(x, str) else x for x in given)
    require(getattr(self, "_o_dtype", q_dtype) == q_dtype, "query and output differ in dtype")
    require(self._pos_encoding_mode == "NONE", "positions are encoded inside attention")
    require(head_dim != 192, "the head size is 192")
    backend, masked = self._backend, self._packed_mask_buf is not None
    if not self._use_tensor_cores:  # its decode kernel knows one query to a row, and no mask
        require(R == 1, "flashinfer's decode kernel was planned for blocks of several queries")
        backend, causal = "cuda-cores", False
    require(not masked or backend == "fa2", "fa3 has no custom masks")
    pairs = ((head_dim, head_dim), (num_qo_heads, num_kv_heads), (q_dtype, kv_dtype))
    fields = variant_of(*pairs, "NONE", -1, logits_soft_cap)
    fields |= {"causal": bool(causal) and not masked, "masked": masked}
    op = BlockSparse(**fields, page_size=int(C), block_rows=int(R))

    starts = indptr.tolist()  # flashinfer has just read it on the host
    blocks = steps(starts)
    require(M > 0 and len(blocks) == -(-M // R), "indptr does not have a row for each block of M")
    require(min(blocks) >= 0 and 0 < starts[-1] * C < 2**30, "the pattern is empty or too large")
    case, device = op.pattern(M, blocks), self._float_workspace_buffer.get_device()
    table = (self._paged_kv_indptr_buf, self._paged_kv_indices_buf, self._paged_kv_last_page_len)
    for name, tensor in zip(("indptr", "indices"), table, strict=False):
        require_like(tensor, name, (tensor.numel(),), torch.int32, device)
    split = op.worth_splitting(case.queries, case.lengths, hardware.identify(device).compute_units)
    most_keys = power_above(max(case.lengths)) if split else 0
    kind = plans.kind_of(op, backend, False, op.size(case), device, (case.rows, most_keys))
    plan = PLANS.store(self, kind, schedules.note(self) if backend == "fa3" else None)
    plan.partials, counter = plan.scratch.reserve(self._float_workspace_buffer, 1)
    if plan.schedule:
        table = (plan.scratch.copies(table[0], starts)[0], *table[1:])
    masks = (self._packed_mask_buf, self._mask_indptr_buf) if masked else (self._qo_indptr,) * 2
    plan.operands, plan.pages = (counter, self._qo_indptr, *table, *masks), starts[-1]
    plan.batch, plan.rows = case.rows, M
    return []


class BlockSparseAttention(BatchPrefill):
    name = "block_sparse"
    target = f"{CLASS}.run"
    op_class = BlockSparse

    def observers(self) -> Sequence[Observer]:
        return [PLANS.observer([f"{CLASS}.plan"], _planned, IGNORED)]

    @staticmethod
    def read(
        self: Any, q: Tensor, k: Tensor, v: Tensor, out: Any, lse: Any, return_lse: bool
    ) -> Reading:
        plan = plans.current(self)
        if type(plan.kind) is str:
            raise Declined(plan.kind)
        require(q.shape[0] == plan.rows, "q has an unexpected shape")
        tensors: Tensors = (q, k, v) if out is None else (q, k, v, out)
        if lse is not None:
            tensors = (*tensors, lse)
        key = (
            plan.kind, self._pos_encoding_mode, self._use_fp16_qk_reduction, self._logits_soft_cap,
            self._sm_scale, return_lse, out is not None, lse is not None,
        )  # fmt: skip
        return key, plan, tensors

    def describe(self, key: Any) -> Call:
        kind, encoding, reduced, cap, sm_scale, return_lse, out, lse = key
        # `forward` overwrites these, but the kernel that `plan` chose may not have them.
        require(encoding == "NONE", "positions are encoded inside attention")
        require(not reduced, "use_fp16_qk_reduction was given")
        op = replace(kind.op, soft_cap=planned_cap(kind.op, -1, None, cap))
        factors = scales(op.head_dim, sm_scale, None, None, None)
        run = _SparseRun(op, key[1:], *factors, bool(return_lse), False, out, lse, kind.details[1])
        return Call(op, run.form(self.name, kind.backend), kind.size, kind.device, run)

    def check(self, call: Call, tensors: Tensors) -> None:
        super().check(call, tensors)
        # flashinfer writes its output densely, whatever that tensor's strides.
        if not call.details.out_given:
            result = torch.empty_like(tensors[0], device="meta")
            require(result.is_contiguous(), "the output is not contiguous")

    def setup(self, op: Any, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        (q,) = lay_out(inputs["q"], case.layout.get("q", {}))
        layout = case.layout.get("k_cache", {})
        k, v = (lay_out(inputs[name], layout)[0].flatten(0, 1) for name in op.cache_names)
        indices, block = inputs["kv_indices"], (op.block_rows, op.page_size)
        mask = torch.rand(len(indices), *block, device=q.device) < 0.5 if op.masked else None
        wrapper_class = getattr(importlib.import_module("flashinfer.sparse"), op.api)
        wrapper = wrapper_class(workspace(q.device), "fa3" if form.backend == "fa3" else "fa2")
        schedules.trust(wrapper).plan(
            *(inputs["kv_indptr"], indices, len(q), len(k), *block),
            *(op.num_qo_heads, op.num_kv_heads, op.head_dim, mask),
            causal=op.causal,
            logits_soft_cap=op.soft_cap or None,
            sm_scale=inputs["sm_scale"],
            q_data_type=op.torch_dtype,
            kv_data_type=op.cache_dtype,
            o_data_type=op.torch_dtype,
        )
        given = [q.new_empty(q.shape)] if "out" in form.flags else []
        keywords = {"out": next(iter(given), None), "return_lse": "lse" in form.flags}
        operands = {name: x for name, x in zip("qkv", (q, k, v), strict=True) if x.itemsize > 1}
        return CallSetup([((wrapper, q, k, v), keywords)], operands, given, named_results)


ADAPTERS = (BlockSparseAttention(),)
