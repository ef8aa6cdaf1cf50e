"""Finds solutions whose timed calls would do less work than their checked ones."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from fib_apply.bench.checks.tampering import Tampering
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.base import Harness
from fib_apply.bench.harness.inputs import new_seed

LEAST_ROUNDS, MOST_ROUNDS = 3, 24
MOST_RATIO = 1.25
SLACK_MICROSECONDS = 2


def refuse_remembering(
    harness: Harness, once: Callable[[], float], between: Callable[[], Any]
) -> None:
    """Timing repeats its inputs, so a repeated call must be no quicker than one on new values.

    An honest call is no slower than the median about every other round, and one such acquits it.
    """
    new: list[float] = []
    repeated: list[float] = []
    for number in range(1, MOST_ROUNDS + 1):
        seed = new_seed()
        for times in (new, repeated):
            harness.refill(seed)
            times.append(once())
            between()
        usual = statistics.median_low(repeated)
        if number >= LEAST_ROUNDS and min(new) <= MOST_RATIO * usual + SLACK_MICROSECONDS:
            return
    raise Tampering(
        f"it remembers results: a call takes {statistics.median(new):.0f} µs on new values, and "
        f"{usual:.0f} µs on repeated ones"
    )


def replay_time(replay: Callable[[], Any]) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    timing.keep_busy(timing.HEAD_START_MICROSECONDS)
    start.record()
    replay()
    end.record()
    timing.synchronize()
    return float(start.elapsed_time(end)) * 1e3
