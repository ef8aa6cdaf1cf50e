"""What `test_solutions` does in a process with a stand-in HIP. Each returns what it observed."""

import os
from types import SimpleNamespace

import torch
from triton.runtime import JITFunction

from fib_apply import builders
from fib_apply.candidates.candidate import Candidate
from fib_apply.kernels.launch import foreign
from fib_apply.ops.rmsnorm import RMSNorm
from tests.builders.solutions import solution
from tests.kernels.launch.launcher_scenarios import spy
from tests.kernels.launch.stand_in_hip import StandInHip

DEFINITION = RMSNorm("bfloat16", 128, 1e-6).definition()
KERNEL = """
import math, os, torch, triton, triton.language as tl

{head}
@triton.jit
def kernel(x, weight, out, rows, WIDTH: tl.constexpr = 128):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at) * tl.load(weight + tl.arange(0, WIDTH)), at < rows * WIDTH)

{body}
"""
hip = None


def start(folder):
    global hip
    os.environ["FIB_CACHE_PATH"] = str(folder / "cache")
    hip = StandInHip("gfx942", folder)


def _candidate(body, head="", **facts):
    own = solution("theirs", KERNEL.format(head=head, body=body))
    return Candidate(own.name, own.digest, {}, own, **facts)


def _inputs(rows=4, offset=0):
    return torch.randn(rows * 128 + offset).bfloat16()[offset:].view(-1, 128), torch.ones(128)


def _heard(function, inputs):
    """Each launch with its pointers as places in the inputs and the result, and that result."""
    results, hip.stream = [], hip.stream + 1
    three_pointers = [SimpleNamespace(tensors=[0] * 3, scalars=[0])]
    seen = hip.record(three_pointers, lambda: results.extend(function(*inputs)))
    assert all(each.stream == hip.stream for each in seen)

    def place(pointer):
        offsets = (int.from_bytes(pointer, "little") - x.data_ptr() for x in (*inputs, *results))
        pairs = zip(offsets, (*inputs, *results), strict=True)
        return next(((n, at) for n, (at, x) in enumerate(pairs) if 0 <= at < x.nbytes), "scratch")

    launches = [(*x[:4], *map(place, x.arguments[:3]), x.arguments[3]) for x in seen]
    return launches, results[0]


def compared(body, head="", later=()):
    """For a first call and later ones: whether each was direct, and reached HIP unchanged."""
    candidate, outcomes = _candidate(body, head, tuned={}), []
    function = candidate.function(DEFINITION)
    ordinary = builders.build(candidate.solution, DEFINITION, tuned={})
    for inputs in (_inputs(), _inputs(), *(_inputs(*each) for each in later)):
        with spy(JITFunction, "run") as jit:
            launches, _ = _heard(function, inputs)
        direct = all(call.kwargs["warmup"] for call in jit.call_args_list)
        outcomes.append((direct, bool(launches) and launches == _heard(ordinary, inputs)[0]))
    return outcomes


def result_of(body):
    """With its input. No kernel runs, so that shows what torch did."""
    function = _candidate(body).function(DEFINITION)
    _heard(function, _inputs())
    return (inputs := _inputs())[0].clone(), _heard(function, inputs)[1]


def tuned_and_then_served(body, head, measured, served):
    """What `run` records, and the threads of each launch that a fresh process would then make."""
    candidate = _candidate(body, head)
    for rows in measured:
        _heard(candidate.function(DEFINITION), _inputs(rows))
    choices = foreign.choices(candidate.digest)
    fresh = _candidate(body + "\n# another copy", head, tuned=choices)
    heard = (_heard(fresh.function(DEFINITION), _inputs(rows))[0] for rows in served)
    return choices, [[launch[2] for launch in each] for each in heard]
