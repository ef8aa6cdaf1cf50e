"""Rebuilds a stock prefill call, wrapper and plan included, from a workload."""

import importlib
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import CallSetup, Copies, Form, Inputs
from fib_apply.adapters.flashinfer import attention, schedules, sink_wrappers
from fib_apply.adapters.layouts import laid_out
from fib_apply.ops import fp8
from fib_apply.ops.prefill import PagedPrefill, Prefill, SinglePrefill
from fib_apply.ops.sizes import Case

Replan = Callable[[Case], None]


def prefill_setup(op: Prefill, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
    paged = isinstance(op, PagedPrefill)
    dense = {name: fp8.as_stored(inputs[name]) for name in ("q" if paged else "qkv")}
    operands = laid_out(dense, case.layout)
    q, arguments = operands["q"], [tuple(operands.values())]
    if paged:  # ragged keys are fresh from the layer before, but a cache is cold
        k, v = (fp8.as_stored(inputs[name]) for name in op.cache_names)
        caches = paged_cache.rebuilt(k, v, case.layout, copies(2 * k.nbytes))
        arguments, first = [(q, cache) for cache in caches], caches[0]
        stacked = "kv_cache" in case.layout
        operands |= (
            {"kv_cache": first} if stacked else dict(zip(op.cache_names, first, strict=True))
        )

    destinations = [q.new_empty(*q.shape[:2], op.value_dim)] if "out" in form.flags else []
    keywords: dict[str, Any] = {"out": destinations[0]} if destinations else {}
    keywords |= attention.flag_keywords(form)
    replan = None
    if isinstance(op, SinglePrefill):
        keywords |= {**_options(op, inputs), "kv_layout": op.layout, "backend": form.backend}
        if "packed_mask" in form.flags:
            keywords["packed_custom_mask"] = inputs["packed_mask"].view(torch.uint8)
        elif op.masked:
            keywords["custom_mask"] = _mask(case, inputs["packed_mask"]).view(len(q), -1)
    else:
        wrapper, replan = _planned(op, form, case, inputs)
        operands |= {"sinks": inputs["sinks"]} if op.sinks else {}
        extra = (inputs["sinks"], inputs["sm_scale"]) if op.sinks else ()
        arguments = [(wrapper, *each, *extra) for each in arguments]
        if torch.version.hip and "enable_pdl" in inspect.signature(wrapper.run).parameters:
            keywords["enable_pdl"] = False  # or the ROCm port logs a warning, which would be timed

    return CallSetup(
        [(each, keywords) for each in arguments],
        operands,
        destinations,
        attention.named_results,
        replan,
    )


def _options(op: Prefill, inputs: Inputs) -> dict[str, Any]:
    return {"causal": op.causal, **attention.variant_keywords(op, inputs["sm_scale"])}


def _bits(case: Case) -> int:
    return sum(map(operator.mul, case.queries, case.lengths))


def _mask(case: Case, packed: Tensor) -> Tensor:
    """A flat custom mask made of these random bits, which repeat if they are too few."""
    shifts = torch.arange(8, dtype=torch.int8, device=packed.device)
    bits = (packed[:, None] >> shifts & 1).bool().flatten()
    return bits.repeat(-(-_bits(case) // len(bits)))[: _bits(case)]


def _planned(op: Prefill, form: Form, case: Case, inputs: Inputs) -> tuple[Any, Replan | None]:
    """The wrapper and, in graph mode, how to plan it for `op.between(case)`."""
    device, graph = inputs["q"].device, "graph" in form.flags
    page_size = [op.page_size] if isinstance(op, PagedPrefill) else []

    def table_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By the names of a wrapper's buffers."""
        starts, kv_indptr = tensors["qo_indptr"], tensors["kv_indptr"]
        if not page_size:
            return {"qo_indptr": starts, "kv_indptr": kv_indptr}
        return {
            "qo_indptr": starts,
            "paged_kv_indptr": kv_indptr,
            "paged_kv_indices": tensors["kv_indices"] % len(inputs["k_cache"]),
            "paged_kv_last_page_len": tensors.get("kv_last_page_len", torch.ones_like(starts[1:])),
        }

    def plan(case: Case, tensors: Mapping[str, Tensor] | None = None) -> None:
        tensors = tensors or {name: x.to(device) for name, x in op.index_tensors(case).items()}
        wrapper.plan(
            *(*table_of(tensors).values(), op.num_qo_heads, op.num_kv_heads, op.head_dim),
            *page_size,
            head_dim_vo=op.value_dim,
            custom_mask=_mask(case, inputs["packed_mask"]) if op.masked else None,
            q_data_type=op.torch_dtype,
            kv_data_type=op.cache_dtype,
            **_options(op, inputs),
        )

    buffers = {f"{name}_buf": x.clone() for name, x in table_of(inputs).items() if graph}
    if graph and page_size:  # uneven requests may each begin another page
        room = len(inputs["kv_indices"]) + case.rows * (page_size[0] > 1)
        buffers["paged_kv_indices_buf"] = inputs["kv_indices"].new_zeros(room)
    if graph and op.masked:
        room = max(_bits(case), _bits(op.between(case))) // 8 + case.rows
        buffers["custom_mask_buf"] = torch.zeros(room, dtype=torch.uint8, device=device)
        buffers["mask_indptr_buf"] = inputs["mask_indptr"].clone()
    options = {"use_cuda_graph": graph, "backend": form.backend, **buffers}
    if op.sinks and isinstance(op, PagedPrefill):
        wrapper = sink_wrappers.made_for(op, attention.workspace(device), **options)
    else:
        wrapper_class = getattr(importlib.import_module("flashinfer.prefill"), op.api)
        wrapper = wrapper_class(attention.workspace(device), op.layout, **options)
    schedules.trust(wrapper)
    plan(case, inputs)
    return wrapper, plan if graph else None
