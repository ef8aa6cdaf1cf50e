"""Which records of one sweep decide something: apply chooses the same without the others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence import ranges, table
from fib_apply.evidence.records import Evidence
from fib_apply.evidence.serving import telling_sizes
from fib_apply.ops.sizes import Size


class Records:
    """The passes of one op, form and sweep. Sets hold their ids."""

    def __init__(
        self, measured: Sequence[Evidence], margin: float, capacities: Iterable[int] | None = None
    ) -> None:
        """With `capacities`, graphs with other room for tokens may get a slower choice."""
        self.measured, self._margin, by_config = measured, margin, defaultdict(list)
        for each in measured:
            by_config[str(each.config)].append(each)
        self.records = {Candidate("", "", found[0].config): found for found in by_config.values()}
        self.has_lengths = any(each.longest > 1 for each in measured)
        points = {(each.rows, each.length) for each in measured}
        self._all = telling_sizes(points, self.has_lengths, "graph" in measured[0].form.flags)
        rooms = None if capacities is None else {0, *capacities}
        self.sizes = [each for each in self._all if rooms is None or each.capacity in rooms]

    def curves(self, kept: set[int]) -> dict[Candidate, ranges.Curve]:
        records = self.records.items()
        return {c: ranges.Curve(each for each in found if id(each) in kept) for c, found in records}

    def choices(self, kept: set[int]) -> list[list[Candidate | None]]:
        """Eager and captured, at each size."""
        sweeps = [[*self.curves(kept).items()]]
        verdicts = (table.weigh_modes(sweeps, size, self._margin) for size in self.sizes)
        return [[*map(ranges.fastest, each)] for each in verdicts]

    def deciding(self, wanted: set[int]) -> set[int]:
        """Those that a choice rests on, and those without which some range would be wider."""
        everything, kept = set(map(id, self.measured)), set(wanted)
        whole = self.curves(everything)
        for size, choices in zip(self.sizes, self.choices(everything), strict=True):
            for mode, chosen in enumerate(choices):
                kept |= _support(whole[chosen], size, bool(mode)) if chosen else set()
        # A captured call's support depends on its length only if it has no capacity.
        sizes = {x._replace(length=0) if x.capacity else x: None for x in self._all}
        for candidate, found in self.records.items():
            if kept.issuperset(map(id, found)):
                continue
            before, settled = [(n, _support(whole[candidate], n)) for n in sizes], False
            while not settled:
                left, settled = self.curves(kept)[candidate], True
                for size, old in before:
                    if (new := _support(left, size)) and new != old:
                        kept |= old - kept or set(map(id, found))
                        left, settled = self.curves(kept)[candidate], False
        return kept


def _support(curve: ranges.Curve, size: Size, captured: bool = False) -> set[int]:
    support = curve.support(size, captured)
    return set(map(id, support.evidence if support else ()))
