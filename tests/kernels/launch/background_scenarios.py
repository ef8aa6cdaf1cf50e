"""What `test_background` does in a process with a stand-in HIP. Each returns what it observed."""

import contextlib
import functools
import itertools
import os
import signal
from concurrent import futures
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from fib_apply import builders, ranks
from fib_apply.errors import Building, Priority
from fib_apply.kernels.launch import background, compile_server, launcher, prebuilt
from fib_apply.kernels.layers import rmsnorm
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sizes import Case
from tests.builders.solutions import TRITON_NORM, solution
from tests.kernels.launch.stand_in_hip import StandInHip

CONFIG = {"num_warps": 1}
TUNED = "@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], [])\n"
UNREAD = [SimpleNamespace(tensors=(), scalars=())]
hip, compiled_here = None, []


def start(folder):
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["FIB_CACHE_PATH"] = str(folder / "cache")
    _start_hip(folder)


def _start_hip(folder):
    global hip
    hip = StandInHip("gfx942", folder)
    triton.knobs.compilation.listener = lambda **facts: compiled_here.append(not facts["cache_hit"])


def freeze(folder, width):
    shipped(width)
    background.hurry()
    foreign(False)
    background.warm_up()
    futures.wait(background.builds())
    return prebuilt.pack(folder)[1]


def start_frozen(folder, root, compiled_on):
    """Without a C compiler for Triton. The stand-in's path is part of Triton's own module."""
    prebuilt.offer(root)
    os.environ |= {"TRITON_CACHE_DIR": str(folder / "triton"), "CC": "/absent"}
    os.environ["FIB_CACHE_PATH"] = str(folder / "cache")
    prebuilt.install()
    _start_hip(compiled_on)


def from_frozen(width, moved_to):
    """A shipped kernel, and then a dataset's after the cache has moved."""
    background.warm_up()
    futures.wait(background.builds())
    first = shipped(width)
    os.environ["TRITON_CACHE_DIR"] = str(moved_to)
    return first, foreign(False)[1:], background._client.server


def _attempts(action):
    """How often `action` said that it was being built, and whether this process compiled."""
    for attempts in range(5):
        try:
            action()
        except Building:
            assert not futures.wait(background.builds(), 300).not_done
        else:
            return attempts, any(compiled_here)


def _bind(width):
    op = RMSNorm("bfloat16", width, 1e-6)
    inputs = op.inputs(Case(3), torch.device("cpu"))
    background.binder(wait=False)(rmsnorm.from_inputs(op, CONFIG, hip.gpu, inputs)[0])


def shipped(width):
    return _attempts(lambda: _bind(width))


def _as_a_new_process():
    background._client = background._Client()
    launcher._binaries.clear()


def after_a_restart(width):
    for _ in range(2):
        _as_a_new_process()
        background.warm_up()
        futures.wait(background.builds())
    return shipped(width), background._client.server


def among_ranks(width):
    """How many calls are put off, with the binary unbuilt, and then with it in Triton's cache."""
    counts = []
    with mock.patch.dict(os.environ, WORLD_SIZE="2"), mock.patch.object(ranks, "CALLS", 50):
        for _ in range(2):
            _as_a_new_process()
            for count in itertools.count():
                with contextlib.suppress(Building):
                    _bind(width)
                    counts.append(count)
                    break
    return counts, any(compiled_here)


def foreseen(width):
    facts = ("fib_apply.rmsnorm", RMSNorm("bfloat16", width, 1e-6), CONFIG, hip.gpu, [8])
    work = functools.partial(compile_server.build_for_rows, *facts)
    background.warm_up()
    background.ease()
    background.submit("foreseen", work, Priority.FORESEEN).result()
    return shipped(width)


def foreign(tuned):
    source = TRITON_NORM.format(eps=1e-6).replace("@triton.jit", f"{TUNED * tuned}@triton.jit")
    source = source.replace("    kernel[", "    try: kernel[") + "    except Exception: pass"
    op = RMSNorm("bfloat16", 128, 1e-6)
    function = builders.build(solution("theirs", source), op.definition(), wait=False, tuned={})
    inputs, seen = op.inputs(Case(3), torch.device("cpu")).values(), []
    launches = hip.record(UNREAD, lambda: seen.append(_attempts(lambda: function(*inputs))))
    return *seen[0], len(launches)


def foreign_among_ranks():
    """How many calls are put off, at the first size and at one that needs another binary."""
    source = TRITON_NORM.format(eps=1e-5).replace("WIDTH: ", "ROWS: tl.constexpr, WIDTH: ")
    own = solution("ranks", source.replace("output, len", "output, len(output), len"), "by_ranks")
    op, counts = RMSNorm("bfloat16", 128, 1e-5), []

    def count(rows):
        inputs = op.inputs(Case(rows), torch.device("cpu")).values()
        for attempts in itertools.count():
            with contextlib.suppress(Building):
                builders.build(own, op.definition(), wait=False)(*inputs)
                return counts.append(attempts)

    with mock.patch.dict(os.environ, WORLD_SIZE="2"), mock.patch.object(ranks, "CALLS", 50):
        ranks.wait([builders.start(own)])
        hip.record(UNREAD, lambda: [*map(count, (3, 4))])
    return counts, any(compiled_here)


def _crash(victim, target):
    os.kill(os.getppid() if victim == "server" else os.getpid(), signal.SIGKILL)


def crash(victim):
    build = background.submit(victim, functools.partial(_crash, victim), Priority.ASKED)
    return str(build.exception(300))
