"""aiter's latent attention, which both servers and the ROCm port's MLA wrapper call.

Each function writes `o`. What it returns is its scratch memory, and ours returns `(o, None)`.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    BindKernel,
    Call,
    CallSetup,
    Copies,
    Form,
    Function,
    Inputs,
    Reading,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    kv_dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.adapters.paged_cache import MOST_PAGES_TRACED, table_within
from fib_apply.adapters.unplanned import MOST_TOKENS
from fib_apply.adapters.unplanned_setup import without_empty_requests
from fib_apply.ops import fp8
from fib_apply.ops.mla import CKV_DIM, KPE_DIM, Mla, MlaDecode, MlaPrefill, Scratch
from fib_apply.ops.mla_fp8 import Fp8MlaDecode, with_cache
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Case, Size, power_above

WIDTH = CKV_DIM + KPE_DIM
PARTIAL_ROWS = 1 << 15  # two for each row of the programs that 512 compute units hold
# A form's flags. The servers compute a schedule from the very lengths that the call is given.
SCHEDULED, INTRA_BATCH, SPLITS = "scheduled", "intra_batch", "splits_"
_SCHEDULE = (
    *("work_meta_data", "work_indptr", "work_info_set"),
    *("reduce_indptr", "reduce_final_map", "reduce_partial_map"),
)


def _reading(tensors: Tensors, index: Tensors, sm_scale: Any, *flags: str) -> Reading:
    """The tensors are q, the cache, `o`, and the scale of a cache in fp8."""
    (q, cache, *_), (queries, starts, indices) = tensors, index
    device = q.get_device()
    for each in index:  # no guard holds these, since their sizes change with every step
        require(type(each) is Tensor and each.dtype is torch.int32, "an index tensor is not int32")
        placed = each.get_device() == device and each.stride() == (1,)
        require(placed, "an index tensor is strided or on another device")
    requests = len(queries) - 1
    require(0 < requests < len(starts), "the index tensors do not describe one batch")
    require(0 < len(indices) <= MOST_TOKENS, "the page table is empty or too long")
    sizes = (q.shape, cache.shape[1:], requests, power_above(len(indices)))
    index = (queries, starts[: requests + 1], indices)
    return (sizes, q.dtype, cache.dtype, device, sm_scale, flags), index, tensors


class MlaPrefillFwd(Adapter):
    name = "aiter_mla_prefill"
    target = "aiter.mla:mla_prefill_fwd"
    op_class: ClassVar[type[Mla]] = MlaPrefill
    ignored: ClassVar[Sequence[str]] = ("kv_last_page_lens", "max_seqlen_q")
    writes = ("o",)
    returns_scratch = True

    @staticmethod
    def read(
        q: Tensor,
        kv_buffer: Tensor,
        o: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        sm_scale: float | None,
    ) -> Reading:
        return _reading((q, kv_buffer, o), (qo_indptr, kv_indptr, kv_indices), sm_scale)

    def serves(self, op: Any) -> bool:
        # Its scale goes through the queries, which float16 has too little range for.
        in_fp8 = type(op) is Fp8MlaDecode and op.dtype == "bfloat16" and not self.op_class.causal
        usual = super().serves(op) or in_fp8
        usual = usual and (op.head_dim_ckv, op.head_dim_kpe) == (CKV_DIM, KPE_DIM)
        return usual and op.page_size == 1

    def describe(self, key: Any) -> Call:
        (shape, page, requests, room), dtype, cache_dtype, device, sm_scale, flags = key
        require(len(shape) == 3 and shape[0] and shape[2] == WIDTH, "q has an unexpected shape")
        require(page == (1, 1, WIDTH), "the cache's pages do not hold one token each")
        op = self.op_class(dtype_name(dtype), shape[1], 1)
        op = with_cache(op, kv_dtype_name(cache_dtype, dtype))
        require(self.serves(op), "only decode with bfloat16 queries reads a cache in fp8")
        require(op.causal or shape[0] == requests, "q has an unexpected shape")
        scale = WIDTH**-0.5 if sm_scale is None else number(sm_scale, "sm_scale")
        size = Size(shape[0], UNKNOWN_LENGTH, room)
        return Call(op, self.form(flags), size, device, scale)

    def check(self, call: Call, tensors: Tensors) -> None:
        q, cache, _, *scale = tensors
        for each in scale:
            usable = each.dtype is torch.float32 and each.numel() == 1
            require(usable and each.get_device() == call.device, "kv_scale is not one float32")
        shapes = (q.shape, cache.shape, (*q.shape[:2], CKV_DIM))
        for name, tensor, shape in zip(("q", "the cache", "o"), tensors, shapes, strict=False):
            dtype = cache.dtype if tensor is cache else q.dtype
            require_like(tensor, name, shape, dtype, call.device)
            require(tensor.is_contiguous(), f"{name} is not contiguous")

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        return True

    def with_kernel(self, call: Call, bind: BindKernel, index: Tensors, tensors: Tensors) -> Serve:
        q, cache, out, *_ = tensors
        partials = q.new_empty(PARTIAL_ROWS * CKV_DIM)
        partial_lse = q.new_empty(PARTIAL_ROWS, dtype=torch.float32)
        counters = index[0].new_empty(Scratch.SPLIT_STATE)
        operands = (out, partials, partial_lse, *index, index[1], partial_lse, counters)
        launch = bind(
            (q, q, cache[:, 0], cache[:, 0], *operands),
            sm_scale=call.details,
            most_scores=call.size.rows * call.size.capacity,
            write_lse=False,
        )
        new_partials, new_lse, new_counters = map(allocator, (partials, partial_lse, counters))

        def serve(index: Tensors, q: Tensor, cache: Tensor, out: Tensor) -> tuple[Tensor, None]:
            # The counters come last, since the kernel may read lengths before that launch ends.
            lengths, lse = index[1].diff(), new_lse()
            scratch = (lse, new_counters().zero_())
            launch(q, q, cache, cache, out, new_partials(), lse, *index, lengths, *scratch)
            return out, None

        return _scaled(serve) if isinstance(call.op, Fp8MlaDecode) else serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(index: Tensors, q: Tensor, cache: Tensor, out: Tensor) -> tuple[Tensor, None]:
            queries = (each.contiguous() for each in _halves(q))
            table = self._table(index).values()
            result, _ = function(
                *queries, *_halves(fp8.as_declared(cache)[:, 0]), *table, call.details
            )
            return out.copy_(result), None

        return _scaled(serve) if isinstance(call.op, Fp8MlaDecode) else serve

    def snapshot(self, call: Call, index: Tensors, tensors: Tensors) -> Snapshot:
        table = self._table(index) | {"kv_indices": index[2][:MOST_PAGES_TRACED]}
        layout, axes = layout_of(kv_buffer=tensors[1]), {"num_pages": len(tensors[1])}
        return Snapshot(layout, axes, {"sm_scale": call.details}, table)

    def _table(self, index: Tensors) -> dict[str, Tensor]:
        named = zip(("qo_indptr", "kv_indptr", "kv_indices"), index, strict=True)
        return dict([*named][not self.op_class.causal :])

    def runnable(self, form: Form, case: Case) -> Case:
        return without_empty_requests(case)

    def setup(self, op: Mla, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        q = torch.cat([inputs["q_nope"], inputs["q_pe"]], -1)
        cache = torch.cat([inputs["ckv_cache"], inputs["kpe_cache"]], -1)[:, :, None]
        cache = fp8.as_stored(cache)
        caches = lay_out(cache, case.layout.get("kv_buffer", {}), copies(cache.nbytes))
        starts, indices = inputs["kv_indptr"].clone(), inputs["kv_indices"].clone()
        queries = inputs.get("qo_indptr", starts.new_tensor(range(case.rows + 1)))
        out, ones = q.new_empty(*q.shape[:2], CKV_DIM), starts.new_ones(case.rows)
        options, schedule = _scheduled(op, form, queries, starts, ones)
        options["sm_scale"] = inputs["sm_scale"]
        options |= {"kv_scale": q.new_full((1,), 0.5).float()} if cache.itemsize == 1 else {}
        table = (queries, starts, indices, ones, max(case.queries, default=1))

        def replan(shorter: Case) -> None:
            tensors = table_within(cache, op, without_empty_requests(shorter))
            starts.copy_(tensors["kv_indptr"])
            indices[: len(tensors["kv_indices"])] = tensors["kv_indices"]
            schedule()

        calls: list[Any] = [((q, each, out, *table), options) for each in caches]
        held = {"q": q, "kv_buffer": caches[0]}
        return CallSetup(
            calls, held, [out], lambda _: {"output": out}, None if op.causal else replan
        )


class MlaDecodeFwd(MlaPrefillFwd):
    name = "aiter_mla_decode"
    target = "aiter.mla:mla_decode_fwd"
    op_class = MlaDecode
    # A scale counts only beside fp8.
    ignored = ("kv_last_page_lens", "q_scale", "causal", *_SCHEDULE[1:])

    @staticmethod
    def read(  # type: ignore[override]
        q: Tensor,
        kv_buffer: Tensor,
        o: Tensor,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        max_seqlen_q: int,
        sm_scale: float | None,
        num_kv_splits: int | None,
        work_meta_data: Tensor | None = None,
        kv_scale: Tensor | None = None,
        intra_batch_mode: bool = False,
    ) -> Reading:
        require(max_seqlen_q == 1, "a request has several queries")
        flags: list[str] = []
        if work_meta_data is None:  # then a number of splits asks for reproducible bits
            require(num_kv_splits is None, "num_kv_splits was given")
        else:
            flags += [INTRA_BATCH] * bool(intra_batch_mode) + [SCHEDULED]
            flags += [f"{SPLITS}{num_kv_splits:d}"] if num_kv_splits else []
        tensors: Any = (q, kv_buffer, o)
        if kv_buffer.itemsize == 1:
            require(kv_scale is not None, "an fp8 cache has no scale")
            tensors += (kv_scale,)
        return _reading(tensors, (qo_indptr, kv_indptr, kv_indices), sm_scale, *flags)


def _scaled(serve: Serve) -> Serve:
    """The scale is on the device, where our kernel does not look for it."""

    def scaled(index: Tensors, q: Tensor, cache: Tensor, out: Tensor, scale: Tensor) -> Any:
        serve(index, q * scale.view(()), cache, out)
        return out.mul_(scale.view(())), None

    return scaled


def _halves(packed: Tensor) -> Tensors:
    return tuple(torch.tensor_split(packed, [CKV_DIM], -1))


def _scheduled(op: Mla, form: Form, *table: Tensor) -> tuple[dict[str, Any], Callable[[], None]]:
    """The keywords of a schedule made as the servers make it, and how to make it again."""
    if SCHEDULED not in form.flags:
        return {}, lambda: None
    aiter, heads = sys.modules["aiter"], op.num_qo_heads
    dtype, cache = op.torch_dtype, op.cache_dtype
    splits = next((int(x.removeprefix(SPLITS)) for x in form.flags if x.startswith(SPLITS)), None)
    intra = INTRA_BATCH in form.flags
    modes = {"fast_mode": not intra, "intra_batch_mode": intra}
    limits = modes | ({"num_kv_splits": splits} if splits else {})
    sizes = aiter.get_mla_metadata_info_v1(len(table[2]), 1, heads, dtype, cache, False, **limits)
    meta, indptr, work, *reduction = parts = [table[0].new_empty(n, dtype=x) for n, x in sizes]
    schedule = functools.partial(
        aiter.get_mla_metadata_v1, *table, heads, 1, False, meta, work, indptr, *reduction,
        max_seqlen_qo=1, uni_seqlen_qo=1, max_split_per_batch=splits or -1, dtype_q=dtype,
        dtype_kv=cache, **modes,
    )  # fmt: skip
    schedule()
    options = {"num_kv_splits": splits, "intra_batch_mode": intra}
    return dict(zip(_SCHEDULE, parts, strict=True)) | options, schedule


ADAPTERS = (MlaDecodeFwd(), MlaPrefillFwd())
