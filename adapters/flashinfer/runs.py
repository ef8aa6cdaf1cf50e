"""The options and tensors of one decode or prefill call, and how its results are returned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import Adapter, Call, Form, Tensors, require, require_like
from fib_apply.adapters.flashinfer.attention import empty_lse
from fib_apply.adapters.flashinfer.run_setup import run_setup
from fib_apply.adapters.flashinfer.sink_wrappers import EXTRA
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, Prefill

STACKED, OUT, LSE, SINKS = 1, 2, 4, 8  # bits of a key: what a run was given


@dataclass(frozen=True)
class Run:
    """A run's tensors are q, a stacked cache or k and v, then `out` and `lse` or sinks if given."""

    op: GqaDecode | Prefill
    key: Any  # less the plan's kind
    sm_scale: float
    v_scale: float
    return_lse: bool
    stacked: bool = False
    out_given: bool = False
    lse_given: bool = False

    def cache(self, tensors: Tensors) -> Tensors:
        return tensors[1 : 2 if self.stacked else 3]

    def split(self, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
        """q, k, v, out and lse, with the keys and values as the definition has them."""
        cache = self.cache(tensors)
        paged = isinstance(self.op, GqaDecode | PagedPrefill)
        k, v = paged_cache.halves(cache, self.op.layout) if paged else cache
        out = tensors[1 + len(cache)] if self.out_given else None
        return tensors[0], k, v, out, tensors[-1] if self.lse_given else None

    def form(self, adapter: str, backend: str, **more: bool) -> Form:
        flags = {
            "lse": self.lse_given or self.return_lse,
            "out": self.out_given,
            "v_scale": self.v_scale != 1,
        }
        names = sorted(name for name, on in (flags | more).items() if on)
        return Form(adapter, tuple(names), backend)

    def check_given(self, tensors: Tensors, shape: Sequence[int], device: int) -> None:
        """`out`, which has that shape, `lse` and the sinks."""
        *_, out, lse = self.split(tensors)
        if out is not None:
            require_like(out, "out", shape, self.op.torch_dtype, device)
            require(out.is_contiguous(), "the output is not contiguous")
        if lse is not None:
            require_like(lse, "lse", shape[:2], torch.float32, device)
            require(lse.is_contiguous(), "lse is not contiguous")
        for each in self.sinks(tensors):  # flashinfer reads any as float32
            require_like(each, "sinks", (self.op.num_qo_heads,), torch.float32, device)

    def sinks(self, tensors: Tensors) -> Tensors:
        return tensors[-1:] if self.op.sinks else ()

    def commit(self, call: Call, tensors: Tensors, results: Sequence[Tensor]) -> Any:
        """What flashinfer would return, from what a solution has."""
        result, (*_, out, lse) = results[0], self.split(tensors)
        if self.v_scale != 1:
            result = result * self.v_scale
        if "lse" in call.form.flags:
            new_lse = results[1].clamp(min=empty_lse(call.device))
            lse = new_lse.contiguous() if lse is None else lse.copy_(new_lse)
        out = result.contiguous() if out is None else out.copy_(result)
        return (out, lse) if self.return_lse else out


class RunAdapter(Adapter):
    """A call's details are a `Run`."""

    setup = staticmethod(run_setup)

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        paged = isinstance(call.op, GqaDecode | PagedPrefill)
        return paged and not call.details.split(tensors)[1].is_contiguous()


def require_sinks_as_planned(op: GqaDecode | Prefill, bits: int, return_lse: object) -> None:
    require(bool(bits & SINKS) == op.sinks, "no sinks were given" if op.sinks else EXTRA)
    require(not op.sinks or not (bits & LSE or return_lse), "the LSE is asked for with sinks")


def given_flags(bits: int) -> tuple[bool, bool, bool]:
    """A run's `stacked`, `out_given` and `lse_given`."""
    return bool(bits & STACKED), bool(bits & OUT), bool(bits & LSE)
