"""Holds up the application while a worker of `fib-apply run` measures on its GPU.

The worker's process has ended before the application goes on. So timings have the GPU to
themselves, and an engine that profiles its memory finds none of ours.
"""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from pathlib import Path

import torch

from fib_apply import hardware, ranks, settings, torch_internals
from fib_apply.autotune.due import DueWork, TracedCalls
from fib_apply.autotune.sharing import Claims
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.driver import Driver
from fib_apply.bench.scheduling.workers import LocalWorker, only_gpu
from fib_apply.data import reader
from fib_apply.dispatch import capture
from fib_apply.errors import UserError
from fib_apply.log import logger, summarise, warn_once

LEAST_FREE_BYTES = 2 << 30  # for a context, the libraries' workspaces and the smaller problems
GRACE_SECONDS = 5.0  # past the end, for other ranks to stop and for memory to come back
USUAL_TIMEOUT = 60.0  # of collectives, where torch does not say: the shortest that servers use
POLL_SECONDS = 0.1
ALLOCATOR_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class _KeptWorker(LocalWorker):
    """Its supervisor, which holds no GPU memory, outlasts a pause and spares the next a start."""

    kept = True

    def close(self) -> None:
        self.retire() if self.kept else super().close()


class Measurer:
    def __init__(self, root: Path, seconds: float, flush: Callable[[], None]) -> None:
        """`flush` writes what has been traced."""
        self._root, self._flush = root, flush
        self._end = time.monotonic() + seconds
        self._apart = 0.0  # seconds paused while another rank may have waited in a collective
        self._last_end: bytes | None = None
        self._workers: dict[int, _KeptWorker] = {}
        self._given_up: set[str] = set()  # definitions, whose other sizes would fare no better
        self._driver: Driver | None = None
        traces = reader.read_traces(root, [], ["workloads"])
        self._traced_before = {trace.workload.uuid for *_, trace in traces}
        self._writable: bool | None = None
        self._command = f"fib-apply run --local {shlex.quote(str(root))}"

    def is_open(self) -> bool:
        return time.monotonic() < self._end

    def close(self) -> None:
        """For good, and at once."""
        self._end = min(self._end, time.monotonic())
        if self._workers:
            threading.Thread(None, self._stop_workers, daemon=True).start()

    def can_write(self) -> bool:
        if self._writable is None:
            with contextlib.suppress(OSError):
                self._root.mkdir(parents=True, exist_ok=True)
            self._writable = self._root.is_dir() and os.access(self._root, os.W_OK)
            if not self._writable:
                warn_once(
                    f"calls without evidence run unchanged, since autotuning cannot write to "
                    f"{self._root}. Set {settings.DATASET_PATH} to a folder that it can write to."
                )
        return self._writable

    def has_leftovers(self, device: int) -> bool:
        """Whether an earlier start has traced what it did not measure."""
        if not self._traced_before:
            return False
        earlier = (
            x for each in TracedCalls(self._root, device).due().values() for x in each.workloads
        )
        return any(x.workload.uuid in self._traced_before for x in earlier) and self.can_write()

    def measure(self, device: int) -> None:
        """All that is due, within the time that is left."""
        try:
            self._pause(device)
        except Exception as error:
            self.close()
            warn_once(
                f"autotuning has stopped ({summarise(error)}), so calls without evidence run "
                f"unchanged. To measure them: {self._command}"
            )

    def _pause(self, device: int) -> None:
        if device != hardware.CPU_INDEX:
            with capture.relaxed(device):  # which also completes this rank's collectives
                torch.cuda.current_stream(device).synchronize()
        claims = Claims(self._root, hardware.identify(device).model)
        if self._last_end is None:
            self._last_end = claims.last_end()
        free = _free_bytes(device)
        # In a thread, so that no lock or file system can hold the application past the end.
        work: futures.Future[None] = futures.Future()

        def run() -> None:
            try:
                self._measure(device, claims, free)
                work.set_result(None)
            except BaseException as error:
                work.set_exception(error)

        try:
            with claims.present():
                threading.Thread(None, run, daemon=True).start()
                self._watch(work, claims)
        finally:
            if not work.done() or work.exception() or not self.is_open():
                self._end = min(self._end, time.monotonic())
                self._stop_workers()
            _await_memory(device, free)
        if work.done():
            work.result()

    def _watch(self, work: futures.Future[None], claims: Claims) -> None:
        began, together = time.monotonic(), not ranks.several()
        patience = (torch_internals.collective_timeout() or USUAL_TIMEOUT) / 2 - self._apart
        while self.is_open() and not futures.wait([work], POLL_SECONDS).done:
            together = together or claims.all_present(ranks.count())
            if not together and time.monotonic() > began + patience:
                self._end = time.monotonic()
                warn_once(
                    "autotuning stops early, lest a collective time out: not all ranks have paused "
                    f"with it. For the whole time, give them one {settings.DATASET_PATH}."
                )
        self._apart += 0 if together else time.monotonic() - began
        if not self.is_open():
            claims.end()
            self._stop_workers()
            futures.wait([work], GRACE_SECONDS)
            warn_once(
                f"autotuning is out of time. The next start goes on, as does: {self._command}"
            )

    def _measure(self, device: int, claims: Claims, free: int) -> None:
        self._flush()
        survey = TracedCalls(self._root, device)
        due = {name: each for name, each in survey.due().items() if name not in self._given_up}
        if due and free < LEAST_FREE_BYTES:
            warn_once(
                f"calls without evidence run unchanged, since autotuning needs "
                f"{LEAST_FREE_BYTES >> 30} GiB of free GPU memory and finds {free / 2**30:.1f}. "
                f"With the application stopped: {self._command}"
            )
        elif due:
            with self._driving(survey, due, device) as driver:
                self._run(driver, survey, due, claims)

        def give_up(_: float) -> None:
            if time.monotonic() > self._end + GRACE_SECONDS:
                raise TimeoutError("another process is still measuring")

        claims.wait(None if ranks.several() else due, give_up)

    @contextlib.contextmanager
    def _driving(
        self, survey: TracedCalls, due: dict[str, DueWork], device: int
    ) -> Iterator[Driver]:
        config = BenchmarkConfig(definitions=[*due])
        try:
            with Driver(survey.dataset_of(due), config, workers=[self._worker(device)]) as driver:
                self._driver, bundles = driver, driver.selection.bundles
                bundles[:] = [
                    replace(each, least_rows=due[each.definition.name].least_rows)
                    for each in bundles
                ]
                yield driver
        except UserError:
            if self.is_open():  # or it was stopped for that reason
                raise
        finally:
            self._driver = None

    def _run(
        self, driver: Driver, survey: TracedCalls, due: dict[str, DueWork], claims: Claims
    ) -> None:
        began = time.monotonic()
        self._show(f"{len(due)} definitions lack evidence, so the application pauses")
        tickets = sorted(driver.plan(), key=lambda each: [*due].index(each.label.definition))
        for number, name in enumerate(due, 1):
            own = [each for each in tickets if each.label.definition == name]
            tickets = tickets[len(own) :]
            with claims.claim(name) as mine:
                if ranks.several() and claims.last_end() != self._last_end:
                    self._end = time.monotonic()
                if not self.is_open():
                    raise UserError("out of time")
                if not mine or self._must_agree(due[name], claims):
                    continue
                self._show(f"{number}/{len(due)} {name}")
                outcomes = [outcome for _, outcome in driver.run(own, later=tickets)]
                if survey.give_up(name):
                    self._given_up.add(name)
                    remarks = [each.remark for each in outcomes] + driver.notes
                    why = next(filter(None, remarks), "no measured range covers them")
                    warn_once(
                        f"some calls of {name} run unchanged, since autotuning could not measure "
                        f"them: {why}. With the application stopped: {self._command}"
                    )
        self._show(f"the application goes on after {time.monotonic() - began:.0f} s")

    def _must_agree(self, due: DueWork, claims: Claims) -> bool:
        """A rank with another dataset would draw other tokens."""
        draws = due.workloads[0].call.op.draws
        return draws and ranks.several() and not claims.all_present(ranks.count())

    def _show(self, text: str) -> None:
        left = max(self._end - time.monotonic(), 0)
        logger.warning("fib_apply: autotuning, %.0f s left: %s", left, text)

    def _worker(self, device: int) -> LocalWorker:
        if device not in self._workers:
            folders = [*sys.path, str(Path(settings.__file__).parents[1])]
            variables = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))}
            variables |= dict.fromkeys((settings.METRICS, settings.LOG_LEVEL), "")
            # Or one small tensor could pin the block of a whole cache, where memory is short.
            variables |= dict.fromkeys(ALLOCATOR_SETTINGS, "max_split_size_mb:512")
            if device == hardware.CPU_INDEX:
                variables |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
            else:
                variables |= only_gpu(device, bool(torch.version.hip), os.environ)
            self._workers[device] = _KeptWorker(**variables)
            seconds = min(self._end - time.monotonic() + GRACE_SECONDS, threading.TIMEOUT_MAX)
            timer = threading.Timer(seconds, self._stop_workers)
            timer.daemon = True
            timer.start()
        return self._workers[device]

    def _stop_workers(self) -> None:
        workers = [*self._workers.values()]
        for each in workers:
            each.kept = False
        if driver := self._driver:
            driver.close()
        for each in workers:
            each.close()


def _free_bytes(device: int) -> int:
    if device == hardware.CPU_INDEX:
        return LEAST_FREE_BYTES
    with capture.relaxed(device):
        return torch.cuda.mem_get_info(device)[0]


def _await_memory(device: int, before: int) -> None:
    """A driver may take a moment to reclaim an ended process's."""
    end = time.monotonic() + GRACE_SECONDS
    while _free_bytes(device) < before - (16 << 20) and time.monotonic() < end:
        time.sleep(POLL_SECONDS)
