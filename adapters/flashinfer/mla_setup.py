"""Rebuilds a stock MLA call, wrapper and plan included, from a workload."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import CallSetup, Copies, Form, Inputs
from fib_apply.adapters.flashinfer.attention import named_results, workspace
from fib_apply.adapters.flashinfer.mla_plan import WRAPPER
from fib_apply.adapters.flashinfer.schedules import trust
from fib_apply.adapters.layouts import lay_out
from fib_apply.ops.mla import Mla
from fib_apply.ops.sizes import Case

OPERANDS = ("q_nope", "q_pe", "ckv_cache", "kpe_cache")
SCALES = {"ckv_scale": 0.5, "kpe_scale": 0.5}


def mla_setup(op: Mla, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
    # Recent releases deprecate the one way of calling that all releases have.
    warnings.filterwarnings("ignore", ".*(MLA|Passing flat)", DeprecationWarning)
    queries = [_query(inputs[name], case.layout.get(name, {})) for name in OPERANDS[:2]]
    count = copies(sum(inputs[name].nbytes for name in OPERANDS[2:]))
    caches = [lay_out(inputs[name], case.layout.get(name, {}), count) for name in OPERANDS[2:]]
    device, table = queries[0].device, _table(case, inputs)
    buffers = [each.clone() for each in table] if "graph" in form.flags else []
    if buffers:  # uneven requests may each begin another page
        buffers[2] = table[2].new_zeros(len(table[2]) + case.rows * (op.page_size > 1))
    wrapper_class = getattr(importlib.import_module("flashinfer.mla"), WRAPPER)
    wrapper = trust(wrapper_class(workspace(device), bool(buffers), *buffers, backend=form.backend))

    def plan(table: list[Tensor]) -> None:
        sizes = (op.num_qo_heads, op.head_dim_ckv, op.head_dim_kpe, op.page_size)
        wrapper.plan(*table, *sizes, op.causal, inputs["sm_scale"], op.torch_dtype, op.cache_dtype)

    def replan(shorter: Case) -> None:
        indices = {name: value.to(device) for name, value in op.index_tensors(shorter).items()}
        indices["kv_indices"] %= len(caches[0][0])
        plan(_table(shorter, indices))

    plan(table)
    given = [torch.empty_like(queries[0])] if "out" in form.flags else []
    keywords: dict[str, Any] = {"return_lse": "lse" in form.flags, "out": next(iter(given), None)}
    keywords |= SCALES if op.cache_dtype != op.torch_dtype else {}
    calls = [((wrapper, *queries, *cache), keywords) for cache in zip(*caches, strict=True)]
    operands = dict(zip(OPERANDS, calls[0][0][1:], strict=True))
    return CallSetup(calls, operands, given, named_results, replan if buffers else None)


def _query(values: Tensor, facts: Mapping[str, Any]) -> Tensor:
    if facts.get("head_major"):
        return values.transpose(0, 1).contiguous().transpose(0, 1)
    return lay_out(values, facts)[0]


def _table(case: Case, indices: Mapping[str, Any]) -> list[Tensor]:
    """The first four arguments of `plan`."""
    kv_indptr = indices["kv_indptr"]
    one_each = kv_indptr.new_tensor(range(case.rows + 1))
    lengths = kv_indptr.new_tensor(case.lengths)
    return [indices.get("qo_indptr", one_each), kv_indptr, indices["kv_indices"], lengths]
