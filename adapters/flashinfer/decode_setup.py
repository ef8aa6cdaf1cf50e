"""Rebuilds a stock decode call, wrapper and plan included, from a workload."""

import importlib
import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import CallSetup, Copies, Form, Inputs
from fib_apply.adapters.flashinfer import attention, schedules, sink_wrappers
from fib_apply.adapters.flashinfer.decode_plan import AITER, WRAPPER
from fib_apply.adapters.layouts import lay_out
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sizes import Case


def runnable(form: Form, case: Case) -> Case:
    """In graph mode, the CUDA-core planner leaves no room for an empty request's work item.

    When the grid is full, the end of the last request is then dropped, and its output is garbage.
    aiter's kernel is not known to take an empty request at all.
    """
    fragile = form.backend == AITER or (form.backend == "cuda-cores" and "graph" in form.flags)
    if not fragile or all(case.lengths):
        return case
    return replace(case, lengths=tuple(max(length, 1) for length in case.lengths), pages=None)


def decode_setup(
    op: GqaDecode, form: Form, case: Case, inputs: Inputs, copies: Copies
) -> CallSetup:
    (q,) = lay_out(inputs["q"], case.layout.get("q", {}))
    k, v = fp8.as_stored(inputs["k_cache"]), fp8.as_stored(inputs["v_cache"])
    caches = paged_cache.rebuilt(k, v, case.layout, copies(2 * k.nbytes))
    if "kv_cache" in case.layout:
        operands = {"q": q, "kv_cache": caches[0]}
    else:
        operands = {"q": q, "k_cache": caches[0][0], "v_cache": caches[0][1]}

    table = _page_table(inputs)
    wrapper = schedules.trust(_wrapper(op, form, table))

    def plan(table: tuple[Tensor, ...]) -> None:
        wrapper.plan(
            *(*table, op.num_qo_heads, op.num_kv_heads, op.head_dim, op.page_size),
            q_data_type=op.torch_dtype,
            kv_data_type=op.cache_dtype,
            **attention.variant_keywords(op, inputs["sm_scale"]),
        )

    def replan(shorter: Case) -> None:
        indices = op.index_tensors(runnable(form, shorter))
        tensors = {name: value.to(q.device) for name, value in indices.items()}
        tensors["kv_indices"] %= len(k)
        plan(_page_table(tensors))

    plan(table)
    destinations = [q.new_empty(q.shape)] if "out" in form.flags else []
    keywords: dict[str, Any] = {"out": destinations[0]} if destinations else {}
    keywords |= attention.flag_keywords(form)
    if torch.version.hip and "enable_pdl" in inspect.signature(wrapper.run).parameters:
        keywords["enable_pdl"] = False  # or the ROCm port logs a warning, which would be timed
    extra = (operands.setdefault("sinks", inputs["sinks"]), inputs["sm_scale"]) if op.sinks else ()
    calls = [((wrapper, q, cache, *extra), keywords) for cache in caches]
    graph = "graph" in form.flags
    return CallSetup(
        calls, operands, destinations, attention.named_results, replan if graph else None
    )


def _page_table(inputs: Inputs) -> tuple[Tensor, ...]:
    indptr = inputs["kv_indptr"]
    return (
        indptr,
        inputs["kv_indices"],
        inputs.get("kv_last_page_len", indptr.new_ones(len(indptr) - 1)),
    )


def _wrapper(op: GqaDecode, form: Form, table: tuple[Tensor, ...]) -> Any:
    wrapper_class = getattr(importlib.import_module("flashinfer.decode"), WRAPPER)
    options: dict[str, Any] = {"use_tensor_cores": form.backend in ("fa2", "fa3")}
    if form.backend in ("fa3", AITER):
        options["backend"] = form.backend
    elif torch.version.hip and "backend" in inspect.signature(wrapper_class).parameters:
        options["backend"] = "fa2"  # or the port may choose aiter
    if "graph" in form.flags:
        names = ("indptr", "indices", "last_page_len")
        options["use_cuda_graph"] = True
        options |= {f"paged_kv_{n}_buffer": t.clone() for n, t in zip(names, table, strict=True)}
    workspace = attention.workspace(table[0].device)
    if op.sinks:  # whose kernel is always one for tensor cores
        del options["use_tensor_cores"]
        return sink_wrappers.made_for(op, workspace, **{"backend": "fa2", **options})
    return wrapper_class(workspace, op.layout, **options)
