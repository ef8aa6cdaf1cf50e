"""Rebuilds a stock decode or prefill call, wrapper and plan included, from a workload."""

import importlib
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import CallSetup, Copies, Form, Inputs
from fib_apply.adapters.flashinfer import schedules, sink_wrappers
from fib_apply.adapters.flashinfer.attention import workspace
from fib_apply.adapters.flashinfer.decode_plan import AITER, WRAPPER
from fib_apply.adapters.layouts import laid_out
from fib_apply.adapters.unplanned_setup import without_empty_requests
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, Prefill, SinglePrefill
from fib_apply.ops.sizes import Case

Replan = Callable[[Case], None]


def run_setup(
    op: GqaDecode | Prefill, form: Form, case: Case, inputs: Inputs, copies: Copies
) -> CallSetup:
    paged = isinstance(op, GqaDecode | PagedPrefill)
    dense = {name: fp8.as_stored(inputs[name]) for name in ("q" if paged else "qkv")}
    operands = laid_out(dense, case.layout)
    q, arguments = operands["q"], [tuple(operands.values())]
    if paged:  # ragged keys are fresh from the layer before, but a cache is cold
        k, v = fp8.as_stored(inputs["k_cache"]), fp8.as_stored(inputs["v_cache"])
        caches = paged_cache.rebuilt(k, v, case.layout, copies(2 * k.nbytes))
        arguments = [(q, cache) for cache in caches]
        if "kv_cache" in case.layout:
            operands["kv_cache"] = caches[0]
        else:
            operands["k_cache"], operands["v_cache"] = caches[0]

    keywords, destinations, replan = flag_keywords(form), [], None
    if "out" in form.flags:
        keywords["out"] = q.new_empty(*q.shape[:2], getattr(op, "value_dim", op.head_dim))
        destinations.append(keywords["out"])
    if isinstance(op, SinglePrefill):
        keywords |= {**_options(op, inputs), "kv_layout": op.layout, "backend": form.backend}
        if "packed_mask" in form.flags:
            keywords["packed_custom_mask"] = inputs["packed_mask"].view(torch.uint8)
        elif op.masked:
            keywords["custom_mask"] = _mask(case, inputs["packed_mask"]).view(len(q), -1)
    else:
        if isinstance(op, GqaDecode):
            wrapper, replan = _decode_wrapper(op, form, inputs)
        else:
            wrapper, replan = _prefill_wrapper(op, form, case, inputs)
        operands |= {"sinks": inputs["sinks"]} if op.sinks else {}
        extra = (inputs["sinks"], inputs["sm_scale"]) if op.sinks else ()
        arguments = [(wrapper, *each, *extra) for each in arguments]
        if torch.version.hip and "enable_pdl" in inspect.signature(wrapper.run).parameters:
            keywords["enable_pdl"] = False  # or the ROCm port logs a warning, which would be timed

    calls = [(each, keywords) for each in arguments]
    graph = "graph" in form.flags
    return CallSetup(calls, operands, destinations, named_results, replan if graph else None)


def variant_keywords(op: GqaDecode | Prefill, sm_scale: float) -> dict[str, Any]:
    """For the `plan` of a rebuilt call."""
    return {
        "pos_encoding_mode": "ALIBI" if op.alibi else "NONE",
        "window_left": op.window_left,
        "logits_soft_cap": op.soft_cap or None,
        "sm_scale": sm_scale,
    }


def flag_keywords(form: Form) -> dict[str, Any]:
    """For the `run` of a rebuilt call."""
    meanings = {"lse": ("return_lse", True), "v_scale": ("v_scale", 0.5)}
    return dict(meanings[flag] for flag in form.flags if flag in meanings)


