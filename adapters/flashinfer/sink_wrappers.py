"""flashinfer's two wrappers for attention with sinks, whose runs end in those of their parents.

They are called as `run(q, cache, sinks, sm_scale)`. The parents' own keyword `sinks` is declined,
since the back ends that we serve refuse or ignore it.
"""

import dataclasses
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor

from fib_apply.adapters.base import Observer, number, require
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.sinks import WITH_SINKS

MODULE = "flashinfer.attention._core"
DECODE, PREFILL = "BatchDecodeWithAttentionSinkWrapper", "BatchAttentionWithAttentionSinkWrapper"
EXTRA = "extra arguments were given"
# These show in the wrapper's attributes.
IGNORED = (
    *("float_workspace_buffer", "kv_layout", "use_cuda_graph", "backend", "kwargs"),
    *("qo_indptr_buf", "paged_kv_indptr_buf", "paged_kv_indices_buf", "paged_kv_last_page_len_buf"),
)
Paged = TypeVar("Paged", GqaDecode, PagedPrefill)


def observer(name: str) -> Observer:
    """Only the constructor knows what the wrapper's kernel was compiled for."""

    def made(
        self: Any,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        head_dim_qk: int,
        head_dim_vo: int,
        window_left: int,
    ) -> list[Any]:
        if type(self) is getattr(sys.modules[MODULE], name):
            sizes = head_dim_qk, head_dim_vo, window_left >= 0
            self._fib_apply_sinks = (q_data_type, kv_data_type, *sizes)
        return []

    return Observer([f"{MODULE}:{name}.__init__"], made, IGNORED, lambda wrapper, reason: None)


def takes_sinks(wrapper: Any) -> bool:
    return "_fib_apply_sinks" in wrapper.__dict__


def planned(wrapper: Any, op: Paged) -> Paged:
    """`op`, with sinks if this is such a wrapper."""
    if not takes_sinks(wrapper):
        return op
    asked = (op.torch_dtype, op.cache_dtype, op.head_dim, op.head_dim, op.window_left >= 0)
    require(asked == wrapper._fib_apply_sinks, "the wrapper was made for another plan")
    plain = not (op.soft_cap or op.alibi or getattr(op, "masked", False))
    require(plain, "the kernel with sinks has no cap, ALiBi or custom mask")
    with_sinks: Paged = WITH_SINKS[type(op)](**dataclasses.asdict(op))
    return with_sinks


def read(args: tuple[Any, ...], *scales: Any) -> tuple[Tensor, float]:
    """The sinks and `sm_scale`, into which the wrapper has folded the `scales` of q and k."""
    require(len(args) == 2 and isinstance(args[0], Tensor) and scales == (None, None), EXTRA)
    return args[0], number(args[1], "sm_scale")


def made_for(op: GqaDecode | PagedPrefill, workspace: Tensor, **options: Any) -> Any:
    kind = getattr(sys.modules[MODULE], DECODE if isinstance(op, GqaDecode) else PREFILL)
    options |= {"q_data_type": op.torch_dtype, "kv_data_type": op.cache_dtype}
    options |= {"head_dim_qk": op.head_dim, "head_dim_vo": op.head_dim}
    return kind(workspace, op.layout, window_left=op.window_left, **options)


def serves(op: Any, plain: type, name: str) -> bool:
    """Whether this flashinfer has a wrapper for an op with sinks."""
    there = hasattr(sys.modules.get(MODULE), name)
    return there and type(op) is WITH_SINKS[plain] and not op.soft_cap
