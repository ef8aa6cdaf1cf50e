"""Compiles a dataset's own Triton solutions for an AMD GPU that is not at hand.

Only a solution's own code knows how its kernels are launched. So that runs, on a few workloads, in
a process of its own.
"""

import contextlib
import functools
import math
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fib_apply import builders
from fib_apply.bench.harness.inputs import Inputs, stored_inputs
from fib_apply.bench.harness.references import bound_op
from fib_apply.bench.scheduling.messages import DefinitionBundle
from fib_apply.bench.scheduling.planning import case_of
from fib_apply.builders.calling import CheckingMode
from fib_apply.builders.sources import folder_of
from fib_apply.data import Solution, Workload, files
from fib_apply.hardware import BUFFER_LIMIT
from fib_apply.kernels.aot import absent_gpu
from fib_apply.kernels.launch import precompile
from fib_apply.log import summarise
from fib_apply.ops.sizes import Size

FEW_WORKLOADS = 4
_CPU = torch.device("cpu")
_starting = threading.Lock()  # a compiler, which changes the environment for a moment
Maker = Callable[[], dict[str, Any]]  # of a call's inputs
Problem = tuple[str, Maker]  # with its sizes in words


@dataclass(frozen=True)
class Request:
    arch: str
    solution: Solution
    bundle: DefinitionBundle
    root: Path  # of the workloads' blobs
    everything: bool
    timeout: float


@dataclass
class Answer:
    builds: dict[absent_gpu.Build, str] = field(default_factory=dict)  # each with its first sizes
    faults: list[str] = field(default_factory=list)  # other than those of a build


class _Pretending(absent_gpu.Pretending, CheckingMode):
    """A solution is taken out of any other kind of mode."""


def survey(requests: Sequence[Request], jobs: int) -> Iterator[Answer]:
    """In the order of `requests`."""
    with ThreadPoolExecutor(min(jobs, len(os.sched_getaffinity(0)))) as threads:
        yield from threads.map(_in_a_process, requests)


def _in_a_process(request: Request) -> Answer:
    # An autotuner may keep its choice in Triton's cache, and here it has timed nothing.
    with tempfile.TemporaryDirectory(prefix="fib_apply_") as cache, precompile.pool(1) as pool:
        with _starting:
            future = pool.submit(_answer, request, cache)
        try:
            return future.result()
        except BrokenExecutor:
            return Answer(
                faults=[f"its process crashed, or one step took over {request.timeout:g} s"]
            )


def _answer(request: Request, cache: str) -> Answer:
    os.environ["TRITON_CACHE_DIR"] = cache
    os.dup2(2, 1)  # what solutions print must not mix with the results
    torch.set_grad_enabled(False)
    begin_step = functools.partial(signal.setitimer, signal.ITIMER_REAL, request.timeout)
    answer, solution = Answer(), request.solution
    try:
        begin_step()
        problems = _problems(request)
        if not problems:
            return Answer(faults=[f"{solution.definition} has no runnable workload"])
        compiler = absent_gpu.Compiler(request.arch, begin_step)
        with _Pretending():
            function = builders.build(solution, request.bundle.definition.model_dump(mode="json"))
    except (Exception, SystemExit) as error:
        return Answer(faults=[f"cannot be loaded: {_told(error, solution)}"])
    for sizes, make in problems:
        begin_step()
        try:
            inputs = make()
            with _Pretending():
                function(*(inputs[name] for name in request.bundle.definition.inputs))
        except (Exception, SystemExit) as error:
            if not (compiler.builds and compiler.builds[-1].binary is None):  # which tells of it
                answer.faults.append(f"stops at {sizes}: {_told(error, solution)}")
        for build in compiler.builds:
            answer.builds.setdefault(build, sizes)
        compiler.builds.clear()
    return answer


def _problems(request: Request) -> list[Problem]:
    """From the smallest to the largest, since Triton builds anew for sizes of another kind."""
    found = {_words(axes): (math.prod(axes.values()), make) for axes, make in _workloads(request)}
    ordered = sorted(found, key=lambda sizes: found[sizes][0])
    if not request.everything and len(ordered) > FEW_WORKLOADS:
        places = (n * (len(ordered) - 1) // (FEW_WORKLOADS - 1) for n in range(FEW_WORKLOADS))
        ordered = [ordered[place] for place in places]
    problems = [(sizes, found[sizes][1]) for sizes in ordered]
    declared = request.bundle.definition.inputs
    caches = [name for name, spec in declared.items() if "num_pages" in (spec.shape or ())]
    for sizes, make in problems[:1] if caches else ():
        problems.append((f"{sizes}, over 2 GiB", functools.partial(_in_large_caches, make, caches)))
    return problems


def _workloads(request: Request) -> Iterator[tuple[Mapping[str, int], Maker]]:
    definition, listed = request.bundle.definition, request.bundle.workloads
    fetch = functools.partial(files.read_blob, request.root)

    def unfilled(workload: Workload) -> dict[str, Any]:  # so even a large cache costs no memory
        return Inputs(definition, workload.axes, stored_inputs(workload, fetch), _CPU).values

    runnable = [workload for workload, obstacle in listed if not obstacle]
    yield from ((each.axes, functools.partial(unfilled, each)) for each in runnable)
    # An op can make up the index tensors that workloads lack.
    if not runnable and (op := bound_op(definition, ())):
        cases = []
        for workload, obstacle in listed:
            with contextlib.suppress(ValueError, LookupError, OSError):
                cases.append(case_of(op, workload, obstacle, fetch))
        for case in cases or op.ladder([Size(1, 64), Size(16, 256)], small=False):
            yield op.axes(case), functools.partial(op.inputs, case, _CPU)


def _in_large_caches(make: Maker, caches: Sequence[str]) -> dict[str, Any]:
    """As in a server. For storage of over 2 GiB, AMD builds another binary."""
    inputs = make()
    for name in caches:
        if (cache := inputs[name]) is not None:
            storage = cache.new_empty(cache.numel() + BUFFER_LIMIT // cache.itemsize + 1)
            inputs[name] = storage[: cache.numel()].view_as(cache)
    return inputs


def _words(axes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in axes.items())


def _told(error: BaseException, solution: Solution) -> str:
    """With the last line of the author's files that was running."""
    folder = folder_of(solution)
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
    place = f" ({Path(own[-1].filename).relative_to(folder)}:{own[-1].lineno})" if own else ""
    return summarise(error) + place
