"""Notes each new call in a journal, and has a background thread write it to the dataset."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fib_apply import hardware, settings, usage
from fib_apply.adapters.base import Adapter, Call, Tensors
from fib_apply.data import TraceSet
from fib_apply.data.caps import Caps
from fib_apply.data.journal import Note
from fib_apply.data.trace_set import recover
from fib_apply.dispatch.route import Route
from fib_apply.evidence.definitions import find_definition
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.log import warn_once
from fib_apply.tracing import notes
from fib_apply.tracing.backlog import Backlog, LockedOut, warn_untraced
from fib_apply.tracing.collector import Collector
from fib_apply.tracing.counters import Tallied
from fib_apply.tracing.selection import Selection, keep
from fib_apply.tracing.transfer import Transfer

if TYPE_CHECKING:
    from fib_apply.tracing.config import TracingConfigRegistry

POLL_SECONDS = 0.002  # while a copy from the device is under way
COUNT_SECONDS = 0.8
RECOVER_SECONDS = 5.0
MOST_WAITING = 4096
STALL_SECONDS = 30.0  # at the end, for a lock or a file system that does not answer
PATIENCE_SECONDS = 5.0  # at exit, for a copy from a device that may have hung

# Held while forking, and while the thread runs torch or a user's policy, lest a child inherit a
# library's lock held. Never while it touches the dataset.
_computing = threading.RLock()


def _renew_lock() -> None:
    global _computing
    _computing = threading.RLock()


def _release_lock() -> None:
    with contextlib.suppress(RuntimeError):  # patience ran out
        _computing.release()


os.register_at_fork(
    before=lambda: _computing.acquire(timeout=PATIENCE_SECONDS),
    after_in_parent=_release_lock,
    after_in_child=_renew_lock,
)


class Tracer:
    def __init__(self, dataset: TraceSet | Path, configs: "TracingConfigRegistry | None") -> None:
        self.pid = os.getpid()
        self._reader = EvidenceReader.of(dataset)
        loaded = dataset if isinstance(dataset, TraceSet) else TraceSet(dataset)
        assert loaded.root is not None
        self._root, self._configs, self._caps = loaded.root, configs, Caps.read()
        self._backlog = Backlog(loaded, self._while_locked_out)
        self._selections: dict[str, Selection] = {}
        self._collectors: dict[str, Collector | None] = {}
        # Adapted calls that wait for a device, or for a user's policy.
        self._waiting: deque[tuple[Transfer, Callable[[], None]]] = deque()
        self._transfers: list[Transfer] = []
        self._due = time.monotonic() + COUNT_SECONDS
        self._closing = self._exiting = False
        self._writing = threading.Lock()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="fib_apply tracing", daemon=True)
        self._thread.start()
        atexit.register(self._exit)
        # multiprocessing ends a forked child with os._exit, which skips atexit.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def record(self, route: Route, context: Any, tensors: Tensors) -> bool:
        """Queue an adapted call. False if that must wait, for room or for the end of a capture."""
        call = route.call
        assert call is not None
        with _harmless():
            if not (selection := self._selection(call.op.name)):
                return True
            if len(self._waiting) + len(self._backlog) >= MOST_WAITING:
                warn_once(
                    "new shapes come faster than they can be written, so some are traced only "
                    "if they recur."
                )
                return False
            snapshot = route.adapter.snapshot(call, context, tensors)
            chosen = {}
            if selection.config and tensors:
                chosen = selection.chosen_inputs(_inputs(route.adapter, call, context, tensors))
                chosen = {name: x for name, x in chosen.items() if name not in snapshot.indices}
            if not hardware.capturing(call.device):
                self._transfers = [each for each in self._transfers if not each.release()]
            elif snapshot.indices or chosen:
                return False
            transfer, saved = Transfer(snapshot.indices), notes.on_host(chosen)
            if snapshot.indices:
                self._transfers.append(transfer)
            light = replace(snapshot, indices={})  # the thread must free no memory of a device

            def submit() -> None:
                with _harmless(), notes.Apart():
                    arrived = replace(light, indices=transfer.read())
                    selection.submit(notes.adapted(call, arrived, saved, self._caps), route)
                transfer.finished = True

            # Here if possible, since the process may be ended as soon as the call returns.
            if transfer.arrived and selection.is_built_in:
                submit()
            else:
                self._waiting.append((transfer, submit))
                self._wake.set()
        return True

    def collect(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Queue a call of `apply`."""
        try:
            if name not in self._collectors:
                self._collectors[name] = self._collector(name)
            if collector := self._collectors[name]:
                collector.collect(args, kwargs)
        except Exception as error:
            warn_untraced(error, name)

    def flush(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._submit_arrivals() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._drain_policies()
        with self._writing:
            self._backlog.write_workloads(self._count_if_due)
            self._backlog.write_counts()
            recover(self._root, self._while_locked_out)

    def close(self) -> None:
        if self.pid == os.getpid():
            self._closing = True
            self._wake.set()
            steps = -1
            while self._thread.is_alive() and steps != self._backlog.steps:
                steps = self._backlog.steps
                self._thread.join(STALL_SECONDS)
            if self._thread.is_alive():
                self._warn_unwritten()
            self._at_exit.cancel()
            atexit.unregister(self._exit)

    def _exit(self) -> None:
        self._exiting = True
        self.close()

    def _warn_unwritten(self) -> None:
        kept = "The next fib-apply command on this machine adds them."
        warn_once(
            f"{self._root} is locked or silent, so the last traced calls are not in it. "
            f"{kept if self._backlog.journal.complete else 'Some may be lost.'}",
            cause=f"unwritten {self._root}",
        )

    def _selection(self, name: str) -> Selection | None:
        """None if the configs leave that definition out."""
        if name not in self._selections:
            config = self._configs.get(name) if self._configs else None
            if config or not self._configs:
                self._selections.setdefault(name, Selection(name, config, self._queue))
        return self._selections.get(name)

    def _collector(self, name: str) -> Collector | None:
        usage.note_call()
        if selection := self._selection(name):
            if definition := find_definition(self._reader, name):
                return Collector(definition, selection)
            warn_once(f"{self._reader.root} has no definition named {name!r}, so it is not traced.")
        return None

    def _work(self) -> None:
        locked_out, recovery_due = False, 0.0
        try:
            while not self._closing:
                self._wake.wait(POLL_SECONDS if self._waiting else self._due - time.monotonic())
                self._wake.clear()
                self._submit_arrivals()
                with self._writing:
                    self._backlog.write_workloads(self._count_if_due)
                    self._count_if_due()
                    if time.monotonic() >= recovery_due:
                        recover(self._root, self._while_locked_out)
                        recovery_due = time.monotonic() + RECOVER_SECONDS
            self.flush()
        except LockedOut:
            locked_out = True
            self._warn_unwritten()
        self._backlog.close(locked_out)

    def _while_locked_out(self, seconds: float) -> None:
        self._submit_arrivals()
        if self._exiting and seconds >= settings.EXIT_SECONDS:
            self._drain_policies()
            if self._backlog.journal.complete and not self._waiting:
                raise LockedOut("the dataset is locked")

    def _count_if_due(self) -> None:
        """Also between workloads, since a backlog may take seconds."""
        if (now := time.monotonic()) >= self._due:
            self._backlog.write_counts()
            # Never back to back, however slow the file system.
            self._due = max(now + COUNT_SECONDS, time.monotonic() + COUNT_SECONDS / 2)

    def _submit_arrivals(self) -> bool:
        """True if none is left waiting."""
        for _ in range(len(self._waiting)):  # not the later ones, or nothing might get written
            with _computing:
                if not (self._waiting and self._waiting[0][0].arrived):
                    break
                _, submit = self._waiting.popleft()
                submit()
        return not self._waiting

    def _drain_policies(self) -> None:
        for selection in [*self._selections.values()]:
            entries = []
            with _computing, _harmless():
                entries = selection.drain()
            for entry in entries:
                with _computing, _harmless(), notes.Apart():
                    keep(entry)

    def _queue(self, note: Note, tallied: Tallied) -> None:
        self._backlog.add(note, tallied)
        self._wake.set()


class _Inputs(Exception):
    """Carries a definition's inputs out of an adapter."""


def _inputs(adapter: Adapter, call: Call, context: Any, tensors: Tensors) -> dict[str, Any]:
    """What a solution would be handed. The adapter writes nothing until that has returned."""

    def stop(*values: Any) -> Tensors:
        raise _Inputs(*values)

    try:
        adapter.with_function(call, stop)(adapter.inert(context), *tensors)
    except _Inputs as handed:
        return dict(zip(call.op.definition()["inputs"], handed.args, strict=True))
    return {}


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_untraced(error)
