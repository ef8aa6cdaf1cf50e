"""Serves attention calls that have no plan. Scratch memory is new in each call, so it belongs to
that call's stream or graph."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import BindKernel, Call, Function, Serve, Tensors, require
from fib_apply.adapters.batches import (
    INTERLEAVED,
    LONG,
    PACKED,
    RAGGED,
    SCALED,
    TABLE,
    Index,
    UnplannedRun,
    as_page_table,
)
from fib_apply.adapters.layouts import allocator, allocators
from fib_apply.hardware import ALIGNMENT
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, Prefill
from fib_apply.ops.prefill_sizes import SPLIT_FLOATS, Scalars


def kernel(call: Call, bind: BindKernel, context: Tensors, tensors: Tensors) -> Serve:
    decodes, packed = isinstance(call.op, GqaDecode), PACKED in call.form.flags
    build = decode if decodes else packed_prefill if packed else prefill
    if LONG not in call.form.flags:
        return build(call, bind, Index(*context), tensors)

    def narrowed(index: Tensors) -> Index:
        return Index(*index)._replace(lengths=index[3].int())

    serve = build(call, bind, narrowed(context), tensors)
    return lambda index, *tensors: serve(narrowed(index), *tensors)


def decode(call: Call, bind: BindKernel, index: Index, tensors: Tensors) -> Serve:
    run: UnplannedRun = call.details
    (q, k, v, *given), op, table = tensors, run.op, run.addressing == TABLE
    assert isinstance(op, GqaDecode)
    requested = []

    def scratch(elements: int) -> Tensor:
        requested.append(allocator(partials := q.new_empty(elements, dtype=torch.float32)))
        return partials

    packed = PACKED in call.form.flags
    strides = (k.stride(0), 0, k.stride(1))
    strides = strides if packed else paged_cache.strides((k, v), op.layout)[:3]
    in_order = _constant(q.device, *range(run.requests + 1))  # for a host without query starts

    def operands(index: Tensors) -> tuple[Any, ...]:
        starts = index[0 if table else 1]
        return index[6], in_order if starts is None else starts, *index[2:6]

    example = given[0] if given else q.new_empty(q.shape)
    batch, fixed = run.requests, (q.stride(0) // 8, q.stride(1) // 8, run.sm_scale)
    launch = bind(
        (q, k, v, example),
        operands(index),
        (batch, index.indices.stride(0), *fixed),
        scratch,
        cache_strides=strides,
        v_run=_run_of(call, k) if packed else 0,
    )
    (new_scratch,), new_out, returns = requested, allocator(example), run.returns_output

    def serve(
        index: Tensors, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Tensor | None:
        partials, out = new_scratch(), new_out() if out is None else out
        rest = [partials if each is None else each for each in operands(index)]
        if table:
            scalars = (batch, index[2].stride(0), *fixed)
            launch(q, k, v, out, partials, *rest, supply=lambda: scalars)
        else:
            launch(q, k, v, out, partials, *rest)
        return out if returns else None

    return serve


def packed_prefill(call: Call, bind: BindKernel, index: Index, tensors: Tensors) -> Serve:
    run: UnplannedRun = call.details
    require(run.sm_scale > 0, "the scale is not positive")
    q, k, v, out, new_k, new_v = (*tensors, None, None)[:6]
    rows = (tensors[0], *(tensors[4:] or tensors[:1] * 2))
    fixed = (*(step // 8 for each in rows for step in each.stride()[:2]), run.sm_scale)
    launch = bind(
        (q, k, v, out, new_k, new_v, index.query_starts, *index[2:]),
        (len(index.lengths), len(tensors[0]), index.indices.stride(0), *fixed),
        v_run=_run_of(call, tensors[1]),
        room=(run.requests, call.size.rows),
    )

    def serve(index: Tensors, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *new: Tensor) -> None:
        starts, _, table, *rest = (q if each is None else each for each in index)
        scalars = (len(starts) - 1, len(q), table.stride(0), *fixed)
        launch(q, k, v, out, *(new or (q, q)), starts, table, *rest, supply=lambda: scalars)

    return serve


def _run_of(call: Call, k: Tensor) -> int:
    """How many of a packed cache's tokens have their values side by side."""
    return ALIGNMENT // k.itemsize if INTERLEAVED in call.form.flags else k.shape[3]


