"""The measurement that a trace records, for shipped kernels and a dataset's solutions alike."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.harness import timing, turns
from fib_apply.bench.harness.timing import Calls
from fib_apply.evidence.records import Clock

ROUNDS_PER_TRIAL = 3
SLOW_MICROSECONDS = 50_000  # a slower reference is timed only as it is checked against
Times = Sequence[tuple[float, float]]  # of single calls: until the host is free, and the device


@turns.alone()
def single_calls(call: Callable[[], Any], most: int) -> Times:
    """Fewer, if they are slow."""
    times: list[tuple[float, float]] = []
    while len(times) < most and sum(done for _, done in times) < 20_000:
        times.append(timing.eager_time(call)[1:])
    return times


def quickest(times: Times) -> float:
    return min(done for _, done in times)


@turns.alone()
def measure(
    sides: Sequence[Calls],
    config: BenchmarkConfig,
    replayed: Collection[int],
    known: Times = (),
    alike: bool = False,
    elsewhere: Sequence[Sequence[Calls]] = (),
) -> list[tuple[Clock, Clock]]:
    """The device's and the host's clock for each side after the first, which is the baseline.

    The sides numbered in `replayed` get their device time from graphs. `known` stands for a
    baseline that is not to be timed. Sides of `alike` speeds make equally many calls.
    `elsewhere` are the same sides on other memory, whose placement moves a time by some percent.
    """
    rounds = config.num_trials * (ROUNDS_PER_TRIAL if torch.cuda.is_available() else 1)
    host = [[issued for issued, _ in known], *([] for _ in sides[1:])]
    device = [[done for _, done in known], *([] for _ in sides[1:])]
    timed = range(bool(known), len(sides))
    batches = [(timed, rounds)] if alike else [([side], 1) for side in timed] * rounds
    for numbers, repeats in batches:
        calls = [sides[side] for side in numbers]
        samples = timing.eager_samples(calls, config.warmup_runs, config.iterations, repeats)
        for side, issued, done in zip(numbers, *samples, strict=True):
            host[side] += issued
            device[side] += done
    if graphed := [side for side in timed if side in replayed]:
        share = -(-rounds // (1 + len(elsewhere)))
        replays = [
            timing.device_samples([each[n] for n in graphed], share, rested=not alike)
            for each in (sides, *elsewhere)
        ]
        for side, *placements in zip(graphed, *replays, strict=True):
            device[side] = [us for each in placements for us in each]
    return [
        (timing.clock(device[0], device[side]), timing.clock(host[0], host[side]))
        for side in range(1, len(sides))
    ]
