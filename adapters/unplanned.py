"""What the adapters of attention without a plan share. Their lengths are known only on the device.

A host's `read` names its arguments for `reading`, and its `arguments` does the reverse.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from fib_apply.adapters import paged_cache, unplanned_serving, unplanned_setup
from fib_apply.adapters.base import (
    Adapter,
    Arguments,
    Call,
    CallSetup,
    Copies,
    Form,
    Inputs,
    Reading,
    Snapshot,
    Tensors,
    dtype_name,
    kv_dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.batches import (
    FRESH,
    LONG,
    OUT,
    PACKED,
    RAGGED,
    SCALED,
    SHORT_SINKS,
    TABLE,
    Attention,
    Batch,
    Index,
    Options,
    UnplannedRun,
    as_page_table,
)
from fib_apply.adapters.heads import require_aligned
from fib_apply.adapters.layouts import layout_of
from fib_apply.errors import Declined
from fib_apply.hardware import ALIGNMENT
from fib_apply.ops.base import Op
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill
from fib_apply.ops.prefill_sizes import LEAST_KEYS, rows_bucket
from fib_apply.ops.sinks import WITH_SINKS
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Case, Size, power_above

MOST_TOKENS = 1 << 30  # of a batch's page table: the kernels count them in 32 bits


def reading(batch: Batch, options: Options, most_queries: int, most_keys: int) -> Reading:
    """The host's two maxima steer only the choice, since a graph's replay may exceed them."""
    q, k, v, out, index, fresh = batch
    query_starts, starts, indices, lengths, k_scale, v_scale, sinks = index
    shape, device, addressing = q.shape, q.get_device(), options.addressing
    rows, beside = shape[0], () if out is None else (out, *fresh)
    # No guard holds these, since their sizes change with every step.
    for each in (query_starts, starts, indices, lengths):
        if each is not None:
            if type(each) is not Tensor or (
                each.dtype is not torch.int32 and not (each is lengths and LONG in options.flags)
            ):
                raise Declined("an index tensor is not int32")
            if each.get_device() != device or each.stride()[-1] != 1:
                raise Declined("an index tensor is strided or on another device")
    for each in () if k_scale is None and v_scale is None else (k_scale, v_scale):
        usable = type(each) is Tensor and each.dtype is torch.float32 and each.numel() == 1
        require(usable and each.get_device() == device, "a scale is not one float32 on the device")
    if sinks is not None:
        usable = type(sinks) in (Tensor, Parameter) and sinks.shape == shape[1:2]
        usable = usable and sinks.get_device() == device and sinks.is_contiguous()
        require(usable, "the sinks are not one dense row on the device")
        sinks = sinks.dtype
    for each in beside:
        require(each.shape[0] == rows, "a tensor has other rows than q")
    requests = rows if query_starts is None else query_starts.numel() - 1
    if addressing == TABLE:
        fits = indices.ndim == 2 and indices.shape[0] >= requests == lengths.numel()
        room = indices.stride()[0] * requests
    else:
        fits = starts.numel() > requests and (lengths is None or lengths.numel() >= requests)
        room = k.shape[0] if indices is None else indices.numel()
        fits = fits and (indices is None or indices.ndim == 1)
    require(fits, "the index tensors do not describe one batch")
    require(rows and requests > 0 and room, "the batch is empty")
    if most_queries == 1 and options.decodes:
        # vLLM gives another maximum under capture than in the warm-up, and the key must not change.
        size, limits = (True, requests, requests, 0), (power_above(room), MOST_TOKENS)
    else:  # keys are split where they far outnumber their queries
        split = most_keys >= 4 * max(LEAST_KEYS, rows // requests)
        size = (False, rows_bucket(rows), power_above(requests), split and power_above(most_keys))
        limits = (power_above(room), power_above(min(max(requests * most_keys, 1), MOST_TOKENS)))
    shapes = (shape[1:], q.dtype, k.shape[1:], k.dtype, sinks, device)
    key = (options, shapes, size, limits, out is not None, k_scale is not None, lengths is None)
    return key, tuple(index), (q, k, v, *beside)


def window_of(window_size: Sequence[int], causal: object) -> int:
    """`window_left`, from FlashAttention's sizes to the left and the right, and of a sink."""
    left, right, *rest = window_size
    require(type(causal) is bool, "causal is not a bool")
    plain = left >= -1 and right in (-1, 0) and not any(rest) if causal else left == right == -1
    require(plain and not any(rest), "the window is not a causal one")
    return left


