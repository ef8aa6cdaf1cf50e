"""Checks of a kernel side by side with itself, under old graphs, and for a long time.

Each needs a GPU, and raises Mismatch.
"""

import dataclasses
import functools
import gc
import itertools
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fib_apply import ops
from fib_apply.adapters.base import Adapter, Form
from fib_apply.api import wait_for_builds
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.checks.judging import Mismatch
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.inputs import new_seed
from fib_apply.bench.harness.through_adapter import AdapterHarness, site_of
from fib_apply.evidence.records import REFERENCE
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case
from fib_apply.selftest import problems
from fib_apply.selftest.forcing import Forced, Tally, choosing, shipped
from fib_apply.selftest.lanes import Lane
from fib_apply.selftest.problems import OpProblem

LANES, TURNS = 4, 25
HOLD_MICROSECONDS = 50_000  # while the lanes fill their streams, which then run at once
GARBAGE = 0xFF  # a NaN in every floating-point type, and -1 in a counter
PAIRS = 50  # of a replay and a call, in each round
LONG = 2048  # keys: enough to be split among programs, which is when scratch memory is used


def problems_of(adapter: Adapter) -> list[OpProblem]:
    """One for each kind of op and kernel, in the last of its usual forms."""
    form = adapter.usual_forms()[-1]
    usual = (each for each in problems.through(adapter) if each.form == form)
    return [each._replace(case=_lengthened(each.op, each.case)) for each in usual]


def in_threads(problem: OpProblem) -> None:
    """Threads with their own streams, wrappers and graphs."""

    def serve(lane: Lane) -> None:
        with torch.cuda.stream(lane.stream):
            lane.stream.wait_event(start)
            for _ in range(TURNS):
                lane.call()
                lane.replay()

    with choosing(shipped(), problem.form.adapter) as tally, ThreadPoolExecutor(LANES) as threads:
        lanes = [Lane(problem) for _ in range(LANES)]
        timing.keep_busy(HOLD_MICROSECONDS)
        start = torch.cuda.current_stream().record_event()
        list(threads.map(serve, lanes))
    _require_served(problem, tally, LANES * (2 + TURNS))
    for lane in lanes:
        lane.require_right()


def after_its_route(problem: OpProblem) -> None:
    """A graph outlives the route that it was captured through, and uses no freed memory."""
    torch.cuda.empty_cache()
    with choosing(shipped(), problem.form.adapter) as tally:
        lane = Lane(problem)
    _require_served(problem, tally, 2)
    taken = take_free_memory()
    with torch.cuda.stream(lane.stream):
        lane.replay()
        lane.replay()
    lane.require_right()
    require_untouched(taken)


def at_length(problem: OpProblem, calls: int) -> None:
    """Replays and calls: so many where lengths change under the graph, and a tenth elsewhere."""
    op, draw = problem.op, random.Random(0)
    cases = op.ladder([op.size(problem.case)], small=False)[-4:]
    for number, case in enumerate(cases):
        with choosing(shipped(number), problem.form.adapter) as tally:
            lane = Lane(problem._replace(case=case))
            rounds = -(-calls // (2 * PAIRS * len(cases) * (1 if lane.replans else 10)))
            with torch.cuda.stream(lane.stream):
                for _ in range(rounds):
                    lane.renew(_shortened(op, case, draw) if lane.replans else case)
                    for _ in range(PAIRS):
                        lane.replay()
                        lane.call()
        _require_served(problem, tally, 2 + PAIRS * rounds)
        lane.require_right()


def merged(problem: OpProblem) -> None:
    """Under apply itself, with its compile server, a chain's captured calls become one node."""
    harness = AdapterHarness(*problem[:3])
    chain: Any = harness.site.adapter
    parts = [site_of(Form(name, (), "")).wrapper for name in chain.parts]
    (call,) = harness.calls_of(functools.partial(chain.separately, parts))
    with tempfile.TemporaryDirectory() as dataset:  # a failed check is written there
        runtime = Forced(shipped(), dataset)
        assert runtime.safeguards
        runtime.safeguards.builder.measured_kinds = functools.cache(lambda _: set(ops.kinds()))
        with choosing(runtime) as tally:
            for _ in range(3):
                call()
                wait_for_builds()
            before = harness.site.counts()[0]
            replay = timing.replayer(call)
    if harness.site.counts()[0] == before:
        raise Mismatch(f"the calls stayed separate: {tally}")
    harness.refill(new_seed())
    Checker().check(harness, replay)


def take_free_memory() -> list[torch.Tensor]:
    """Fills every block that torch holds for reuse, outside graphs' pools."""
    gc.collect()
    torch.cuda.synchronize()
    taken = []
    for segment in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
        if segment["segment_pool_id"] == (0, 0):
            sizes = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
            handle = segment["stream"]
            stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()  # type: ignore[no-untyped-call]
            with torch.cuda.stream(stream):
                taken += [torch.full([n], GARBAGE, dtype=torch.uint8, device="cuda") for n in sizes]
    torch.cuda.synchronize()
    return taken


def require_untouched(taken: list[torch.Tensor]) -> None:
    torch.cuda.synchronize()
    if torch.stack([block.min() for block in taken]).min() != GARBAGE:
        raise Mismatch("a replay wrote to memory that had been freed")


def _require_served(problem: OpProblem, tally: Tally, calls: int) -> None:
    """Or the host would have been compared with itself. A call by name is not counted."""
    if tally != Tally(0 if problem.form == REFERENCE else calls):
        raise Mismatch(f"the kernel did not serve all {calls} calls: {tally}")


def _lengthened(op: Op, case: Case) -> Case:
    if not case.lengths:
        return case
    ladder = op.ladder([op.size(case)._replace(length=LONG)], small=False)
    long = [each for each in ladder if max(each.lengths) >= LONG // 2] or ladder
    return min(long, key=lambda each: (each.rows == 1, abs(max(each.lengths) - LONG)))


def _shortened(op: Op, case: Case, draw: random.Random) -> Case:
    pairs = itertools.zip_longest(case.lengths, case.queries, fillvalue=0)
    lengths = tuple(keys - draw.randint(0, max(keys - queries, 0) // 2) for keys, queries in pairs)
    return op.between(dataclasses.replace(case, lengths=lengths))
