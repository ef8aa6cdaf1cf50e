"""What one call takes with and without apply, by the evidence around its size."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from fib_apply import hardware
from fib_apply.adapters.base import Call
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence import ranges
from fib_apply.evidence.records import Evidence
from fib_apply.evidence.table import Table
from fib_apply.ops.sizes import UNKNOWN_LENGTH


def price(
    table: Table, chosen: Candidate | None, call: Call, with_host: bool
) -> tuple[float, float]:
    """The baseline's microseconds and the candidate's. Zeros if they are not known.

    `with_host`, a call costs whichever of the host and the device is slower, as the two overlap.
    """
    if not chosen or call.size.length == UNKNOWN_LENGTH:
        return 0, 0
    lineup = table.lineup(hardware.identify(call.device).model, call.op, call.form)
    curve = dict(itertools.chain(*lineup.sweeps))[chosen]
    even = [each for each in curve.measurements if each.longest <= ranges.SKEWED * each.length]

    # A traced batch, whose lengths differ, says more than the ladder's even one of its size.
    traced = {(each.rows, each.length) for each in even if each.longest != each.length}
    even = [x for x in even if x.longest != x.length or (x.rows, x.length) not in traced]

    def time_of(side: str) -> float:
        times: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for each in even or curve.measurements:
            times[each.rows][each.length].append(_time(each, side, with_host))
        at_length = {
            rows: _interpolated({n: fmean(x) for n, x in row.items()}, call.size.length)
            for rows, row in times.items()
        }
        return _interpolated(at_length, call.size.rows)

    return time_of("stock"), time_of("ours")


def _time(evidence: Evidence, side: str, with_host: bool) -> float:
    clocks = (evidence.device, evidence.host) if with_host else (evidence.device,)
    return max(float(getattr(clock, side)) for clock in clocks)


def _interpolated(times: Mapping[int, float], at: int) -> float:
    """Rungs lie up to 32 times apart, so the mean of the two around a size can be far off."""
    low = max((n for n in times if n <= at), default=min(times))
    high = min((n for n in times if n >= at), default=max(times))
    return times[low] + (times[high] - times[low]) * (at - low) / (high - low or 1)
