"""Where a traced application's time goes, and which of its calls have no winner."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from fib_apply.adapters.base import Call, Form
from fib_apply.data import Workload
from fib_apply.data.trace_set import counts_of
from fib_apply.evidence import index, ranges
from fib_apply.evidence.currency import CURRENT
from fib_apply.evidence.records import Evidence
from fib_apply.report import traced
from fib_apply.report.explanation import Explainer
from fib_apply.report.records import Classified

FARTHEST = 2  # a call is priced by a measurement whose rows and length are within this factor


@dataclass
class Hotspot:
    """Of one definition. A use is a call, or a replay of a graph that holds one."""

    definition: str
    calls: int = 0
    replays: int = 0
    priced: int = 0  # uses whose time is known
    microseconds: float = 0.0  # that the baseline takes for those
    winners: Counter[str] = field(default_factory=Counter)  # the uses that each would serve
    objections: Counter[str] = field(default_factory=Counter)  # and why none serves the rest

    @property
    def uses(self) -> int:
        return self.calls + self.replays


class Hotspots:
    def __init__(self, explainer: Explainer, records: list[Classified]) -> None:
        self._explainer, dataset = explainer, explainer.survey.dataset
        self._prices = _Prices(records, explainer.gpu_model)
        self.priced_on = self._prices.gpu_model
        found = {name: Hotspot(name) for name in dataset.workloads}
        for name, workload, count in traced.counted_workloads(dataset, counts_of(dataset)):
            if count := +count:
                self._add(found[name], workload, count["calls"], count["replays"])
        self.spots = sorted(
            (spot for spot in found.values() if spot.uses),
            key=lambda spot: (-spot.microseconds, -spot.uses, spot.definition),
        )
        self.microseconds = sum(spot.microseconds for spot in self.spots)

    def _add(self, spot: Hotspot, workload: Workload, calls: int, replays: int) -> None:
        spot.calls += calls
        spot.replays += replays
        call = traced.call_of(self._explainer.survey.root, workload)
        if call and (near := self._prices.nearest(call)) and near.device and near.host:
            spot.priced += calls + replays
            # Host and device overlap, so an eager call costs whichever is slower.
            spot.microseconds += calls * max(near.device.stock, near.host.stock)
            spot.microseconds += replays * near.device.stock
        modes = self._explainer.verdicts(spot.definition, call, workload.axes)
        for uses, verdicts in zip((calls, replays), modes, strict=True):
            if uses and (winner := ranges.fastest(verdicts)):
                spot.winners[winner] += uses
            elif uses:
                spot.objections[self._objection(spot.definition, verdicts)] += uses

    def _objection(self, name: str, verdicts: Mapping[str, ranges.Verdict]) -> str:
        if verdicts:
            return min(verdicts.values(), key=lambda each: each == ranges.UNMEASURED).objection
        freshnesses = {
            each.freshness for each in self._explainer.survey.by_definition.get(name, ())
        }
        if CURRENT in freshnesses:
            return "not measured for this form of call"
        return f"the evidence is {max(freshnesses)}" if freshnesses else "never measured"


class _Prices:
    """The baseline's times on one GPU: the one asked for, or else the one last measured on."""

    def __init__(self, records: list[Classified], gpu_model: str) -> None:
        timed = [each.evidence for each in records if each.evidence and each.evidence.device]
        timed.sort(key=lambda each: (each.gpu == gpu_model, each.sweep))
        self.gpu_model = timed[-1].gpu if timed else gpu_model
        self._sizes: dict[tuple[str, Form], dict[tuple[int, int], Evidence]] = defaultdict(dict)
        for each in timed:
            if each.gpu == self.gpu_model and min(each.rows, each.length) > 0:
                self._sizes[index.key(each.gpu, each.op), each.form][each.rows, each.length] = each

    def nearest(self, call: Call) -> Evidence | None:
        def distances(size: tuple[int, int]) -> list[float]:
            pairs = zip(size, call.size[:2], strict=True)
            return sorted((abs(math.log2(a / max(b, 1))) for a, b in pairs), reverse=True)

        sizes = self._sizes[index.key(self.gpu_model, call.op.constants), call.form]
        size = min(sizes, key=distances, default=None)
        return sizes[size] if size and distances(size)[0] <= math.log2(FARTHEST) else None
