"""What the adapters of attention share: options, page tables, and flashinfer's habits."""

import functools
import math
import operator
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import dtype_name, kv_dtype_name, number, require
from fib_apply.adapters.flashinfer.plans import Plan
from fib_apply.adapters.flashinfer.sink_wrappers import takes_sinks
from fib_apply.errors import Declined
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import Prefill
from fib_apply.torch_internals import current_raw_stream, is_capturing

WORKSPACE_BYTES = 256 << 20


def use_scratch(plan: Plan, device: int, room: int) -> None:
    """Before a launch that was bound for partial results of `room` elements. A plan's runs share
    scratch memory, even where flashinfer's need none, so they must keep to one stream."""
    if room and plan.partials.numel() < room:
        raise Declined("the workspace is smaller than that of another wrapper")
    if (
        device == hardware.CPU_INDEX
        or (stream := current_raw_stream(device)) in hardware.checking_streams
    ):
        return
    # The default stream cannot be captured, which spares its runs a call to the driver.
    if plan.streams.setdefault(stream != 0 and is_capturing(), stream) != stream:
        raise Declined("the plan has been run on another stream")


def require_stock(wrapper: Any, *classes: Any) -> None:
    """A decode or prefill wrapper must compute what flashinfer's usually do."""
    if not takes_sinks(wrapper):
        require(type(wrapper) in classes, "the wrapper is a subclass")
        require(wrapper._jit_module is None, "the wrapper has a custom kernel")
    require(getattr(wrapper, "_batch_invariant", None) is None, "the wrapper is batch-invariant")


def steps(starts: list[int]) -> list[int]:
    return [*map(operator.sub, starts[1:], starts)]


def paged_lengths(
    starts: list[int], filled: list[int], page_size: int, seq_lens: list[int] | None
) -> list[int]:
    """Each request's tokens, from a page table's `indptr` and `last_page_len`."""
    lengths = pages = steps(starts)
    if page_size > 1 or filled != [1] * len(pages):
        lengths = [n and (n - 1) * page_size + last for n, last in zip(pages, filled, strict=False)]
        require(page_size > 1 or lengths == pages, "a last page is empty")  # no definition has it
    require(seq_lens in (None, lengths), "seq_lens differs from the page table")
    return lengths


def op_fields(
    head_dim: int,
    heads: tuple[int, int],
    dtypes: tuple[torch.dtype, torch.dtype],
    pos_encoding_mode: str,
    window_left: int,
    soft_cap: float | None,
) -> dict[str, Any]:
    """Those that decode and prefill share. The pairs are of queries and keys."""
    require(window_left >= -1 and (soft_cap or 0) >= 0, "the window or cap is negative")
    require(heads[0] % heads[1] == 0, "query heads do not divide among KV heads")
    return {
        "dtype": dtype_name(dtypes[0]),
        "num_qo_heads": int(heads[0]),
        "num_kv_heads": int(heads[1]),
        "head_dim": int(head_dim),
        "window_left": int(window_left),
        "soft_cap": float(soft_cap or 0),
        "alibi": uses_alibi(pos_encoding_mode, soft_cap),
        "kv_dtype": cache_kind(dtypes[1], dtypes[0]),
    }


def planned_cap(op: GqaDecode | Prefill, window: int, asked: int | None, cap: object) -> float:
    """A run's soft cap. `forward` overwrites the wrapper's window and cap, and `run` may ask for a
    window, but the kernel that `plan` chose may not have them."""
    planned = window == op.window_left and asked in (None, window)
    require(planned, "the window differs from the planned one")
    cap = number(cap or 0, "logits_soft_cap")
    require(cap > 0 if op.soft_cap else cap == 0, "the soft cap was not planned")
    return cap


def uses_alibi(pos_encoding_mode: str, soft_cap: float | None) -> bool:
    require(pos_encoding_mode in ("NONE", "ALIBI"), "positions are encoded inside attention")
    alibi = pos_encoding_mode == "ALIBI"
    # flashinfer then applies `sm_scale` twice.
    require(not (alibi and soft_cap), "ALiBi is combined with a soft cap")
    return alibi


def cache_kind(cache: torch.dtype, query: torch.dtype) -> str:
    """An op's `kv_dtype`. The ROCm port reads e4m3fn as e4m3fnuz or refuses it, on gfx950 too."""
    misread = torch.version.hip and cache == torch.float8_e4m3fn
    require(not misread, "the ROCm port has no e4m3fn")
    return kv_dtype_name(cache, query)


def scales(head_dim: int, sm_scale: object, *qkv_scales: object) -> tuple[float, float]:
    """What multiplies the scores, and what multiplies the output."""
    q_scale, k_scale, v_scale = (1.0 if x is None else number(x, "a scale") for x in qkv_scales)
    scale = head_dim**-0.5 if sm_scale is None else number(sm_scale, "sm_scale")
    return scale * q_scale * k_scale, v_scale


@functools.cache
def empty_lse(device: int) -> float:
    """The LSE of an empty request. Older kernels, ROCm's too, write -5e4 for minus infinity."""
    package = Path(sys.modules["flashinfer"].__path__[0])
    header = package / "data" / "include" / "flashinfer" / "math.cuh"
    finite = device >= 0 and (not header.exists() or b"inf = 5e4" in header.read_bytes())
    return -5e4 if finite else -math.inf


@functools.cache
def workspace(device: torch.device) -> Tensor:
    """For the wrappers of rebuilt calls."""
    return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
