"""The process that builds kernels for a serving one. It forks a child for each job.

It sees no GPU, and runs at a low priority. `background.py` starts it and sends the jobs.
"""

import contextlib
import functools
import gc
import importlib
import math
import multiprocessing
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from filelock import FileLock

from fib_apply.errors import Priority
from fib_apply.hardware import Gpu
from fib_apply.kernels.launch import precompile
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.kernels.launch.precompile import Recipe
from fib_apply.log import summarise
from fib_apply.ops.base import Op
from fib_apply.ops.sampling import USUAL
from fib_apply.ops.sizes import Case

MOST_AT_ONCE = 16
# The share of the cores that jobs of a priority, with the more urgent ones, may fill.
SHARES = {Priority.ASKED: 1, Priority.LIKELY: 7 / 8, Priority.FORESEEN: 1 / 3}
# Once tokens are drawn the host sets the pace, and even a low priority takes half of a shared core.
SERVING = SHARES | {Priority.FORESEEN: 1 / 8}


class CompileJob(NamedTuple):
    key: str
    work: bytes  # a pickled function of the target
    cache: str  # Triton's folder, which a server may move as it starts
    priority: Priority
    target: Any = None


def serve(descriptor: int) -> None:
    """Answers each job with its key and its error, if any. Those asked for outlast the client."""
    torch.set_num_threads(1)
    client = Connection(descriptor)
    kernels()
    waiting: dict[str, CompileJob] = {}
    running: dict[Any, CompileJob] = {}
    listening, cores, shares = [client], _cores(), SHARES
    while listening or waiting or running:
        for job in sorted(waiting.values(), key=lambda each: each.priority):
            ahead = sum(each.priority <= job.priority for each in running.values())
            if ahead < cores * shares[job.priority]:
                _prepare_for_forks(job.target)
                answer, end = multiprocessing.Pipe(duplex=False)
                child = multiprocessing.get_context("fork").Process(
                    target=_work, args=(waiting.pop(job.key), end)
                )
                child.start()  # which also reaps those that have ended
                end.close()
                running[answer] = job
        for ready in wait([*listening, *running]):
            if ready is not client:
                job, error = running.pop(ready), _error_from(ready)
                with contextlib.suppress(OSError):
                    client.send((job.key, error))
                continue
            try:
                while client.poll():
                    if (job := client.recv()) is None:
                        raise EOFError
                    if isinstance(job, dict):
                        shares = job
                    elif all(job.key != each.key for each in running.values()):
                        waiting[job.key] = job
            except (EOFError, OSError):
                # Or a program that ends within seconds would find the cache empty every time.
                listening = []
                waiting = {key: x for key, x in waiting.items() if x.priority == Priority.ASKED}


def warm_up(target: Any) -> None:
    """What Triton does once in a process, before it can look in its cache. It takes a second."""
    precompile.triton_key()
    triton.compiler.make_backend(target).hash()


def build_recipe(recipe: Recipe, target: Any) -> None:
    marker, lock = precompile.marker(target, recipe.key), contextlib.ExitStack()
    with lock:
        with contextlib.suppress(OSError):  # the ranks of one machine ask for the same binaries
            lock.enter_context(FileLock(f"{marker}.lock"))
        if not marker.exists():
            build_launcher(precompile.compile_for(target, recipe), target)
            precompile.mark(target, recipe.key)


def build_for_rows(
    kernel: str, op: Op, config: Mapping[str, int], gpu: Gpu, counts: Sequence[int], target: Any
) -> None:
    """The binaries that contiguous inputs need, with these numbers of rows. Most are the same."""
    for rows in counts:
        for launch in kernels()[kernel].module.from_inputs(op, config, gpu, blanks(op, rows))[0]:
            build_recipe(Recipe.of(launch), target)


def blanks(op: Op, rows: int) -> dict[str, Any]:
    """Inputs that are never filled. Meta tensors would import a second's worth of torch."""
    definition = op.definition()
    sizes = {name: axis.get("value") for name, axis in definition["axes"].items()}
    sizes |= op.axes(Case(rows))
    return {
        name: USUAL.get(name, 0)
        if spec["shape"] is None
        else torch.empty([sizes[x] for x in spec["shape"]], dtype=getattr(torch, spec["dtype"]))
        for name, spec in definition["inputs"].items()
    }


def build_launcher(compiled: Any, target: Any) -> None:
    """Up to 3.6, Triton builds a C module for each signature as it loads a binary."""
    with contextlib.suppress(Exception):  # the client meets the same error, and reports it
        _driver(target).launcher_cls(compiled.src, compiled.metadata)


@functools.cache
def _prepare_for_forks(target: Any) -> None:
    """What each child would otherwise do for itself."""
    warm_up(target)
    importlib.import_module("triton.compiler.code_generator")
    with contextlib.suppress(Exception):
        _driver(target)
    gc.freeze()  # or a child's collector would copy every page


@functools.cache
def _driver(target: Any) -> Any:
    return triton.backends.backends["amd" if target.backend == "hip" else "nvidia"].driver()


def _work(job: CompileJob, answer: Connection) -> None:
    os.environ["TRITON_CACHE_DIR"] = job.cache
    os.nice(4 * job.priority)
    try:
        work: Callable[[Any], None] = pickle.loads(job.work)
        work(job.target)
    except Exception as error:
        answer.send(summarise(error))
    else:
        precompile.mark(job.target, job.key)
        answer.send("")


def _error_from(answer: Any) -> str:
    with answer:
        try:
            return str(answer.recv())
        except EOFError:
            return "the compiler crashed"


def _cores() -> int:
    """A container that overdraws its quota is throttled whole, its server included."""
    cores = min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(math.ceil(quota / period) - 2, 1))
    return cores
