"""Has winners built ahead of their calls: at start-up, and at each definition's first call."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent import futures
from typing import Any

import torch

from fib_apply import builders, hardware, ranks
from fib_apply.adapters.base import Adapter, Call, Form, Tensors, adapters
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.dispatch import collecting
from fib_apply.dispatch.active import once_a_gpu_is_used, optional
from fib_apply.errors import Priority
from fib_apply.evidence.table import Table
from fib_apply.ops.base import Op

Builds = list[futures.Future[None]]
_start_ups: list[threading.Thread] = []


class Builder:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._winners = functools.lru_cache(1024)(table.winners)
        # For a device: the kinds of the ops that have evidence on it.
        self.measured_kinds = functools.cache(
            lambda device: table.measured_kinds(hardware.identify(device).model)
        )
        self._begun: set[Hashable] = set()

    def start_up(self, adapter: Adapter) -> None:
        """For the calls of its host, which has been imported."""
        host = adapter.host
        if self._first(host.name):
            serving = [each.serves for each in adapters().values() if each.host is host]
            once_a_gpu_is_used(lambda: self.foresee(lambda op: any(each(op) for each in serving)))

    def foresee(self, wanted: Callable[[Op], bool]) -> None:
        """Start the compiler, and on it the `wanted` ops' winners."""
        # Here, since the application's own imports could deadlock with another thread's.
        from fib_apply.kernels.launch import background, catalog

        catalog.kernels()
        table = self._table.anew()
        ahead = Builder(table)

        @optional()
        def build() -> None:
            gpu = hardware.identify(torch.cuda.current_device())
            if table.measured_kinds(gpu.model):
                background.warm_up()
                for op, form in table.foreseen(gpu.model, wanted):
                    ahead._for_rows(op, form, gpu, Priority.FORESEEN)

        _start_ups.append(threading.Thread(None, build, daemon=True))
        _start_ups[-1].start()

    def first_seen(self, call: Call) -> None:
        """Hears of each new size, won or not: a server's first graph is often its largest."""
        if self._first((call.op, call.form)):
            with optional():
                gpu = hardware.identify(call.device)
                self._for_rows(call.op, call.form, gpu, Priority.LIKELY)
                for candidate in self._winners(gpu.model, call.op, call.form, call.size.capacity):
                    _load(candidate)
                if self._first("call"):
                    collecting.after_imports(call.device)

    def before_use(
        self, adapter: Adapter, call: Call, choice: Choice, context: Any, tensors: Tensors
    ) -> None:
        """A sampler's first call waits here, and so does a definition's among several ranks."""
        if self._first((call.op, call.form, "used")):
            wait = call.op.draws or (ranks.several() and self._first((call.op, "awaited")))
            with optional():
                gpu = hardware.identify(call.device)
                winners = self._winners(gpu.model, call.op, call.form, call.size.capacity)

                def launches(candidate: Candidate, found: Callable[..., None]) -> None:
                    candidate.with_launches(found, adapter, call, context, tensors)

                priority = Priority.ASKED if wait else Priority.LIKELY
                builds = start(filter(None, choice), launches, call.device, Priority.ASKED)
                foreseen = call.op.foreseeable and all(x.is_contiguous() for x in tensors)
                if wait or not foreseen:
                    builds += start(winners, launches, call.device, priority)
                if wait:
                    ranks.wait(builds + self._for_rows(call.op, call.form, gpu, priority))
                # Loading a binary can wait for the GPU, so later batches are spared it.
                for each in (x for x in winners if adapter.any_rows and not x.solution):
                    with contextlib.suppress(Exception):  # which its own call would meet again
                        each.prepare(adapter, call, context, tensors, wait=False)
                if call.op.draws and call.device != hardware.CPU_INDEX:
                    from fib_apply.kernels.launch import background

                    background.ease()

    def _for_rows(self, op: Op, form: Form, gpu: hardware.Gpu, priority: Priority) -> Builds:
        """What can be built without a call's tensors. Attention's binaries depend on those."""
        builds: Builds = []
        for candidate, counts in self._winners(gpu.model, op, form, 0).items():
            if candidate.solution:
                builds.append(builders.start(candidate.solution))
            elif op.foreseeable and gpu.arch != "cpu":
                from fib_apply.kernels.launch import background, compile_server

                facts = (candidate.name, op, candidate.config, gpu, counts)
                work = functools.partial(compile_server.build_for_rows, *facts)
                builds.append(background.submit(f"{candidate.digest} {facts}", work, priority))
        return builds

    def _first(self, event: Hashable) -> bool:
        if len(self._begun) > 1 << 16:  # an op's constants may be new in every call
            self._begun.clear()
        new = event not in self._begun
        self._begun.add(event)
        return new


def start(
    candidates: Iterable[Candidate],
    launches: Callable[[Candidate, Callable[..., None]], None],
    device: int,
    priority: Priority,
) -> Builds:
    """Begin their builds. `launches(candidate, found)` hands `found` those of a shipped kernel."""
    builds: Builds = []
    for candidate in candidates:
        if candidate.solution:
            builds += _load(candidate)
        elif device != hardware.CPU_INDEX:
            from fib_apply.kernels.launch import background

            found: list[Any] = []
            with contextlib.suppress(Exception):  # it may be a winner at other sizes only
                launches(candidate, found.extend)
            builds += background.build(found, priority)
    return builds


def wait_for_builds(timeout: float | None) -> bool:
    for thread in filter(threading.Thread.is_alive, _start_ups):
        thread.join(timeout)
    background = sys.modules.get("fib_apply.kernels.launch.background")
    builds = [*builders.builds.values(), *(background.builds() if background else ())]
    return not (futures.wait(builds, timeout).not_done or any(x.is_alive() for x in _start_ups))


def _load(candidate: Candidate) -> Builds:
    """Import a dataset's solution, or if that takes long, have another thread do that."""
    if not candidate.solution:
        return []
    if (build := builders.start(candidate.solution)).done():
        with contextlib.suppress(builders.BuildError):  # raised again when it is chosen
            builders.load(candidate.solution)
    return [build]
