"""What the three forms of prefill share: a run's tensors, their checks, and its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
from fib_apply.adapters.base import BindKernel, Call, Tensors, require
from fib_apply.adapters.flashinfer.attention import empty_lse
from fib_apply.adapters.flashinfer.plans import Outline
from fib_apply.adapters.flashinfer.runs import Run, RunAdapter
from fib_apply.adapters.heads import require_aligned
from fib_apply.adapters.layouts import allocators, layout_of
from fib_apply.hardware import ALIGNMENT
from fib_apply.ops.prefill import PagedPrefill, Prefill
from fib_apply.ops.prefill_sizes import Scalars

Allocators = Callable[[int], Callable[[], Tensor]]
ScalarsOf = Callable[[Tensor, Tensor], tuple[float, ...]]  # of a call's k and v


@dataclass(frozen=True)
class PrefillRun(Run):
    op: Prefill
    most_keys: int = 0  # in a request, rounded up; 0 if they are not to be split

    def allocators(self, q: Tensor) -> tuple[Allocators, Allocators]:
        """Of an output and of an LSE, for any number of queries."""
        out = q.new_empty(1, self.op.num_qo_heads, self.op.value_dim)
        return allocators(out), allocators(out.new_empty(out.shape[:2], dtype=torch.float32))

    def bound(
        self, call: Call, bind: BindKernel, tensors: Tensors, operands: Tensors, most_requests: int
    ) -> tuple[Callable[..., None], ScalarsOf]:
        """The launcher, and the scalars that follow a call's own requests, queries and keys."""
        q, k, v, _, _ = self.split(tensors)
        fixed = (self.most_keys, *self.op.wide_strides(q, k, v))
        factors = (self.sm_scale, self.v_scale, empty_lse(call.device))
        launch = bind(
            operands,
            Scalars(1, len(q), 0, *fixed, *factors),
            k_strides=self.op.strides(k),
            v_strides=self.op.strides(v),
            v_offset=tensors[1].stride(1) if self.stacked else 0,
            write_lse="lse" in call.form.flags,
            room=(most_requests, call.size.rows),
        )
        scalars = (*fixed, *factors)
        if self.op.layout == "NHD" or isinstance(self.op, PagedPrefill):
            return launch, lambda k, v: scalars
        vector = ALIGNMENT // k.itemsize

        def by_head(k: Tensor, v: Tensor) -> tuple[float, ...]:
            """A head's stride grows with the number of keys, so no guard holds it."""
            k_head, v_head = k.stride(0), v.stride(0)
            require(not (k_head % vector or v_head % vector), "k or v is unaligned")
            return *fixed[:-2], k_head // vector, v_head // vector, *factors

        return launch, by_head

    def outline(self, tensors: Tensors) -> Outline:
        q, k, v, _, _ = self.split(tensors)
        layout = _by_token(0, q=q)
        if not isinstance(self.op, PagedPrefill):
            return layout | _by_token(self.op.layout.index("N"), k=k, v=v), {}
        cache = paged_cache.outline(self.cache(tensors), self.op.layout)
        return layout | cache, {"num_pages": len(k)}


class PrefillAdapter(RunAdapter):
    def check(self, call: Call, tensors: Tensors) -> None:
        run: PrefillRun = call.details
        op, device = run.op, call.device
        if isinstance(op, PagedPrefill):
            paged_cache.check(run.cache(tensors), op, device, op.cache_dtype)
        q, k, v, _, _ = run.split(tensors)
        heads = (len(q), op.num_qo_heads)  # `read` has held their count to the key
        require_aligned(q, "q", (*heads, op.head_dim), op.torch_dtype, device)
        if not isinstance(op, PagedPrefill):
            require(k.ndim == 3 and k.numel(), "k is empty or has an unexpected shape")
            shape = list(k.shape[:2])
            shape[op.layout.index("H")] = op.num_kv_heads
            require_aligned(k, "k", (*shape, op.head_dim), op.cache_dtype, device)
            require_aligned(v, "v", (*shape, op.value_dim), op.cache_dtype, device)
            # Within a tile, the kernel's offsets have 32 bits.
            require(max(op.strides(x)[1] for x in (k, v)) < 2**23, "tokens lie too far apart")
        run.check_given(tensors, (*heads, op.value_dim), device)


def _by_token(axis: int, **tensors: Tensor) -> dict[str, Any]:
    """Their layout, less any strides that would not do for another number of tokens."""
    layout = layout_of(**tensors)
    for name, facts in layout.items():
        if tensors[name].stride(axis) < tensors[name].stride(1 - axis):
            facts.pop("strides", None)
    return layout
