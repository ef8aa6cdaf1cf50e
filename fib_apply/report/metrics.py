"""Copies this process's counts into prometheus_client, from a thread, so that no call pays.

A server's endpoint shows its workers' metrics through the files of prometheus_client's
multiprocess mode. A collector would not do, as only the process that is scraped runs those.
"""

import multiprocessing
import os
import threading
import time
from collections import Counter, defaultdict

from fib_apply import settings, usage
from fib_apply.log import summarise, warn_once
from fib_apply.report import tally

PERIOD_SECONDS = 5.0
MOST_REASONS = 32  # for each adapter. A reason may quote a value, and each is a time series
FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_lock = threading.RLock()
_publisher: "Publisher | None" = None


class Publisher:
    def __init__(self) -> None:
        from prometheus_client import Counter as Total
        from prometheus_client import Gauge

        from fib_apply.evidence import failures

        self._failures = failures
        self._outcomes = {
            tally.HIT: Total("fib_apply_hits", "Calls that were substituted.", ["adapter"]),
            tally.MISS: Total("fib_apply_misses", "Calls with no winning solution.", ["adapter"]),
        }
        self._declines = Total(
            "fib_apply_declines", "Calls that could not be substituted.", ["adapter", "reason"]
        )
        self._failed_checks = Total(
            "fib_apply_failed_checks",
            "Live checks in which a solution's result was not the original's.",
            ["solution", "definition"],
        )
        self._off = Gauge(
            "fib_apply_solution_off",
            "1 for a solution that is switched off in some process.",
            ["solution", "cause"],
            multiprocess_mode="livemax",
        )
        self._reasons: dict[str, set[str]] = defaultdict(set)
        self._published: tally.Calls = Counter()
        self._last: tally.Calls = Counter()
        self._counted: set[tuple[str, str]] = set()

    def publish(self, final: bool = False) -> None:
        # Counts are read without a lock while calls change them, and a counter cannot go back.
        # So only what two readings in a row agree on is published.
        now = tally.calls()
        added, self._last = (now if final else now & self._last) - self._published, now
        for (adapter, outcome), count in added.items():
            for each, total in self._outcomes.items():  # both, so that a ratio has its two series
                total.labels(adapter).inc(count * (each == outcome))
            if outcome not in self._outcomes:
                self._declines.labels(adapter, self._label(adapter, outcome)).inc(count)
        self._published += added
        failures = self._failures
        for key, failure in failures.failed_here.copy().items():
            if key not in self._counted:
                self._counted.add(key)
                self._failed_checks.labels(failure.solution, failure.definition).inc()
            self._off.labels(failure.solution, "failed_check").set(1)
        for digest in failures.switched_off.copy():
            self._off.labels(failures.solution_names.get(digest, digest), "raised").set(1)
        for name, cause in failures.kept_off.copy():
            self._off.labels(name, cause).set(1)

    def disown(self) -> None:
        """In a forked child: the parent publishes what has happened so far."""
        self._published, self._counted = tally.calls(), {*self._failures.failed_here}

    def _label(self, adapter: str, reason: str) -> str:
        known = self._reasons[adapter]
        if len(known) < MOST_REASONS:
            known.add(reason)
        return reason if reason in known else "other"


def publish_once_called() -> None:
    """Not sooner: prometheus_client picks its mode on import, and a server may yet set that."""
    usage.listeners.append(_start)
    tally.at_exit(lambda: _publish(final=True))
    if hasattr(os, "register_at_fork"):  # a child must not inherit prometheus_client's lock held
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork
        )


def _start() -> None:
    """On the application's thread, whose own imports could deadlock with another thread's."""
    global _publisher
    with _lock:
        if _start not in usage.listeners:
            return
        usage.listeners.remove(_start)
        try:
            _publisher = Publisher()
            _warn_if_unseen()
            _start_thread()
        except Exception as error:
            _give_up(error)


def _warn_if_unseen() -> None:
    from prometheus_client import values

    in_memory = values.ValueClass is values.MutexValue
    if in_memory and (FOLDER in os.environ or multiprocessing.parent_process()):
        warn_once(
            "this process's metrics will not reach another process's endpoint. Set "
            f"{FOLDER} to an empty folder before the server starts."
        )


def _start_thread() -> None:
    threading.Thread(None, _keep_publishing, "fib_apply metrics", daemon=True).start()


def _keep_publishing() -> None:
    while _publisher:
        time.sleep(PERIOD_SECONDS)
        _publish()


def _publish(final: bool = False) -> None:
    with _lock:
        try:
            if _publisher:
                _publisher.publish(final)
        except RuntimeError:
            pass  # a dict grew meanwhile: next time, then
        except Exception as error:
            if not final:  # a server removes its folder as it ends
                _give_up(error)


def _give_up(error: Exception) -> None:
    global _publisher
    _publisher = None
    absent = isinstance(error, ImportError)
    remedy = "Install prometheus-client" if absent else f"Check that {FOLDER} can be written"
    warn_once(f"{settings.METRICS} has no effect ({summarise(error)}). {remedy}.")


def _after_fork() -> None:
    _lock.release()
    if _publisher:
        _publisher.disown()
        _start_thread()