class Unplanned(Adapter):
    addressing: ClassVar[str]
    op_classes: ClassVar[tuple[type[Op], ...]]
    layouts: ClassVar[Sequence[str]] = ("NHD",)
    takes_fp8: ClassVar[bool] = True  # a cache, beside queries of 16 bits
    sinks_parameter: ClassVar[str] = ""  # if the host's function has one
    returns_output: ClassVar[bool] = True  # even if it was given
    ignored: ClassVar[Sequence[str]] = ()
    writes = ("out", "output")
    usual_flags: ClassVar[tuple[str, ...]] = (OUT,)
    with_kernel = staticmethod(unplanned_serving.kernel)
    with_function = staticmethod(unplanned_serving.solution)

    @abstractmethod
    def arguments(
        self, op: Attention, form: Form, batch: Batch, sm_scale: float, maxima: tuple[int, int]
    ) -> Arguments:
        """Of the host's call. `maxima` are those of a request's queries and keys."""

    def serves(self, op: Op) -> bool:
        more = map(WITH_SINKS.get, self.op_classes) if self.sinks_parameter else ()
        if type(op) not in (*self.op_classes, *more) or not isinstance(op, Attention):
            return False
        plain = not (op.alibi or getattr(op, "masked", False)) and op.layout in self.layouts
        return plain and (self.takes_fp8 or not op.kv_dtype)

    def kernel_operands(self, op: Op) -> str:
        return "unplanned" if isinstance(op, GqaDecode) else ""

    def describe(self, key: Any) -> Call:
        options, (heads, dtype, cache, cache_dtype, sinks, device), sizes, limits, *given = key
        out, scaled, no_lengths = given
        (decode, rows, requests, most_keys), flags = sizes, [*options.flags]
        require(len(heads) == 2, "q has an unexpected shape")
        page_size, kv_heads = _page_and_heads(cache, options)
        require(page_size == 1 or not no_lengths, "the lengths of the last pages are not given")
        require(page_size > 1 or no_lengths or self.addressing == TABLE, "last pages have lengths")
        require(kv_heads and heads[0] % kv_heads == 0, "query heads do not divide among KV heads")
        require(number(options.soft_cap, "the soft cap") >= 0, "the soft cap is negative")
        kv_dtype = kv_dtype_name(cache_dtype, dtype)
        require(scaled or not kv_dtype, "an fp8 cache has no scales")
        fields = {"layout": options.layout, "window_left": int(options.window_left)}
        fields |= {"soft_cap": float(options.soft_cap), "kv_dtype": kv_dtype}
        shape = (dtype_name(dtype), heads[0], kv_heads, heads[1])
        op: Attention
        if decode:
            op = GqaDecode(*shape, page_size, **fields)
        elif self.addressing == RAGGED:
            op = RaggedPrefill(*shape, causal=options.causal, **fields)
        else:
            op = PagedPrefill(*shape, page_size, causal=options.causal, **fields)
        require(self.serves(op), "no kernel reads such a cache")
        if sinks is not None:
            require(sinks in (torch.float32, dtype), "the sinks are neither float32 nor like q")
            op = WITH_SINKS[type(op)](**asdict(op))
            require(self.serves(op), "the host may not apply sinks to such a call")
        # Prefill takes its key scale through the queries, which float16 has too little range for.
        in_kernel = decode or PACKED in flags
        require(in_kernel or not scaled or op.dtype == "bfloat16", "float16 prefill has scales")
        require(limits[0] * page_size <= MOST_TOKENS, "the page table is too long")
        scale = heads[1] ** -0.5 if options.sm_scale is None else options.sm_scale
        facts = number(scale, "the scale"), requests, int(most_keys), self.returns_output
        run = UnplannedRun(op, self.addressing, *facts)
        flags += [OUT] * out + [SCALED] * scaled + [SHORT_SINKS] * (sinks == dtype)
        size = Size(rows, UNKNOWN_LENGTH, min(limits[0] * page_size, limits[1]))
        return Call(op, self.form(sorted(flags)), size, device, run)

    def check(self, call: Call, tensors: Tensors) -> None:
        (q, k, v, *beside), op, device = tensors, call.details.op, call.device
        heads, value_dim = (len(q), op.num_qo_heads), getattr(op, "value_dim", op.head_dim)
        require_aligned(q, "q", (*heads, op.head_dim), op.torch_dtype, device)
        for each in beside[1:]:
            shape = (len(q), op.num_kv_heads, op.head_dim)
            require_aligned(each, "a new key or value", shape, op.torch_dtype, device)
        for each in beside[:1]:
            require_like(each, "out", (*heads, value_dim), op.torch_dtype, device)
            require(each.is_contiguous(), "the output is not contiguous")
        if self.addressing == RAGGED:
            for name, x, dim in (("k", k, op.head_dim), ("v", v, value_dim)):
                require_aligned(x, name, (len(k), op.num_kv_heads, dim), op.cache_dtype, device)
                require(x.stride(0) < 2**23, "tokens lie too far apart")
        elif PACKED in call.form.flags:
            _check_packed(k, v, op, device)
        else:
            paged_cache.check((k, v), op, device, op.cache_dtype)

    def free_axes(self, call: Call) -> Mapping[int, int]:
        if isinstance(call.op, GqaDecode):
            return {}
        rows = (0, 1, 2) if self.addressing == RAGGED else (0,)
        flags = call.form.flags
        return dict.fromkeys((*rows, *range(3, 3 + (OUT in flags) + 2 * (FRESH in flags))), 0)

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        return self.addressing != RAGGED and not tensors[1].is_contiguous()

    def snapshot(self, call: Call, index: Any, tensors: Tensors) -> Snapshot:
        (q, k, v, *_), run, index = tensors, call.details, Index(*index)
        layout = layout_of(q=q, **dict(zip(("key", "value"), tensors[4:], strict=False)))
        table = as_page_table(run, index, len(q))
        if self.addressing == RAGGED:
            return Snapshot(layout | layout_of(k=k, v=v), {}, {"sm_scale": run.sm_scale}, table)
        if PACKED in call.form.flags:
            layout |= layout_of(k_cache=k)
        else:
            layout |= paged_cache.outline((k, v), run.op.layout)
        if self.addressing == TABLE:
            layout["block_table"] = {"width": power_above(index.indices.shape[1])}
        table["kv_indices"] = table["kv_indices"][: paged_cache.MOST_PAGES_TRACED]
        return Snapshot(layout, {"num_pages": len(k)}, {"sm_scale": run.sm_scale}, table)

    def runnable(self, form: Form, case: Case) -> Case:
        return unplanned_setup.without_empty_requests(case)

    def setup(
        self, op: Attention, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        def arguments(batch: Batch, maxima: tuple[int, int]) -> Arguments:
            given, keywords = self.arguments(op, form, batch, inputs["sm_scale"], maxima)
            return given, keywords | ({self.sinks_parameter: batch.small.sinks} if op.sinks else {})

        return unplanned_setup.setup(self.addressing, arguments, op, form, case, inputs, copies)


def _page_and_heads(cache: Sequence[int], options: Options) -> tuple[int, int]:
    """From the shape of one page of keys."""
    if PACKED in options.flags:
        require(len(cache) == 4, "the cache has an unexpected shape")
        return cache[2], cache[0]
    if len(cache) == 2 and options.addressing != TABLE:
        return 1, cache[0]
    require(len(cache) == 3 and options.addressing != RAGGED, "the cache has an unexpected shape")
    return (cache[0], cache[1]) if options.layout == "NHD" else (cache[1], cache[0])


def _check_packed(k: Tensor, v: Tensor, op: GqaDecode | PagedPrefill, device: int) -> None:
    vector, heads = ALIGNMENT // k.itemsize, (len(k), op.num_kv_heads)
    keys = (*heads, op.head_dim // vector, op.page_size, vector)
    require_like(k, "the cache", keys, op.cache_dtype, device)
    require_like(v, "the cache", (*heads, op.head_dim, op.page_size), op.cache_dtype, device)
    dense = k[0].is_contiguous() and v[0].is_contiguous() and k.stride(0) == v.stride(0)
    require(dense, "the cache's pages are strided")
    require(not (k.stride(0) % 128 or op.page_size % vector), "the cache is unaligned")