def named_results(returned: Tensor | tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    values = returned if isinstance(returned, tuple) else (returned,)
    return dict(zip(("output", "lse"), values, strict=False))


def runnable_decode(form: Form, case: Case) -> Case:
    """In graph mode, the CUDA-core planner leaves no room for an empty request's work item.

    When the grid is full, the end of the last request is then dropped, and its output is garbage.
    aiter's kernel is not known to take an empty request at all.
    """
    fragile = form.backend == AITER or (form.backend == "cuda-cores" and "graph" in form.flags)
    return without_empty_requests(case) if fragile else case


def _decode_wrapper(op: GqaDecode, form: Form, inputs: Inputs) -> tuple[Any, Replan]:
    """A planned one, and how to plan it for a shorter case."""
    cache, device = inputs["k_cache"], inputs["q"].device

    def table_of(tensors: Inputs) -> dict[str, Tensor]:
        """By the names of a wrapper's buffers."""
        indptr = tensors["kv_indptr"]
        last = tensors.get("kv_last_page_len", torch.ones_like(indptr[1:]))
        return {"indptr": indptr, "indices": tensors["kv_indices"], "last_page_len": last}

    def plan(tensors: Inputs) -> None:
        wrapper.plan(
            *table_of(tensors).values(),
            *(op.num_qo_heads, op.num_kv_heads, op.head_dim, op.page_size),
            q_data_type=op.torch_dtype,
            kv_data_type=op.cache_dtype,
            **variant_keywords(op, inputs["sm_scale"]),
        )

    def replan(shorter: Case) -> None:
        plan(paged_cache.table_within(cache, op, runnable_decode(form, shorter)))

    wrapper_class = getattr(importlib.import_module("flashinfer.decode"), WRAPPER)
    options: dict[str, Any] = {}
    if form.backend in ("fa3", AITER):
        options["backend"] = form.backend
    elif torch.version.hip and "backend" in inspect.signature(wrapper_class).parameters:
        options["backend"] = "fa2"  # or the port may choose aiter
    if "graph" in form.flags:
        options["use_cuda_graph"] = True
        options |= {f"paged_kv_{name}_buffer": x.clone() for name, x in table_of(inputs).items()}
    if op.sinks:  # whose kernel is always one for tensor cores
        wrapper = sink_wrappers.made_for(op, workspace(device), **{"backend": "fa2", **options})
    else:
        options["use_tensor_cores"] = form.backend in ("fa2", "fa3")
        wrapper = wrapper_class(workspace(device), op.layout, **options)
    schedules.trust(wrapper)
    plan(inputs)
    return wrapper, replan


def _options(op: Prefill, inputs: Inputs) -> dict[str, Any]:
    return {"causal": op.causal, **variant_keywords(op, inputs["sm_scale"])}


def _bits(case: Case) -> int:
    return sum(map(operator.mul, case.queries, case.lengths))


def _mask(case: Case, packed: Tensor) -> Tensor:
    """A flat custom mask made of these random bits, which repeat if they are too few."""
    shifts = torch.arange(8, dtype=torch.int8, device=packed.device)
    bits = (packed[:, None] >> shifts & 1).bool().flatten()
    return bits.repeat(-(-_bits(case) // len(bits)))[: _bits(case)]


def _prefill_wrapper(op: Prefill, form: Form, case: Case, inputs: Inputs) -> tuple[Any, Replan]:
    """A planned one, and how to plan it for `op.between(case)`."""
    device, graph = inputs["q"].device, "graph" in form.flags
    page_size = [op.page_size] if isinstance(op, PagedPrefill) else []

    def table_of(tensors: Inputs) -> dict[str, Tensor]:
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

    def plan(case: Case, tensors: Inputs | None = None) -> None:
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
        wrapper = sink_wrappers.made_for(op, workspace(device), **options)
    else:
        wrapper_class = getattr(importlib.import_module("flashinfer.prefill"), op.api)
        wrapper = wrapper_class(workspace(device), op.layout, **options)
    schedules.trust(wrapper)
    plan(case, inputs)
    return wrapper, plan
