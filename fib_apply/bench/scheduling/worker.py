"""The processes in which a dataset's code runs, so that a crash or a fault costs one trace.

A supervisor imports torch once, never touches the GPU, and forks a process whenever the driver
hands it a connection. It runs none of a dataset's code, so it is free to notice that the driver
has gone, however that happened, and to end the process.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

# None of these may ask about GPUs as it is imported, or no forked process could use one.
import torch

from fib_apply import cpu_backend, hardware, settings
from fib_apply.adapters.hosts import usual_hosts
from fib_apply.bench.harness import timing, turns
from fib_apply.bench.harness.solution_run import SolutionRun
from fib_apply.bench.harness.through_adapter import load_host
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.messages import DefinitionBundle, Fetch, Hello, Order, Outcome
from fib_apply.evidence.records import optional_host

_PR_SET_PDEATHSIG = 1
_NO_GPU = 3
_looked_at: set[bytes] = set()  # jobs


def supervise(control: Any) -> None:
    # The only other threads are numpy's, which it stops for a fork.
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    status = _wait(_fork(functools.partial(_greet, control)))
    if status == _NO_GPU:  # with a GPU, importing a host would initialise it
        cpu_backend.install()
        for module in (*usual_hosts(), "fib_apply.kernels.launch.catalog"):
            # Whoever needs it will report a failure.
            with contextlib.suppress(Exception), warnings.catch_warnings(record=True):
                importlib.import_module(module)
    elif status:
        sys.exit(status)
    compiles = not status and _load_compiler()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    while True:
        with Connection(recv_handle(control)) as connection:
            os.set_inheritable(connection.fileno(), False)
            process = _fork(functools.partial(_serve, connection, control, compiles))
        try:
            control.recv()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL)
            status = _wait(process)
        control.send(status)


def _load_compiler() -> bool:
    """Once, for all the processes to come. False if kernels are not compiled here."""
    with contextlib.suppress(Exception):  # Triton may be absent
        import triton

        from fib_apply.kernels.launch.catalog import kernels

        kernels()
        importlib.import_module("triton.compiler.code_generator")
        getattr(triton.runtime.cache, "triton_key", str)()
        return not triton.knobs.runtime.interpret
    return False


def _fork(main: Callable[[], int]) -> int:
    """The child leads a process group, so that its compilers can be ended with it."""
    if process := os.fork():
        os.setpgid(process, process)
        return process
    status = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _end_with_parent()
        status = main()
    except (EOFError, ConnectionError):
        pass  # the driver has gone
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _end_with_parent() -> None:
    """In case that is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _wait(process: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def _greet(control: Any) -> int:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpu = hardware.identify(hardware.default_index())
    control.send(Hello(gpu.name, gpus, bool(torch.version.hip), gpu.memory_gib))
    return 0 if gpus else _NO_GPU


def _serve(connection: Any, control: Any, compiles: bool) -> int:
    def fetch(path: str) -> bytes:
        connection.send(Fetch(path))
        if not isinstance(answer := connection.recv(), bytes):
            raise answer
        return answer

    def become_compiler() -> None:
        connection.close()  # or the driver would not notice the worker's death
        _end_with_parent()
        os.environ.update(CUDA_VISIBLE_DEVICES="-1", HIP_VISIBLE_DEVICES="-1")
        os.nice(10)

    control.close()
    sys.stdout = sys.stderr  # the same file, but unbuffered: this process ends by being killed
    message = connection.recv()
    resting: turns.Resting = contextlib.nullcontext
    searches = isinstance(message, DefinitionBundle) or getattr(message, "ahead", False)
    if compiles and (searches or settings.TURNS in os.environ):
        from fib_apply.bench.scheduling import compiling

        compiling.fork_compilers(become_compiler)
        resting = compiling.paused
    if compiles:  # host tensors are small, and threads would wait for the compilers' cores
        torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    sharing = functools.partial(turns.sharing, os.environ.get(settings.TURNS), resting)
    with sharing():
        timing.use_side_stream()
    torch.seed()
    while True:
        with sharing():
            if isinstance(message, DefinitionBundle):
                answer: Any = planning.plan(message, fetch, connection.send)
            elif callable(message):  # any other work, which may send messages of its own
                answer = message(connection.send)
            else:
                answer = _work(message, fetch, connection.send)
        connection.send(answer)
        message = connection.recv()


def _work(order: Order, fetch: Callable[[str], bytes], send: Callable[[Any], None]) -> Outcome:
    job = pickle.loads(order.job)
    if obstacle := load_host(optional_host(job.form)):
        return Outcome(remark=f"not measured: {obstacle}")
    if job.solution:
        return SolutionRun(job, order, send, fetch).run()
    from fib_apply.bench.harness.sweep import Sweep  # which imports Triton

    if not gc.get_freeze_count():  # or each collection would walk through torch and the host
        gc.freeze()
    for each in order.ahead:
        if each not in _looked_at:
            _looked_at.add(each)
            with contextlib.suppress(Exception):  # which shows again when that job's turn comes
                load_host(optional_host((coming := pickle.loads(each)).form))
                Sweep(coming, order, send).compile_later()
    return Sweep(job, order, send).run()


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    with contextlib.suppress(EOFError, ConnectionError):  # the driver has gone
        supervise(Connection(descriptor))
