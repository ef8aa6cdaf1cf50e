"""What a solution must leave alone: the clocks, the comparison, and work that outlives its call.

These catch shortcuts. They are no sandbox: a solution shares their process.
"""

import builtins
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from fib_apply import torch_internals
from fib_apply.adapters.base import adapters

_MODULES = (
    *("builtins", "math", "secrets", "statistics", "time"),
    *("torch", torch_internals.extension.__name__, "torch.cuda", "torch.nn.functional"),
)
_CLASSES = (torch.Tensor, torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Stream)
_LIBRARIES = str(Path(torch.__file__).parents[1])


class Tampering(Exception):
    """Nothing more that this process measures can be trusted."""


def seal() -> Callable[[], None]:
    """Notes the functions that measuring relies on. The result raises if any has been replaced."""
    owners = [(owner, dict(vars(owner))) for owner in _owners()]
    noted = [
        (owner, name, value, value.__code__ if inspect.isfunction(value) else None)
        for owner, names in owners
        for name, value in names.items()
        if callable(value) or inspect.ismodule(value)
    ]

    def verify() -> None:
        for owner, name, value, code in noted:
            now = vars(owner).get(name)
            replaced = now is not value and not _by_a_library(now, name)
            if replaced or (code and value.__code__ != code):
                raise Tampering(f"it replaced {owner.__name__}.{name}")
        for owner, names in owners:
            if len(vars(owner)) != len(names):
                hidden = owner.__mro__[1:] if isinstance(owner, type) else (builtins,)
                for name in vars(owner).keys() - names.keys():
                    now = vars(owner)[name]
                    shadows = callable(now) and any(name in vars(each) for each in hidden)
                    if shadows and not _by_a_library(now, name):
                        raise Tampering(f"it replaced {owner.__name__}.{name}")

    return verify


def refuse_threads(known: Collection[threading.Thread] | None) -> None:
    """Raises if a thread is inside a solution's code, or is not among the `known`, if given.

    A first call may start a library's threads, such as a compiler's, so it has no `known`.
    """
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle, which would keep every caller's tensors alive
    for thread in threading.enumerate():
        if thread.ident in frames:
            stack = traceback.walk_stack(frames[thread.ident])
            modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
            new = known is not None and thread not in known
            if new or any(name.startswith("fib_solution_") for name in modules):
                raise Tampering("it returned while a thread of its own was still running")


def _owners() -> Iterator[Any]:
    yield from _CLASSES
    adapted = {each.module for each in adapters().values()}
    for name, module in list(sys.modules.items()):
        if name in _MODULES or name in adapted:
            yield module
        elif name.startswith("fib_apply."):
            yield module
            members = vars(module).values()
            yield from (m for m in members if isinstance(m, type) and m.__module__ == name)


def _by_a_library(value: Any, name: str) -> bool:
    """Some wrap torch's functions as they are imported: its own compiler, for one."""
    if not inspect.isfunction(value):
        return False
    return value.__name__ == name and value.__code__.co_filename.startswith(_LIBRARIES)
