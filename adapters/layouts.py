"""Records how a tensor lies in memory, and lays out new tensors the same way."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fib_apply.hardware import ALIGNMENT, BUFFER_LIMIT
from fib_apply.torch_internals import TensorGuards, empty_strided_cuda

# Set by a benchmark's guard bands, which must see each new tensor.
use_dispatcher = contextvars.ContextVar("use_dispatcher", default=False)


def layout_of(**tensors: torch.Tensor) -> dict[str, Any]:
    """What is unusual about each tensor. A contiguous, aligned, small one has no entry."""
    layout = {}
    for name, tensor in tensors.items():
        facts = {
            "strides": not tensor.is_contiguous() and list(tensor.stride()),
            "offset": tensor.data_ptr() % ALIGNMENT // tensor.element_size(),
            "large": tensor.untyped_storage().nbytes() > BUFFER_LIMIT,
        }
        if unusual := {fact: value for fact, value in facts.items() if value}:
            layout[name] = unusual
    return layout


def guard_of(tensors: Sequence[torch.Tensor], free_axes: Mapping[int, int]) -> Callable[..., bool]:
    """Whether later tensors have these types, dtypes, devices, shapes, strides and requires_grad.

    `free_axes` names, by position, an axis whose size may differ, as may the strides ahead of it.
    """
    sizes: list[list[int | None]] = [[*each.shape] for each in tensors]
    strides: list[list[int | None]] = [[*each.stride()] for each in tensors]
    for at, axis in free_axes.items():
        if axis < len(sizes[at]):
            sizes[at][axis] = None
            strides[at][:axis] = [None] * axis
    check = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return _unless_nested(len(tensors))(check.check)


@functools.cache
def _unless_nested(count: int) -> Callable[[Any], Callable[..., bool]]:
    """torch's check would abort the process on a nested tensor. A loop would double its time."""
    names = ", ".join(f"x{n}" for n in range(count))
    nested = " or ".join(f"getattr(x{n}, 'is_nested', True)" for n in range(count))
    make: Callable[[Any], Callable[..., bool]] = eval(
        f"lambda check: lambda {names}: not ({nested}) and check({names})"
    )
    return make


def allocator(like: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes new tensors laid out like this dense one, as `empty_like` would."""
    layout = (tuple(like.shape), like.stride())
    if like.is_cuda and torch.cuda.device_count() == 1 and not use_dispatcher.get():
        # What torch's own compiled code calls. It skips the dispatcher, but knows only one device.
        return functools.partial(empty_strided_cuda, *layout, like.dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def allocators(like: torch.Tensor) -> Callable[[int], Callable[[], torch.Tensor]]:
    """The same for a contiguous tensor, for each number of rows."""
    usual: Any = allocator(like)
    (_, *row), *layout = usual.args
    return lambda rows: functools.partial(usual.func, (rows, *row), *layout, **usual.keywords)


def lay_out(values: torch.Tensor, facts: Mapping[str, Any], copies: int = 1) -> list[torch.Tensor]:
    """Copies of `values` with the recorded layout, in one storage."""
    strides: Sequence[int] = facts.get("strides") or values.contiguous().stride()
    offset = facts.get("offset", 0)
    extent = 1 + sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True))
    pitch = -(-(offset + extent) // 256) * 256
    least = (BUFFER_LIMIT + 1) // values.element_size() if facts.get("large") else 0
    storage = values.new_empty(max(pitch * copies, least))
    views = [storage.as_strided(values.shape, strides, n * pitch + offset) for n in range(copies)]
    return [view.copy_(values) for view in views]


def laid_out(
    inputs: Mapping[str, torch.Tensor], layout: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    return {name: lay_out(values, layout.get(name, {}))[0] for name, values in inputs.items()}
