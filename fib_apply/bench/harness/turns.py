"""Lets several workers share one GPU, and gives it to one alone whenever that one reads a clock.

Most of a job is Python that makes inputs and compares results, for which the GPU waits. So workers
do that side by side, each with a shared lock. A timer has them look out for one that wants the GPU
alone. They then finish what they have queued, stop their compilers, and sleep until it is done.
"""

import contextlib
import fcntl
import signal
from collections.abc import Callable, Iterator

import torch

LOOK_SECONDS = 0.002
Resting = Callable[[], contextlib.AbstractContextManager[object]]  # around each wait


class _Seat:
    """Whoever waits for the room holds the gate, so that nobody else can enter it."""

    def __init__(self, gate: int, room: int, resting: Resting) -> None:
        self.gate, self.room, self.resting = gate, room, resting
        self.shares = False

    def enter(self, mode: int) -> None:
        """Having left first, or two that want it alone would wait for each other."""
        self.leave()
        with self.resting():
            fcntl.flock(self.gate, fcntl.LOCK_EX)
            fcntl.flock(self.room, mode)
        if mode == fcntl.LOCK_SH:
            fcntl.flock(self.gate, fcntl.LOCK_UN)
            self.shares = True
            signal.setitimer(signal.ITIMER_REAL, LOOK_SECONDS)

    def leave(self) -> None:
        self.shares = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        with contextlib.suppress(RuntimeError):  # the job's next call meets a device error too
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
        for lock in (self.room, self.gate):
            fcntl.flock(lock, fcntl.LOCK_UN)

    def look_out(self, *_: object) -> None:
        if self.shares and self._is_wanted() and not _capturing():
            self.enter(fcntl.LOCK_SH)
        elif self.shares:
            signal.setitimer(signal.ITIMER_REAL, LOOK_SECONDS)

    def _is_wanted(self) -> bool:
        try:
            fcntl.flock(self.gate, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.gate, fcntl.LOCK_UN)
        return False


_seats: list[_Seat] = []


@contextlib.contextmanager
def sharing(folder: str | None, resting: Resting = contextlib.nullcontext) -> Iterator[None]:
    """Around all work on the GPU, in the main thread. Those that share it give one `folder`."""
    if not folder:
        yield
        return
    with open(f"{folder}/gate", "a") as gate, open(f"{folder}/room", "a") as room:
        _seats.append(seat := _Seat(gate.fileno(), room.fileno(), resting))
        signal.signal(signal.SIGALRM, seat.look_out)
        signal.siginterrupt(signal.SIGALRM, False)
        try:
            seat.enter(fcntl.LOCK_SH)
            yield
            with contextlib.suppress(RuntimeError):  # the next job may need the memory elsewhere
                torch.cuda.empty_cache()
        finally:
            _seats.pop().leave()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Around a timing. It may be nested."""
    if not (_seats and _seats[0].shares):
        yield
        return
    _seats[0].enter(fcntl.LOCK_EX)
    try:
        yield
    finally:
        _seats[0].enter(fcntl.LOCK_SH)


def _capturing() -> bool:
    """Waiting for the device would then end the capture."""
    try:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return False