def prefill(call: Call, bind: BindKernel, index: Index, tensors: Tensors) -> Serve:
    """The kernel reads a page table. A block table is one whose requests all fill their rows, with
    a last page whose length is negative, so that their lengths come out right."""
    run: UnplannedRun = call.details
    (q, k, v, *_), op, scaled = tensors, run.op, SCALED in call.form.flags
    assert isinstance(op, Prefill)
    page_size = op.page_size if isinstance(op, PagedPrefill) else 0
    if page_size:
        k, v = paged_cache.halves((k, v), op.layout)
    example = q.new_empty(1, op.num_qo_heads, op.value_dim)
    unused = _constant(q.device, *[1] * run.requests)  # also the lengths of pages of one token
    partials = q.new_empty(SPLIT_FLOATS if run.most_keys else 4, dtype=torch.float32)
    new_out, new_partials = allocators(example), allocator(partials)
    scales = q.new_empty(1, *q.shape[1:]) if scaled else q
    fixed = (0, run.most_keys, *op.wide_strides(scales, k, v), run.sm_scale, 1.0, -math.inf)
    launch = bind(
        (q, k, v, example, partials, index.sinks if op.sinks else unused, *[unused] * 7),
        Scalars(1, len(q), *fixed),
        k_strides=op.strides(k),
        v_strides=op.strides(v),
        write_lse=False,
        room=(run.requests, call.size.rows),
    )

    def serve(
        index: Tensors, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Tensor | None:
        query_starts, starts, indices, lengths, k_scale, v_scale, sinks = index
        batch, rows = len(query_starts) - 1, len(q)
        if scaled:
            q = _scaled(q, k_scale)
        if run.addressing == TABLE:
            step = indices.stride(0)
            starts = torch.arange(0, batch * step + 1, step, dtype=torch.int32, device=q.device)
            lengths = lengths - (step - 1) * page_size
        # Hopper's kernel needs a zero. Its launch also lets the lengths be read early, as they are.
        counter = unused if torch.version.hip else unused.new_zeros(1)
        out = new_out(rows)() if out is None else out
        sinks, *pages = (unused if each is None else each for each in (sinks, indices, lengths))
        launch(
            q, k, v, out, new_partials(), sinks, counter, query_starts, starts, *pages,
            unused, unused, supply=lambda: (batch, rows, *fixed),
        )  # fmt: skip
        if scaled:
            out.mul_(v_scale.view(()))
        return out if run.returns_output else None

    return serve


def solution(call: Call, function: Function) -> Serve:
    run: UnplannedRun = call.details
    require(PACKED not in call.form.flags, "a dataset's solution cannot read a packed cache")
    scaled, decodes = SCALED in call.form.flags, isinstance(run.op, GqaDecode)
    require(not scaled or run.op.dtype == "bfloat16", "float16 queries cannot take a key scale")

    def serve(
        given: Tensors, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Tensor | None:
        index, rows = Index(*given), len(q)
        table = as_page_table(run, index, rows).values()
        if run.addressing != RAGGED:
            k, v = paged_cache.halves((k, v), run.op.layout)
        by_request = decodes and index.query_starts is not None
        if by_request:  # a request that pads a graph's batch has no query
            q = q[index.query_starts[:-1].clamp(max=rows - 1)]
        q = _scaled(q, index.k_scale) if scaled else q.contiguous()
        last = (run.sm_scale, index.sinks.float()) if run.op.sinks else (run.sm_scale,)
        result, *_ = function(q, fp8.as_declared(k), fp8.as_declared(v), *table, *last)
        result = result * index.v_scale.view(()) if scaled else result
        if by_request:
            row = torch.arange(rows, dtype=torch.int32, device=q.device)
            request = torch.searchsorted(index.query_starts[1:], row, right=True)
            asked = (request < len(q))[:, None, None]
            result = torch.where(asked, result[request.clamp(max=len(q) - 1)], out)  # type: ignore[arg-type]
        out = result.contiguous() if out is None else out.copy_(result)
        return out if run.returns_output else None

    return serve


@functools.cache
def _constant(device: torch.device, *values: int) -> Tensor:
    """Never freed, since a graph may point at it, and ready for any stream."""
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device)


def _scaled(q: Tensor, scale: Tensor) -> Tensor:
    return torch.mul(q, scale.view(()), out=q.new_empty(q.shape))
