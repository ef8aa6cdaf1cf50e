"""Hears of the launches that other people's code would make, and makes none of them."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import triton

from fib_apply.torch_internals import DisableTorchFunction


class Heard(NamedTuple):
    compiled: Any  # and loaded
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # one for each of the kernel's parameters


class Unrepeatable(BaseException):
    """Ends a dry run. The solution's own `except Exception` must not see it."""


class PutOff(Unrepeatable):
    """The next call may have its dry run."""


class _Listening(threading.local):
    hear: Callable[[Heard], None] | None = None


_listening = _Listening()


def parts_of(value: Any) -> list[Any] | None:
    """For a kernel, the functions that Triton calls on the host as it launches. Otherwise None.

    From now on, a dry run hears that kernel's launches.
    """
    if isinstance(value, triton.runtime.JITFunction):
        value.run = functools.partial(_run, value)
        return [*value.pre_run_hooks]
    if isinstance(value, triton.runtime.Autotuner):
        return [value.fn, *(config.pre_hook for config in value.configs)]
    if isinstance(value, triton.runtime.Heuristics):
        return [value.fn, *value.values.values()]
    return None


@contextlib.contextmanager
def listening(hear: Callable[[Heard], None]) -> Iterator[None]:
    _listening.hear = hear
    try:
        yield
    finally:
        _listening.hear = None


def put_off() -> None:
    """Before launches that must really happen."""
    if _listening.hear:
        raise PutOff


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
    run = type(kernel).run
    if not (hear := _listening.hear):
        return run(kernel, *args, grid=grid, warmup=warmup, **options)
    if warmup:
        raise Unrepeatable
    with DisableTorchFunction():  # Triton reads each tensor's address
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
    named = {name: options[name] for name in kernel.arg_names if name in options}
    bound = inspect.signature(kernel.fn).bind(*args, **named)
    bound.apply_defaults()
    x, y, z = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    compiled[x, y, z]  # loads the binary, so that no launch fails after another has written
    hear(Heard(compiled, (x, y, z), tuple(bound.arguments.values())))
    return None
