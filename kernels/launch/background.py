"""Has kernels built in other processes, so that no call of the application waits for a compiler.

The binaries land in Triton's disk cache. `kernels/launch/compile_server.py` is the other end.
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import triton

from fib_apply import ranks
from fib_apply.errors import Building, Priority
from fib_apply.kernels.launch import compile_server, launcher, prebuilt, precompile
from fib_apply.kernels.launch.compile_server import CompileJob
from fib_apply.kernels.launch.launcher import Launch, Launcher
from fib_apply.kernels.launch.precompile import Recipe
from fib_apply.log import summarise

Shares = dict[Priority, float]  # of the cores
IDLE_SECONDS = 120  # after which the compile server ends, and gives its memory back
# Triton hashes its own library before it builds anything, which it can do while torch is imported.
_SERVE = """
import os, sys, threading, triton
os.nice(10)
hashing = threading.Thread(target=getattr(triton.runtime.cache, "triton_key", str))
hashing.start()
from fib_apply.kernels.launch.compile_server import serve
hashing.join()
serve(int(sys.argv[1]))
"""


class _Client:
    """One thread starts the server and sends it jobs, and another hears its answers."""

    def __init__(self) -> None:
        self.target: Any = None  # until Triton is ready to load what its cache holds
        self.builds: dict[str, Future[None]] = {}
        self.server: Connection | None = None
        self._priorities: dict[str, Priority] = {}
        self.jobs: queue.SimpleQueue[CompileJob | Shares] = queue.SimpleQueue()
        self._start = functools.cache(threading.Thread(None, self._send, daemon=True).start)
        self._lock = threading.Lock()

    def submit(self, key: str, work: Callable[[Any], None], priority: Priority) -> Future[None]:
        with self._lock:
            self._start()
            new = key not in self.builds
            build = self.builds.setdefault(key, Future())
            if new and self.target and os.path.exists(precompile.marker(self.target, key)):
                build.set_result(None)
            elif new or (not build.done() and priority < self._priorities[key]):
                self._priorities[key] = priority
                cache = os.path.abspath(triton.knobs.cache.dir)
                self.jobs.put(CompileJob(key, pickle.dumps(work), cache, priority))
            return build

    def _send(self) -> None:
        while True:
            try:
                job = self.jobs.get(timeout=IDLE_SECONDS if self.server else None)
            except queue.Empty:
                if self.server and all(each.done() for each in [*self.builds.values()]):
                    with contextlib.suppress(OSError):
                        self.server.send(None)
                    self.server = None
                continue
            if isinstance(job, dict):
                with contextlib.suppress(OSError, AttributeError):  # there may be no server
                    self.server.send(job)  # type: ignore[union-attr]
                continue
            try:
                self._deliver(job)
            except Exception as error:
                self.server = None
                self._finish(job.key, f"no compiler could be started: {summarise(error)}")

    def _deliver(self, job: CompileJob) -> None:
        prebuilt.install()
        if not (self.target or self.server or precompile.markers().exists()):
            self._connect()  # it takes seconds to start, as does Triton's driver the first time
        target = self.target or triton.runtime.driver.active.get_current_target()
        built = os.path.exists(precompile.marker(target, job.key))
        if not built:
            (self.server or self._connect()).send(job._replace(target=target))
        if not self.target:
            compile_server.warm_up(target)
            self.target = target
        if built:
            self._finish(job.key, "")

    def _connect(self) -> Connection:
        server, theirs = multiprocessing.Pipe()
        folders = [*map(str, sys.path), os.path.dirname(sys.modules["fib_apply"].__path__[0])]
        environment = {name: x for name, x in os.environ.items() if not name.startswith("FIB_ENA")}
        environment |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the application
            )
        self.server = server
        threading.Thread(None, self._receive, args=(server, process), daemon=True).start()
        return server

    def _receive(self, server: Connection, process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._finish(*server.recv())
        status = process.wait()
        if self.server is server:  # it was not told to end
            self.server = None
            for key in [*self.builds]:
                self._finish(key, f"the compiler's process ended with status {status}")

    def _finish(self, key: str, error: str) -> None:
        with self._lock:
            build = self.builds[key]
            if not build.done():
                build.set_exception(RuntimeError(error)) if error else build.set_result(None)


_client = _Client()


def warm_up() -> None:
    """Get ready, in another thread, to load kernels and, if none was ever built, to build."""
    submit("any", compile_server.warm_up, Priority.ASKED)


def submit(key: str, work: Callable[[Any], None], priority: Priority) -> Future[None]:
    """Have `work(target)` called elsewhere, unless Triton's cache shows that `key` was built."""
    return _client.submit(key, work, priority)


def ease() -> None:
    """Requests are being served, so what is only foreseen gets fewer cores from now on."""
    _client.jobs.put(compile_server.SERVING)


def hurry() -> None:
    """Nothing is being served, so any build may have every core."""
    _client.jobs.put(dict.fromkeys(Priority, 1))


def build(launches: Sequence[Launch], priority: Priority) -> list[Future[None]]:
    return [
        submit(recipe.key, functools.partial(compile_server.build_recipe, recipe), priority)
        for recipe in map(Recipe.of, launches)
    ]


def require_built(launches: Sequence[Launch]) -> None:
    """Raises `Building` until their binaries can be loaded at once, or the compiler's error."""
    for each in map(ranks.in_step, build(launches, Priority.ASKED)):
        if not each.done():
            raise Building(each)
        each.result()


def binder(wait: bool) -> Callable[[Sequence[Launch]], Launcher]:
    """`launcher.bind`, which compiles on this thread only if it may `wait`."""
    return launcher.bind if wait else functools.partial(launcher.bind, before_load=require_built)


def builds() -> list[Future[None]]:
    return [*_client.builds.values()]


def _after_fork() -> None:
    global _client
    if _client.server:
        _client.server.close()
    _client = _Client()


os.register_at_fork(after_in_child=_after_fork)
