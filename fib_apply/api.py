"""Switching apply and tracing on and off from code, and asking what they did."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

from fib_apply import settings
from fib_apply.dispatch import switchboard

if TYPE_CHECKING:
    from fib_apply.adapters.base import Call
    from fib_apply.dispatch.candidate import Choice
    from fib_apply.dispatch.table import Table
    from fib_apply.tracing.tracer import Tracer


class Counts(TypedDict):
    hits: int
    misses: int
    declined: dict[str, int]


class Stats(Counts):
    adapters: dict[str, Counts]


class _Switch:
    """On from the moment it is made. As a context manager, it is off again at the end."""

    def __init__(self, stack: list[Any], dataset_path: str | os.PathLike[str] | None) -> None:
        self._stack, self._root = stack, settings.dataset_path(dataset_path)
        stack.append(self)
        switchboard.refresh()

    def __enter__(self) -> _Switch:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self in self._stack:
            self._stack.remove(self)
            switchboard.refresh()


class _Applying(_Switch):
    _table: Table | None = None

    def __call__(self, call: Call) -> Choice:
        if self._table is None:
            from fib_apply.dispatch.table import Table

            self._table = Table(self._root, settings.min_speedup())
        return self._table.choose(call)


class _Tracing(_Switch):
    _tracer: Tracer | None = None

    def __call__(self, *sighting: Any) -> bool:
        if self._tracer is None or self._tracer.pid != os.getpid():
            from fib_apply.tracing.tracer import Tracer

            self._tracer = Tracer(self._root)
        return self._tracer.record(*sighting)

    def stop(self) -> None:
        super().stop()
        if self._tracer:
            self._tracer.close()


def enable_apply(dataset_path: str | os.PathLike[str] | None = None) -> _Switch:
    """Substitute by the evidence in a dataset, by default FIB_DATASET_PATH. Calls nest."""
    return _Applying(switchboard.choosers, dataset_path)


def enable_tracing(dataset_path: str | os.PathLike[str] | None = None) -> _Switch:
    """Record calls in a dataset, by default FIB_DATASET_PATH. Calls nest."""
    return _Tracing(switchboard.recorders, dataset_path)


def disable_apply() -> None:
    """Undo the latest `enable_apply`."""
    _stop_last(switchboard.choosers)


def disable_tracing() -> None:
    """Undo the latest `enable_tracing`, and finish writing what it recorded."""
    _stop_last(switchboard.recorders)


def stats() -> Stats:
    """This process's calls so far, in all and for each adapter.

    A hit was substituted. A miss had no winning solution. A declined call could not be
    substituted, for the reason under which it is counted. Replays of a graph are not calls.
    """
    sites = switchboard.removed + switchboard.sites

    def total(wanted: Callable[[str], bool]) -> Counts:
        counts = [site.counts() for site in sites if wanted(site.adapter.name)]
        return {
            "hits": sum(hits for hits, _, _ in counts),
            "misses": sum(misses for _, misses, _ in counts),
            "declined": dict(sum((declined for _, _, declined in counts), Counter[str]())),
        }

    adapters = {site.adapter.name: total(site.adapter.name.__eq__) for site in sites}
    return {**total(bool), "adapters": adapters}


def _stop_last(stack: list[Any]) -> None:
    if stack:
        stack[-1].stop()
