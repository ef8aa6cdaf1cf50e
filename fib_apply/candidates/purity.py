"""Whether a solution's Python code must do the same again when given the same shapes and scalars.

It must then keep no state, and ask the world nothing that can change. What it does with tensors is
not judged here, since a dry run sees that.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from fib_apply.kernels.launch.dry_run import parts_of

_STATEFUL = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS")
_CONSTANTS = (int, float, str, bytes, type(None), torch.dtype, torch.device)
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float hasattr int isinstance len list map max "
    "min pow print range reversed round set slice sorted str sum tuple type zip"
)
_TORCH = "Size Tensor device finfo iinfo is_tensor no_grad"
_CUDA = "current_device device get_device_capability get_device_properties is_available"
_ALLOWED = {
    *(f"builtins.{name}" for name in _BUILTINS.split()),
    *(f"torch.{name}" for name in _TORCH.split()),
    *(f"torch.cuda.{name}" for name in _CUDA.split()),
    *("triton.cdiv", "triton.next_power_of_2"),
}


@functools.cache
def is_pure(entry: Callable[..., Any]) -> bool:
    """True only if it reaches a Triton kernel, too."""
    waiting: list[Any] = [entry]
    seen, launches = set(), False
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, _CONSTANTS) or _is_constant_type(value):
            continue
        seen.add(id(value))
        if (parts := parts_of(value)) is not None:
            waiting, launches = waiting + parts, True
        elif type(value) in (tuple, frozenset):
            waiting += value
        elif isinstance(value, FunctionType):
            if value.__code__.co_filename.startswith(torch.__path__[0]):  # such as `no_grad`
                value = inspect.unwrap(value)
            own = value.__globals__["__name__"].startswith("fib_solution_")
            if not own or value.__closure__ or vars(value):
                return False
            waiting += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            waiting += _used(value.__code__, value.__globals__)
        else:
            return False
    return launches


def _is_constant_type(value: Any) -> bool:
    if isinstance(value, type):
        return value.__module__ == "builtins" and issubclass(value, Exception)
    kind = type(value)
    return kind.__module__ == "triton.language.core" and kind.__name__ in ("constexpr", "dtype")


def _used(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """What it takes from outside, apart from harmless library functions. `code` marks a fault."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in _STATEFUL or (_attribute(step) or "").startswith("_"):
            yield code
        if step.opname != "LOAD_GLOBAL":
            continue
        name, value = f"builtins.{step.argval}", scope["__builtins__"].get(step.argval, code)
        if step.argval in scope:
            name, value = "", scope[step.argval]
        for attribute in map(_attribute, steps[at + 1 :]):
            if attribute and parts_of(value) is not None:  # such as an autotuner's last choice
                value = code
            if not (attribute and isinstance(value, ModuleType)):
                break
            name, value = f"{value.__name__}.{attribute}", getattr(value, attribute, code)
        if not _is_harmless(name, value):
            yield value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _used(inner, scope)


def _attribute(step: dis.Instruction) -> str | None:
    return step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None


def _is_harmless(name: str, value: Any) -> bool:
    module, _, last = name.rpartition(".")
    if module == "torch" and isinstance(value, BuiltinFunctionType):  # a dry run sees the others
        return not last.startswith(("get_", "set_", "is_", "from"))
    return name in _ALLOWED or module in ("math", "torch.nn.functional")
