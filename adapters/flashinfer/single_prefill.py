"""`single_prefill_with_kv_cache`, and so its `_return_lse` form."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import (
    BindKernel,
    Call,
    Function,
    Reading,
    Serve,
    Snapshot,
    Tensors,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer.attention import scales, uses_alibi
from fib_apply.adapters.flashinfer.plans import Kind, accepted, kind_of
from fib_apply.adapters.flashinfer.prefill_plan import variant_of
from fib_apply.adapters.flashinfer.prefill_run import PrefillAdapter, PrefillRun
from fib_apply.adapters.layouts import allocator
from fib_apply.errors import Declined
from fib_apply.ops import fp8
from fib_apply.ops.prefill import SinglePrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.prefill_sizes import SPLIT_FLOATS
from fib_apply.ops.sizes import power_above

UNPACKED, PACKED = "mask", "packed_mask"
Lengths = tuple[int, int]  # a call's queries and keys


class SingleRequestPrefill(PrefillAdapter):
    """A custom mask is the last of a call's tensors, and is flat."""

    name = "single_prefill"
    target = f"flashinfer.prefill:{SinglePrefill.api}"
    op_class = SinglePrefill
    ignored = ("rope_scale", "rope_theta")

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        custom_mask: Tensor | None,
        packed_custom_mask: Tensor | None,
        causal: bool,
        kv_layout: str,
        pos_encoding_mode: str,
        sm_scale: float | None,
        window_left: int,
        logits_soft_cap: float | None,
        backend: str,
        return_lse: bool,
        k_scale: float | None = None,
        v_scale: float | None = None,
    ) -> Reading:
        tensors: Tensors
        if packed_custom_mask is not None:
            mask, tensors = PACKED, (q, k, v, packed_custom_mask)
        elif custom_mask is not None:
            require(custom_mask.is_contiguous(), "the mask is not contiguous")
            mask, tensors = UNPACKED, (q, k, v, custom_mask.view(-1))
        else:
            mask, tensors = "", (q, k, v)
        key, lengths = _understood(
            q.shape, k.shape, v.shape, q.dtype, k.dtype, q.get_device(), mask,
            mask and tensors[-1].shape, causal, kv_layout, pos_encoding_mode, window_left, backend,
        )  # fmt: skip
        # These may be new in every call, so they are understood only once the key is admitted.
        return (key, logits_soft_cap, return_lse, sm_scale, k_scale, v_scale), lengths, tensors

    def describe(self, key: Any) -> Call:
        kind, (cap, return_lse, sm_scale, k_scale, v_scale) = accepted(key[0]), key[1:]
        mask, most_keys = kind.details
        uses_alibi("ALIBI" if kind.op.alibi else "NONE", cap)
        op = replace(kind.op, soft_cap=float(cap or 0))
        factors = scales(op.head_dim, sm_scale, None, k_scale, v_scale)
        run = PrefillRun(op, None, *factors, bool(return_lse), most_keys=most_keys)
        form = run.form(self.name, kind.backend, **{PACKED: mask == PACKED})
        return Call(op, form, kind.size, kind.device, run)

    def free_axes(self, call: Call) -> Mapping[int, int]:
        op = call.details.op
        axis = op.layout.index("N")
        return {0: 0, 1: axis, 2: axis} | ({3: 0} if op.masked else {})

    def check(self, call: Call, tensors: Tensors) -> None:
        super().check(call, tensors)
        if call.details.op.masked:
            dtype = torch.uint8 if PACKED in call.form.flags else torch.bool
            require_like(tensors[3], "the mask", tensors[3].shape, dtype, call.device)

    def with_kernel(
        self, call: Call, bind: BindKernel, lengths: Lengths, tensors: Tensors
    ) -> Serve:
        run: PrefillRun = call.details
        q, k, v, *mask = tensors
        new_out, new_lse = run.allocators(q)
        unused = q.new_empty(4, dtype=torch.float32)
        partials = unused.new_empty(SPLIT_FLOATS) if run.most_keys else unused
        example_mask = unused.view(torch.uint8) if mask else unused
        operands = (q, k, v, new_out(1)(), partials, *[unused] * 6, example_mask, unused)
        launch, scalars_of = run.bound(call, bind, tensors, operands, 1)
        new_partials = allocator(partials) if run.most_keys else None
        return_lse = run.return_lse

        def serve(lengths: Lengths, q: Tensor, k: Tensor, v: Tensor, mask: Any = None) -> Any:
            scalars = scalars_of(k, v)
            out, lse = new_out(lengths[0])(), new_lse(lengths[0])() if return_lse else unused
            launch(
                q, k, v, out, new_partials() if new_partials else unused, lse,
                unused, unused, unused, unused, unused,
                unused if mask is None else _packed(mask), unused,
                supply=lambda: (1, *lengths, *scalars),
            )  # fmt: skip
            return (out, lse) if return_lse else out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        run: PrefillRun = call.details

        def serve(_: Lengths, *tensors: Tensor) -> Any:
            mask = [_packed(each).view(torch.int8) for each in tensors[3:]]
            dense = (fp8.as_declared(each.contiguous()) for each in tensors[:3])
            return run.commit(call, tensors, function(*dense, *mask, run.sm_scale))

        return serve

    def snapshot(self, call: Call, lengths: Lengths, tensors: Tensors) -> Snapshot:
        run: PrefillRun = call.details
        axes = dict(zip(("total_q", "total_kv"), lengths, strict=True))
        return Snapshot(run.outline(tensors)[0], axes, {"sm_scale": run.sm_scale})

    def backend(self) -> str:
        return "auto"


