"""Gives a dataset's Triton solution the direct launch.

Its first call is a dry run: nothing is written and nothing launched. If its code is pure, and
it does no more than allocate, view, copy, fill and launch, those steps become a function. That
serves the first call too, so it is what `run` and apply check. Any other call is the solution's.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware, torch_internals
from fib_apply.adapters.layouts import allocator, guard_of
from fib_apply.builders.calling import CheckingMode, Function
from fib_apply.candidates.codegen import tensors_in
from fib_apply.hardware import ALIGNMENT, BUFFER_LIMIT
from fib_apply.kernels.launch import launcher, dry_run
from fib_apply.kernels.launch.dry_run import Heard, PutOff, Unrepeatable
from fib_apply.kernels.launch.shortcut import Variable, source_of

MOST_DRY_RUNS = 4
# What a guard holds.
_FACTS = (
    *("__len__", "device", "dim", "dtype", "element_size", "get_device", "is_contiguous", "is_cpu"),
    *("is_cuda", "is_floating_point", "itemsize", "ndim", "numel", "shape", "size", "stride"),
)
_VIEWS = (
    *("T", "__getitem__", "detach", "expand", "flatten", "narrow", "permute", "reshape"),
    *("squeeze", "t", "transpose", "unsqueeze", "view", "view_as"),
)
_CONVERSIONS = ("bfloat16", "clone", "contiguous", "cuda", "float", "half", "to")
_NEW = ("empty", "empty_like", "empty_strided", "new_empty")
_ZEROS = ("new_zeros", "zeros", "zeros_like")
_WRITES = ("add_", "copy_", "fill_", "zero_")


class _Recording(CheckingMode):
    """Each tensor is known as a place in a root, which is an argument or was allocated."""

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self.roots = dict(given)
        # Holding the tensors keeps their ids apart.
        self._places = {id(tensor): (name, tensor) for name, tensor in given.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs, read = kwargs or {}, [*tensors_in([*args, *(kwargs or {}).values()])]
        if name in _WRITES:
            self.lines.append(self._call(func, args, kwargs))
            return args[0]
        known = name in (*_FACTS, *_VIEWS, *_CONVERSIONS, *_NEW, *_ZEROS, "_set_grad_enabled")
        if not known or len(read) > 1 or "out" in kwargs or any(map(self._is_foreign, read)):
            raise Unrepeatable
        if name == "__getitem__" and not _is_basic(args[1]):
            raise Unrepeatable
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or id(result) in self._places:
            return result
        if result.device != next(iter(self.roots.values())).device:
            raise Unrepeatable
        if read and result.untyped_storage() is read[0].untyped_storage():
            if result.dtype != read[0].dtype:
                raise Unrepeatable
            self._places[id(result)] = self._places[id(read[0])][0], result
            return result
        root = f"tensor{len(self.roots)}"
        if name in (*_NEW, *_ZEROS):
            made = source_of(allocator(result), self.scope) + "()" + ".zero_()" * (name in _ZEROS)
        else:
            made = self._call(func, args, kwargs)
        self.lines += [f"{root} = {made}", f"at_{root} = {root}.data_ptr()"]
        self.roots[root], self._places[id(result)] = result, (root, result)
        return result

    def hear(self, launch: Heard) -> None:
        with torch_internals.DisableTorchFunction():
            arguments = [self._pointer(x) if isinstance(x, Tensor) else x for x in launch.arguments]
            plain = all(map(_is_plain, launch.arguments))
        line = plain and launcher.line_of(launch.compiled, launch.grid, arguments, self.scope)
        if not line:
            raise Unrepeatable
        self.lines.append(line)

    def source(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            if any(True for _ in tensors_in(value)):
                raise Unrepeatable
            return source_of(value, self.scope)
        name, root, offset = self._place(value)
        if (value.shape, value.stride(), offset) == (root.shape, root.stride(), 0):
            return name
        layout = f"{tuple(value.shape)}, {value.stride()}, {name}.storage_offset() + {offset}"
        return f"{name}.as_strided({layout})"

    def _call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        keywords = (f"{name}={self.source(value)}" for name, value in kwargs.items())
        return f"{self.source(func)}({', '.join([*map(self.source, args), *keywords])})"

    def _pointer(self, tensor: Tensor) -> Variable:
        name, _, offset = self._place(tensor)
        return Variable(f"at_{name}" + f" + {offset * tensor.itemsize}" * bool(offset))

    def _place(self, tensor: Tensor) -> tuple[str, Tensor, int]:
        if self._is_foreign(tensor):
            raise Unrepeatable
        root = self.roots[name := self._places[id(tensor)][0]]
        return name, root, int(tensor.storage_offset() - root.storage_offset())

    def _is_foreign(self, tensor: Tensor) -> bool:
        return id(tensor) not in self._places


def launching_directly(ordinary: Function) -> Function:
    """For calls that are mostly like the first. `ordinary` must be of a pure solution."""
    left = MOST_DRY_RUNS

    def first(*inputs: Any, out: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        nonlocal left
        serve: Callable[..., tuple[Tensor, ...]] = ordinary
        try:
            serve = serves[out is None] = _recorded(ordinary, inputs, out)
        except Unrepeatable as reason:
            left = left - 1 if isinstance(reason, PutOff) else 0
            serves[out is None] = first if left > 0 else ordinary
        return serve(*inputs, out=out)

    serves: list[Callable[..., tuple[Tensor, ...]]] = [first, first]
    return lambda *inputs, out=None: serves[out is None](*inputs, out=out)


def _recorded(
    ordinary: Function, inputs: Sequence[Any], out: Sequence[Tensor] | None
) -> Callable[..., tuple[Tensor, ...]]:
    values = {f"input{n}": each for n, each in enumerate(inputs)}
    parameters = ", ".join(values)
    values |= {f"out{n}": each for n, each in enumerate(out or ())}
    given = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    tensors = [*given.values()]
    if not (tensors and all(map(_is_plain, values.values()))):
        raise Unrepeatable
    device, distinct = tensors[0].get_device(), len({*map(id, tensors)}) == len(tensors)
    aligned = not any(each.data_ptr() % ALIGNMENT for each in tensors)
    elsewhere = device != hardware.CPU_INDEX and device != torch.cuda.current_device()
    if elsewhere or not (distinct and aligned) or hardware.capturing(device):
        raise PutOff
    with _Recording(given) as recording, dry_run.listening(recording.hear):
        if not torch_internals.has_function_mode():  # the application has switched modes off
            raise PutOff
        with torch_internals.DisableAutocast():
            results = ordinary(*inputs, out=out)

    scope, source = recording.scope, recording.source
    conditions = [f"{source(guard_of(tensors, {}))}({', '.join(given)})"]
    for name in values.keys() - given.keys():
        value = values[name]
        conditions.append(f"type({name}) is {source(type(value))} and {name} == {source(value)}")
    if launcher.on_amd():  # whose binaries depend on it
        for name, tensor in given.items():
            sign = ">" if tensor.untyped_storage().nbytes() > BUFFER_LIMIT else "<="
            conditions.append(f"{name}.untyped_storage().nbytes() {sign} {BUFFER_LIMIT}")
    if torch.cuda.device_count() > 1:
        conditions.append(f"{source(torch.cuda.current_device)}() == {device}")
    addresses = " | ".join(f"(at_{name} := {name}.data_ptr())" for name in given)
    lines = [
        f"def replay({parameters}, out):",
        *[f"{''.join(f'out{n}, ' for n in range(len(out or ())))}= out"] * bool(out),
        f"if not ({' and '.join(conditions)}) or ({addresses}) % {ALIGNMENT}:",
        f"    return {source(ordinary)}({parameters}, out=out)",
        launcher.stream_line(scope),
        *_needed([*recording.lines, f"return ({''.join(f'{source(x)}, ' for x in results)})"]),
    ]
    exec("\n    ".join(lines), scope)
    replay: Callable[..., tuple[Tensor, ...]] = scope.pop("replay")
    return replay


def _needed(lines: Sequence[str]) -> list[str]:
    """Without the assignments to names that are never used."""
    kept: list[str] = []
    for line in reversed(lines):
        name, assigns, _ = line.partition(" = ")
        if not assigns or re.search(rf"\b{name}\b", " ".join(kept)):
            kept.append(line)
    return kept[::-1]


def _is_plain(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in (Tensor, torch.nn.Parameter) and not value.is_nested
    if type(value) is tuple:
        return not any(True for _ in tensors_in(value)) and all(map(_is_plain, value))
    simple = isinstance(value, int | float | str | None)
    return simple or type(value).__module__ == "triton.language.core"


def _is_basic(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(each is ... or type(each) in (int, slice, type(None)) for each in parts)
