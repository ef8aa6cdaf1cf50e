"""Picks a few configurations from quick timings, and the sizes on which to measure each."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fib_apply.ops.sizes import USUAL_LENGTH, Size

MOST_FINALISTS = 6
WORTHWHILE = 1.025  # the least gain, somewhere, that earns another configuration its place
LOSS_PENALTY = 4.0
# A quick time that is so close to stock's may yet lose when it is measured in full.
NEAR_TIE, TIE_WEIGHT = (0.99, 1.02), 10
HOST_NOISE = 1.15  # host times closer than this are equal: a second launch adds a third


class _Unit(NamedTuple):
    """Sizes that one configuration must serve together, eagerly or under capture."""

    indices: list[int]
    eager: bool
    wary: bool = False  # wants the one that is furthest from losing, in case the quickest does


def finalists(
    sizes: Sequence[Size],
    stock: Sequence[float],
    times: Mapping[int, Sequence[float]],
    host: Mapping[int, float],
    replayed: bool,
) -> dict[int, list[int]]:
    """For each chosen configuration, the indices of its sizes.

    `times` holds each configuration's device time at every size, and `host` its cost per eager
    call. The first choice is measured everywhere. Each other one is measured throughout a box
    around the sizes where it is best, so that its ranges have no unmeasured holes.
    If calls are `replayed`, one configuration must serve all the lengths of a batch size.
    """
    groups: dict[int, list[int]] = {}
    for index, size in enumerate(sizes):
        groups.setdefault(size.rows if replayed else index, []).append(index)
    modes = (False,) if replayed else (False, True)
    units = [_Unit(indices, eager) for indices in groups.values() for eager in modes]
    if replayed:  # a batch between two sizes needs one configuration that loses at neither
        units += [_Unit(low + high, False) for low, high in itertools.pairwise(groups.values())]
        units += [unit._replace(wary=True) for unit in units]
    leanest = min(host.values())
    issue = {config: us if us > leanest * HOST_NOISE else leanest for config, us in host.items()}

    def cost(config: int, unit: _Unit) -> float:
        least = issue[config] if unit.eager else 0  # host and device overlap: the slower one counts
        usual = [i for i in unit.indices if sizes[i].length >= USUAL_LENGTH] or unit.indices
        mean = statistics.fmean(math.log(max(times[config][i], least)) for i in usual)
        worst = max(times[config][i] / stock[i] for i in unit.indices) if replayed else 0
        risk = TIE_WEIGHT * (statistics.median([worst, *NEAR_TIE]) - NEAR_TIE[0])
        return mean + math.log(LOSS_PENALTY) * (worst > 1.01) + risk * unit.wary

    def total(chosen: list[int]) -> float:
        return sum(min(cost(config, unit) for config in chosen) for unit in units)

    def gains(config: int, others: list[int]) -> list[int]:
        margin = math.log(WORTHWHILE)
        return [
            index
            for unit in units
            if cost(config, unit) + margin < min(cost(other, unit) for other in others)
            for index in unit.indices
        ]

    chosen = [min(times, key=lambda config: total([config]))]
    while len(chosen) < MOST_FINALISTS and (useful := [c for c in times if gains(c, chosen)]):
        chosen.append(min(useful, key=lambda config: total([*chosen, config])))

    regions = {chosen[0]: list(range(len(sizes)))}
    for config in chosen[1:]:
        others = [other for other in chosen if other != config]
        best = gains(config, others) or gains(config, list(regions))
        if best:
            regions[config] = _box([sizes[index] for index in best], sizes, replayed)
    return regions


def _box(corners: list[Size], sizes: Sequence[Size], replayed: bool) -> list[int]:
    """It reaches one size further down, so that neighbouring boxes leave no gap between them."""

    def span(inside: list[int], every: Iterable[int]) -> range:
        least = max((each for each in every if each < min(inside)), default=min(inside))
        return range(least, max(inside) + 1)

    rows = span([size.rows for size in corners], (size.rows for size in sizes))
    lengths = {
        n: span([size.length for size in corners], (s.length for s in sizes if s.rows == n))
        for n in {size.rows for size in sizes}
    }
    return [
        index
        for index, size in enumerate(sizes)
        if size.rows in rows and (replayed or size.length in lengths[size.rows])
    ]
