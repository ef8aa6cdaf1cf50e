"""Has the ranks of a job change kernels on the same call, and not each when its build ends."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future

import torch

CALLS = 8192  # that go to the original before a build counts as done: some seconds of serving


class _InStep(Future[None]):
    """Done once it has been waited for, or asked about so many times, whatever the clock says.

    Its `result` then waits for whatever is left of the build.
    """

    def __init__(self, build: Future[None]) -> None:
        super().__init__()
        self._build, self._left = build, CALLS

    def done(self) -> bool:
        self._left -= 1
        return self._left < 0

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._left = 0
        return self._build.exception(timeout)

    def result(self, timeout: float | None = None) -> None:
        self._left = 0
        self._build.result(timeout)


_in_step = functools.cache(_InStep)


def count() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    size = torch.distributed.get_world_size() if joined else os.environ.get("WORLD_SIZE", "1")
    return int(size) if str(size).isdecimal() else 1


def several() -> bool:
    return count() > 1


def in_step(build: Future[None]) -> Future[None]:
    """`build`, as a call may ask about it."""
    return _in_step(build) if several() else build


def wait(builds: Iterable[Future[None]]) -> None:
    for build in builds:
        in_step(build).exception()
