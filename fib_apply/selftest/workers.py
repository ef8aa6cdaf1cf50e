"""The selftest's workers: several may share a GPU, none may hang, and each task has its log."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fib_apply import settings
from fib_apply.bench.scheduling.messages import Attempt, Death
from fib_apply.bench.scheduling.workers import LocalWorker, conversation
from fib_apply.selftest import process
from fib_apply.selftest.results import Result

HOST_FACTOR = 6  # on the time limit, where no kernel is suspected: a host may be compiling
LOG_LINES, LONGEST_LINE = 60, 2000


class LoggedWorker(LocalWorker):
    def __init__(self, log: Path, seconds: float, shared: bool, **variables: str) -> None:
        super().__init__(**variables)
        self.shared, self._log, self._seconds = shared, log, seconds
        self.crowded = shared and settings.TURNS not in variables
        log.write_bytes(b"")

    def send(self, message: object) -> None:
        if self._connection is None:
            super().send(functools.partial(process.begin, self._log, self.crowded))
            self.receive(None)
        super().send(message)

    def receive(self, timeout: float | None) -> Any:
        return super().receive(timeout or HOST_FACTOR * self._seconds)

    def call(self, function: Callable[..., Any] | bytes) -> Any:
        """What it returns, or the result of its death."""
        request = function if callable(function) else functools.partial(process.call, function)
        attempt = Attempt()
        for message in conversation(self, request, self._seconds):
            if isinstance(message, Attempt):
                attempt = message
        return _result_of(message, attempt) if isinstance(message, Death) else message

    def finish(self, spoiled: bool) -> str:
        """Get ready for the next task. Returns both ends of what this one printed."""
        if spoiled or (self._connection is not None and self.call(process.end) is not True):
            self.retire()
        with open(self._log, errors="replace") as file:
            # Only whole lines, since half a name could not be recognised and removed.
            lines = (line for line in file if len(line) < LONGEST_LINE)
            first, last = [*itertools.islice(lines, LOG_LINES)], deque(lines, LOG_LINES)
        self._log.write_bytes(b"")
        return "".join([*first, *last]).rstrip()


def _result_of(death: Death, attempt: Attempt) -> Result:
    if not attempt.limited:
        detail = f"outside the kernel, {death.cause}"
        return Result(status="unchecked", detail=detail, doubtful=True)
    evaluation = attempt.blames[0].evaluation if attempt.blames else None
    where = evaluation.log.partition("\nReplay it")[0] if evaluation else ""
    return Result(status="failed", detail=death.cause + where, doubtful=True)