@functools.lru_cache(maxsize=8192, typed=True)
def _understood(*arguments: Any) -> tuple[Kind | str, Lengths]:
    """What calls of about this size share, without a soft cap, or why this one is declined."""
    require(Tensor not in map(type, arguments), "an option is a tensor")  # the cache would keep it
    try:
        return _key_of(*arguments)
    except Declined as reason:
        return str(reason), (0, 0)


def _key_of(q: torch.Size, k: torch.Size, v: torch.Size, *options: Any) -> tuple[Kind, Lengths]:
    q_dtype, k_dtype, device, mask, mask_shape, causal, layout, encoding, window, backend = options
    require(backend in ("auto", "fa2", "fa3"), f"the back end is {backend}")
    require(not mask or backend != "fa3", "fa3 has no custom masks")
    require(layout in ("NHD", "HND"), "the layout is neither NHD nor HND")
    require(len(q) == len(v) == 3 and k[:2] == v[:2], "q, k or v has an unexpected shape")
    require(q.numel() and v.numel(), "there are no queries or no keys")
    keys, heads = v[layout.index("N")], (q[1], v[layout.index("H")])
    op = _op_of((q[2], v[2]), heads, (q_dtype, k_dtype), encoding, window, causal, layout, mask)
    mask_size = -(-q[0] * keys // (8 if mask == PACKED else 1))
    require(not mask or mask_shape == (mask_size,), "the mask has an unexpected shape")
    require(keys >= q[0] or not op.causal, "there are more causal queries than keys")
    split = op.worth_splitting([q[0]], [keys], hardware.identify(device).compute_units)
    size = op.size(batch_of((q[0], keys)))
    details = (mask, power_above(keys) * split)
    return kind_of(op, backend, False, size, device, details), (q[0], keys)


@functools.lru_cache(maxsize=1024)
def _op_of(*arguments: Any) -> SinglePrefill:
    dims, heads, dtypes, encoding, window, causal, layout, mask = arguments
    fields = variant_of(dims, heads, dtypes, encoding, window, None)
    fields |= {"causal": bool(causal) and not mask, "masked": bool(mask)}
    return SinglePrefill(**fields, layout=layout)


def _packed(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    packbits = sys.modules["flashinfer.prefill"].packbits
    packed: Tensor = packbits(mask, bitorder="little")
    return packed


ADAPTERS = (SingleRequestPrefill(),)
