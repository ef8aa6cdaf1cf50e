"""Runs compilers that are other programs, or that release Python's lock, in other threads."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import wrapt

from fib_apply.kernels.launch.caller import require_done, running

# Those that a Python solution may call, by module.
COMPILERS = {"tilelang.jit": ["cached"], "torch.utils.cpp_extension": ["load", "load_inline"]}
builds: dict[str, Future[Any]] = {}
if hasattr(os, "register_at_fork"):  # a child lacks those threads
    os.register_at_fork(after_in_child=builds.clear)


def start(key: str, work: Callable[[], Any] | None) -> Future[Any]:
    """Once for each key. Without `work`, it is done at once."""
    build: Future[Any] = Future()
    if builds.setdefault(key, build) is build:
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        if work:
            threading.Thread(None, _run, args=(work, device, build), daemon=True).start()
        else:
            build.set_result(None)
    return builds[key]


def _run(work: Callable[[], Any], device: int | None, build: Future[Any]) -> None:
    try:
        if device is not None:
            torch.cuda.set_device(device)
        build.set_result(work())
    except BaseException as error:
        build.set_exception(error)


@functools.cache
def watch() -> None:
    """From now on, a solution that must not wait is abandoned while `COMPILERS` work for it."""
    for name in COMPILERS:
        wrapt.register_post_import_hook(_wrap, name)


def _wrap(module: Any) -> None:
    for name in COMPILERS[module.__name__]:
        if hasattr(module, name):
            wrapt.wrap_function_wrapper(module, name, _compile)


def _compile(compiler: Any, _: None, args: Any, kwargs: dict[str, Any]) -> Any:
    if not running.caller or running.caller.may_wait:
        return compiler(*args, **kwargs)
    key = f"{running.caller.digest} {args} {kwargs}"
    require_done(build := start(key, functools.partial(compiler, *args, **kwargs)))
    return build.result()
