"""Takes each new call from the serving thread, and has a background thread write it down."""

import atexit
import multiprocessing.util
import os
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fib_apply import hardware
from fib_apply.adapters.base import Adapter, Call, Snapshot, Tensors
from fib_apply.log import summarise, warn_once
from fib_apply.tracing.transfer import Transfer
from fib_apply.tracing.writer import Writer

WRITE_SECONDS = 0.5
COUNT_SECONDS = 5.0
PATIENCE_SECONDS = 5.0  # at exit, for a copy from a device that may have hung


class Counted(Protocol):
    """The calls that share one key. The hot path increments; the writer only reads."""

    adapter: Adapter
    call: Call | None
    calls: int
    replays: int
    retired: bool


@dataclass
class Sighting:
    counted: Counted
    call: Call
    snapshot: Snapshot
    transfer: Transfer
    workload: tuple[str, str] = ("", "")  # its definition's name and its uuid, once written
    reported: tuple[int, int] = (0, 0)


class Tracer:
    def __init__(self, root: Path) -> None:
        self.pid = os.getpid()
        self._writer = Writer(root)
        self._waiting: deque[Sighting] = deque()
        self._written: list[Sighting] = []
        self._transfers: list[Transfer] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="fib_apply tracing", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        # multiprocessing ends a forked child with os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)

    def record(self, counted: Counted, context: Any, tensors: Tensors) -> bool:
        """Queue a workload. False if that must wait for a call outside graph capture."""
        call = counted.call
        assert call is not None
        try:
            snapshot = counted.adapter.snapshot(call, context, tensors)
            if not hardware.capturing(call.device):
                self._transfers = [each for each in self._transfers if not each.release()]
            elif snapshot.indices:
                return False
            transfer = Transfer(snapshot.indices)
        except Exception as error:
            _warn(error)
            return True
        self._transfers.append(transfer)
        light = Snapshot(snapshot.layout, snapshot.axes, snapshot.scalars)
        self._waiting.append(Sighting(counted, call, light, transfer))
        return True

    def close(self) -> None:
        if self.pid == os.getpid():
            self._closing.set()
            self._thread.join()
            atexit.unregister(self.close)

    def _work(self) -> None:
        counted_at = time.monotonic()
        while not self._closing.wait(WRITE_SECONDS):
            self._write_workloads()
            if time.monotonic() - counted_at >= COUNT_SECONDS:
                self._write_counts()
                counted_at = time.monotonic()
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._write_workloads() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._write_counts()

    def _write_workloads(self) -> bool:
        """True if none is left waiting."""
        while self._waiting:
            sighting = self._waiting[0]
            transfer = sighting.transfer
            if not transfer.arrived:
                return False
            self._waiting.popleft()
            try:
                sighting.workload = self._writer.add(
                    sighting.call, sighting.snapshot, transfer.read()
                )
                self._written.append(sighting)
            except Exception as error:
                _warn(error)
            transfer.finished = True
        return True

    def _write_counts(self) -> None:
        calls: Counter[tuple[str, str]] = Counter()
        replays: Counter[tuple[str, str]] = Counter()
        sightings, self._written = self._written, []
        for each in sightings:
            if not each.counted.retired:
                self._written.append(each)
            before, each.reported = each.reported, (each.counted.calls, each.counted.replays)
            calls[each.workload] += each.reported[0] - before[0]
            replays[each.workload] += each.reported[1] - before[1]
        try:
            self._writer.add_counts(+calls, +replays)
        except Exception as error:
            _warn(error)


def _warn(error: Exception) -> None:
    warn_once(
        f"a call was not traced ({summarise(error)}); the application is not affected. "
        "Check FIB_DATASET_PATH.",
        cause=f"tracing {type(error).__name__}",
    )
