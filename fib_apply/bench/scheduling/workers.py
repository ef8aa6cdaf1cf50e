"""The driver's end of a worker on this machine."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Protocol

from fib_apply import settings
from fib_apply.bench.scheduling.messages import Attempt, Death, Fetch, Hello, Progress
from fib_apply.data import Trace
from fib_apply.errors import UserError

_SUPERVISOR = "fib_apply.bench.scheduling.worker"
# For each worker on a shared GPU. The check on far pages takes 18 GiB of those.
WORKER_GIB, WORKER_CORES, MOST_SHARING = 26, 4, 4


class Lost(Exception):
    """The place where a worker ran has gone, through no fault of its job."""


class Worker(Protocol):
    """Runs one process at a time, on one device. Any method but `close` may raise `Lost`."""

    def start(self) -> Hello:
        """Waits until it can take work. It may be called again, also after a loss."""

    def send(self, message: object) -> None:
        """Starts a process, if there is none."""

    def receive(self, timeout: float | None) -> Any:
        """The next message, or a `Death`."""

    def retire(self) -> None:
        """Ends the process, so that the next message meets a fresh one."""

    def close(self) -> None:
        """For good, and from any thread."""


class LocalWorker:
    """Talks to a supervisor, which forks the processes: see `fib_apply.bench.scheduling.worker`."""

    def __init__(self, **variables: str) -> None:
        self._variables = variables
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._connection: Any = None
        self._hello: Hello | None = None
        self._closed, self._lock = False, threading.Lock()

    def start(self) -> Hello:
        self.launch()
        self._hello = self._hello or self._hear_supervisor()
        assert self._hello
        return self._hello

    def launch(self) -> None:
        """As `start`, but it does not wait."""
        with self._lock:
            if self._closed:
                raise Lost("the run has been stopped")
            if self._supervisor:
                return
            self._hello = None
            self._control, theirs = multiprocessing.Pipe()
            with theirs:
                self._supervisor = subprocess.Popen(
                    [sys.executable, "-m", _SUPERVISOR, str(theirs.fileno())],
                    # Stock linear must be timed without our override in its way.
                    env=child_environment(**self._variables) | {settings.PATCH_TORCH: "0"},
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # what solutions print must not mix with the results
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the driver to handle
                )

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the next `receive` will say why
            if self._connection is None:
                self._connection, theirs = multiprocessing.Pipe()
                with theirs:
                    send_handle(self._control, theirs.fileno(), 0)
            self._connection.send(message)

    def receive(self, timeout: float | None) -> Any:
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError):
            return Death(f"the worker died of {self._end_process()}")
        self._end_process()
        return Death(f"no answer in {timeout:g} s", timed_out=True)

    def retire(self) -> None:
        if self._connection is not None:
            self._end_process()

    def close(self) -> None:
        self._closed = True
        self._end_supervisor()

    def _end_process(self) -> str:
        connection, self._connection = self._connection, None
        with connection:
            with contextlib.suppress(ConnectionError):
                self._control.send(None)
            return _describe(self._hear_supervisor())

    def _hear_supervisor(self) -> Any:
        try:
            return self._control.recv()
        except (EOFError, OSError):
            raise Lost(f"its supervisor ended with {_describe(self._end_supervisor())}") from None

    def _end_supervisor(self) -> int:
        with self._lock:
            supervisor, self._supervisor = self._supervisor, None
            if supervisor is None:
                return 0
            supervisor.terminate()
            return supervisor.wait()


def conversation(
    worker: Worker, request: object, seconds: float, fetch: Callable[[str], bytes] | None = None
) -> Iterator[Any]:
    """What a worker says about a request, of which the last is its answer or a `Death`."""
    worker.send(request)
    limit = None
    while True:
        message = worker.receive(limit)
        if fetch and isinstance(message, Fetch):
            try:
                blob: bytes | Exception = fetch(message.path)
            except (ValueError, OSError) as error:
                blob = error
            worker.send(blob)
            continue
        yield message
        if isinstance(message, Attempt):
            limit = seconds if message.limited else None
        elif not isinstance(message, Progress | Trace):
            return


def local_workers(stack: contextlib.ExitStack, locks: str = "") -> list[Worker]:
    """One for each GPU. Given a folder for `locks`, a single GPU gets several, which take turns."""

    def worker(**variables: str) -> LocalWorker:
        return stack.enter_context(contextlib.closing(LocalWorker(**variables)))

    turns = {settings.TURNS: locks} if locks else {}
    hello = greet(first := worker(**turns))
    if hello.gpus > 1:
        first.close()  # it sees them all
        return [worker(**only_gpu(n, hello.rocm, os.environ)) for n in range(hello.gpus)]
    others = [worker(**turns) for _ in range(sharers(hello) - 1) if locks]
    for each in others:
        each.launch()
    return [first, *others]


def greet(first: LocalWorker) -> Hello:
    try:
        return first.start()
    except Lost as error:
        raise UserError(f"no worker could be started: {error}") from None


def sharers(hello: Hello) -> int:
    """How many workers can measure on a machine's only GPU, if they take turns. Otherwise 0."""
    cores = len(os.sched_getaffinity(0))
    most = min(hello.memory_gib // WORKER_GIB, cores // WORKER_CORES, MOST_SHARING)
    return most if hello.gpus == 1 else 0


def only_gpu(index: int, rocm: bool, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that hide all but one of the GPUs that `environment` shows.

    On ROCm, ROCR_VISIBLE_DEVICES filters first and so stays. HIP_VISIBLE_DEVICES picks among the
    rest, and overrides CUDA_VISIBLE_DEVICES.
    """
    names = ["HIP_VISIBLE_DEVICES"] * rocm + ["CUDA_VISIBLE_DEVICES"]
    shown = next((environment[name] for name in names if environment.get(name)), None)
    return dict.fromkeys(names, shown.split(",")[index].strip() if shown else str(index))


def child_environment(**variables: str) -> dict[str, str]:
    """For a Python that must import this very package, with only the toggles given here."""
    toggles = (settings.APPLY, settings.TRACING, settings.AUTOTUNE)
    inherited = {k: v for k, v in os.environ.items() if k not in toggles}
    home = Path(settings.__file__).parents[1]
    if (home / "pyproject.toml").exists():  # a checkout, perhaps not installed
        paths = [inherited.get("PYTHONPATH"), str(home)]
        inherited["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return inherited | variables


def _describe(status: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return f"signal {names.get(-status, -status)}" if status < 0 else f"exit status {status}"
