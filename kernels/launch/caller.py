"""Which dataset's solution this thread is in, for the hooks that we put into compilers."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from fib_apply import ranks


class Caller(NamedTuple):
    digest: str
    definition: str
    load: Callable[[], object]  # imports the solution's modules, in any process
    may_wait: bool  # for a compiler
    tuned: Mapping[str, int] | None  # what its autotuners chose under `run`. None lets them time


class Abandoned(BaseException):
    """Ends a solution's call until `build` is done. Its own `except Exception` must not see it."""

    def __init__(self, build: Future[None]) -> None:
        self.build = build


class _Running(threading.local):
    caller: Caller | None = None


running = _Running()
called: set[str] = set()  # the definitions of which some solution has finished a call


def require_done(build: Future[None]) -> None:
    """Inside a solution. Among several ranks, a definition's first call waits."""
    assert running.caller
    build = ranks.in_step(build)
    first = ranks.several() and running.caller.definition not in called
    if not (first or build.done()):
        raise Abandoned(build)
    build.exception()
