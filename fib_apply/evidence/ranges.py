"""Where one solution's measurements, from one sweep, say that it may be used."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from fib_apply.evidence.records import Clock, Evidence
from fib_apply.ops import sizes
from fib_apply.ops.sizes import Size

T = TypeVar("T")
Row = Mapping[int, list[Evidence]]  # the measurements of one batch size, by length


class Support(NamedTuple):
    """The measurements that bear on a size."""

    evidence: list[Evidence]
    whole_range: bool  # the lengths are unknown, so these span all that are possible
    places: Sequence[Hashable] = ()  # of each, where several kinds of batch share one size


class Verdict(NamedTuple):
    """The expected ratio against the baseline, or else why a solution may not serve."""

    ratio: float | None = None
    objection: str = ""


UNMEASURED = Verdict(objection="not measured around this size")
SUPERSEDED = Verdict(objection="a newer run of its solution decides")
FAILED = Verdict(objection="failed its checks")
SWITCHED_OFF = Verdict(objection="failed in this process")
DIFFERED = Verdict(objection="failed a live check")
BANNED = Verdict(objection="is banned")
SKEWED = 4  # a batch is, if its longest request is longer than this many mean ones
_CLOCKS = ("GPU time", "host time")


class Curve:
    def __init__(self, measurements: Iterable[Evidence]) -> None:
        self._rows: dict[int, dict[int, list[Evidence]]] = {}
        self.measurements, self.capturable, self.longest = [*measurements], True, 1
        for each in self.measurements:
            self.capturable &= each.capturable
            self.longest = max(self.longest, each.longest)
            self._rows.setdefault(each.rows, {}).setdefault(each.length, []).append(each)

    @property
    def points(self) -> list[tuple[int, int]]:
        """The measured rows and lengths."""
        return [(rows, length) for rows, row in self._rows.items() for length in row]

    def support(self, size: Size, captured: bool) -> Support | None:
        """The nearest measurements on each side of `size`. None if it lies beyond them."""
        whole_range = size.length == sizes.UNKNOWN_LENGTH or (captured and size.capacity > 0)

        def pick(rows: int) -> list[Evidence]:
            if whole_range:
                return _all_lengths(self._rows[rows], rows, size.capacity)
            return _around(self._rows[rows], size.length)

        def held(rows: int) -> list[Evidence]:
            most = sizes.longest_mean(rows, size.capacity)
            return [each for n, cell in self._rows[rows].items() if n <= most for each in cell]

        below = sorted((n for n in self._rows if n <= size.rows), reverse=True)
        above = sorted(n for n in self._rows if n >= size.rows)
        evidence = []
        for batches in (below, above):
            if not (covering := next(filter(None, map(pick, batches)), None)):
                return None
            evidence += covering
            # A nearer batch size that was measured only where it was traced can still show a loss.
            if whole_range and batches[0] != covering[0].rows:
                evidence += held(batches[0])
        return Support(evidence, whole_range, [(each.rows, each.length) for each in evidence])


def speedup(support: Support, captured: bool, margin: float, toll: float = 0.0) -> float | None:
    """The expected ratio against the baseline, or None if the evidence forbids substituting."""
    return judge(support, captured, margin, toll).ratio


def judge(support: Support, captured: bool, margin: float, toll: float = 0.0) -> Verdict:
    """`toll` is host time, in microseconds, that serving would add to what was measured."""
    timed: list[Sequence[Clock]] = []
    for each in support.evidence:
        if not (each.device and each.host):
            return FAILED
        if captured and not each.capturable:
            return Verdict(objection="cannot be captured")
        host = each.host.model_copy(update={"ours": each.host.ours + toll}) if toll else each.host
        timed.append((each.device,) if captured else (each.device, host))
    # An eager call costs whichever clock is slower, as host and device overlap.
    ratios = [max(x.stock for x in clocks) / max(x.ours for x in clocks) for clocks in timed]
    expected = geometric_mean(ratios)
    for clocks in timed:
        for name, clock in zip(_CLOCKS, clocks, strict=False):
            # Below 1, the user has asked for a slower solution.
            if clock.ratio < margin if margin < 1 else clock.loses:
                return Verdict(objection=f"loses on {name}")
    if margin >= 1:
        # One win for each size: a batch that memory bounds on both sides can only tie.
        places = support.places or range(len(timed))
        pairs = zip(places, timed, strict=True)
        won = {place for place, clocks in pairs if any(clock.wins(margin) for clock in clocks)}
        if not ((won and expected >= margin) if support.whole_range else won == {*places}):
            return Verdict(objection="no win beyond the noise and FIB_MIN_SPEEDUP")
    usual = [
        ratio
        for ratio, each in zip(ratios, support.evidence, strict=True)
        if support.whole_range and each.length >= sizes.USUAL_LENGTH
    ]
    return Verdict(geometric_mean(usual or ratios))


def fastest(verdicts: Mapping[T, Verdict]) -> T | None:
    """Of the candidates that may serve. The first wins a tie."""
    ratios = {candidate: ratio for candidate, (ratio, _) in verdicts.items() if ratio is not None}
    return max(ratios, key=ratios.__getitem__, default=None)


def winners(results: Iterable[tuple[Hashable, T, Evidence]], margin: float) -> list[T]:
    """From sizes, candidates and measurements: those that win eagerly, at the most sizes first."""
    leaders: dict[Hashable, tuple[float, T, Evidence]] = {}
    for size, candidate, each in results:
        if each.device and each.host:
            ratio = max(each.device.stock, each.host.stock) / max(each.device.ours, each.host.ours)
            if size not in leaders or ratio > leaders[size][0]:
                leaders[size] = ratio, candidate, each
    wins = Counter(
        candidate
        for _, candidate, each in leaders.values()
        if speedup(Support([each], False), False, margin)
    )
    return [candidate for candidate, _ in wins.most_common()]


def _around(row: Row, length: int) -> list[Evidence]:
    """A skewed batch says nothing of even ones as long, so the search goes on to one of those."""
    below = sorted((n for n in row if n <= length), reverse=True)
    above = sorted(n for n in row if n >= length)
    if not (below and above):
        return []
    even = {n for n, cell in row.items() if any(each.longest <= SKEWED * n for each in cell)}
    low, high = (next((n for n in side if n in even), side[0]) for side in (below, above))
    return [each for n in sorted(row) if low <= n <= high for each in row[n]]


def _all_lengths(row: Row, rows: int, capacity: int) -> list[Evidence]:
    everything = [each for cell in row.values() for each in cell]
    longest = [each.longest for each in everything]
    reach = [length for length in row if length >= sizes.longest_mean(rows, capacity)]
    tails = [length for length in longest if length >= min(capacity, sizes.LONGEST_REQUEST)]
    if min(longest) > 1 or not reach or not tails:
        return []
    return [each for each in everything if each.length <= min(reach) or each.longest == min(tails)]
