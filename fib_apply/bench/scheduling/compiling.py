"""Compiles configurations side by side, and those of the next jobs while the GPU is busy."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import triton

from fib_apply.kernels.launch import compile_server, precompile
from fib_apply.kernels.launch.launcher import Launch
from fib_apply.kernels.launch.precompile import Recipe

_CORES = len(os.sched_getaffinity(0))
COMPILERS = min(_CORES - (_CORES > 4), 16)  # one core is for the process that drives the GPU
_forked: list[futures.ProcessPoolExecutor] = []
_pool = functools.cache(lambda: _forked.pop() if _forked else precompile.pool(COMPILERS))
_pool_lock = threading.RLock()
# Work waits here, and not in the pool, where one crash would cost all of it.
_queue = futures.ThreadPoolExecutor(COMPILERS)
_started: dict[str, tuple[Recipe, futures.Future[None]]] = {}


def fork_compilers(prepare: Callable[[], None]) -> None:
    """Only before the GPU is used. It spares each compiler the seconds of importing torch."""
    pool = futures.ProcessPoolExecutor(COMPILERS, multiprocessing.get_context("fork"), prepare)
    pool.submit(int)  # which starts them all
    _forked.append(pool)


def compile_later(launches: Sequence[Launch]) -> None:
    _start({key: each for key, each in _recipes(launches).items() if key not in _started})


def compile_all(launches: Sequence[Launch]) -> None:
    """Ahead of any that are only to be compiled later."""
    wanted = _recipes(launches)
    if new := {key: each for key, each in wanted.items() if key not in _started}:
        others = ((key, *each) for key, each in _started.items() if key not in wanted)
        _start(new | {key: recipe for key, recipe, future in others if future.cancel()})
    while futures.wait([_started[key][1] for key in wanted], 0.02).not_done:
        pass  # so that a signal is heard, whichever thread it reaches


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Busy neighbours would slow the core whose time is being measured."""
    with _pool_lock:
        busy = not all(future.done() for _, future in _started.values())
        compilers = [*_pool()._processes] if busy else []
        try:
            _signal(compilers, signal.SIGSTOP)
            yield
        finally:
            _signal(compilers, signal.SIGCONT)


def _signal(processes: Sequence[int], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


def _recipes(launches: Sequence[Launch]) -> dict[str, Recipe]:
    return {repr(recipe): recipe for recipe in map(Recipe.of, launches)}


def _start(recipes: Mapping[str, Recipe]) -> None:
    target = triton.runtime.driver.active.get_current_target()
    for key, recipe in recipes.items():
        _started[key] = recipe, _queue.submit(_compile, target, recipe)


def _compile(target: Any, recipe: Recipe) -> None:
    try:
        with _pool_lock:
            pool = _pool()
            future = pool.submit(compile_server.build_recipe, recipe, target)
        future.result()
    except futures.BrokenExecutor:  # a compiler has crashed in it
        with _pool_lock:
            if _pool() is pool:
                _pool.cache_clear()
