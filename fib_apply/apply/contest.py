"""Which of a definition's solutions the evidence allows at given axes, on one GPU model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fib_apply import builders, settings
from fib_apply.apply.config import ApplyConfig
from fib_apply.data import Definition, Solution
from fib_apply.data.runnable import is_index
from fib_apply.dispatch import ranges
from fib_apply.dispatch.evidence import REFERENCE, Evidence, Finding, definition_digest
from fib_apply.dispatch.route import switched_off
from fib_apply.dispatch.shelf import Shelf
from fib_apply.dispatch.table import why_stale

Point = tuple[int, ...]
# The benchmark drops the pages that a call does not use, so their number says nothing.
_UNMEASURED_AXES = ("num_pages",)


@dataclass(eq=False)
class Entrant:
    solution: Solution
    digest: str
    op: Mapping[str, Any]
    measured: dict[Point, list[Evidence]]
    left_out: str  # why the settings bar it, if they do

    @property
    def everything(self) -> list[Evidence]:
        return [each for cell in self.measured.values() for each in cell]

    def build(self, definition: Definition) -> builders.Function:
        fields = {**definition.model_dump(), "fib_apply": {"op": self.op}}
        overwritten = {name for each in self.everything for name in each.overwrites}
        return builders.copying(builders.build(self.solution, fields), fields, overwritten)

    def support(self, point: Point, up_to: bool) -> ranges.Support | None:
        """The nearest measurements on each side, or with `up_to` all the smaller ones too."""
        if point in self.measured and not up_to:
            return ranges.Support(self.measured[point], False)
        below = [each for each in self.measured if _within(each, point)]
        above = [each for each in self.measured if _within(point, each)]
        # Having failed anywhere, it is trusted only exactly where it passed.
        if not (below and above and all(each.device for each in self.everything)):
            return None
        points = {*(below if up_to else [max(below, key=_volume)]), min(above, key=_volume)}
        return ranges.Support([each for at in points for each in self.measured[at]], up_to)


class Contest:
    def __init__(
        self, definition: Definition, shelf: Shelf, gpu_model: str, config: ApplyConfig
    ) -> None:
        self._config = config
        self.axes = [axis for axis in definition.var_axes if axis not in _UNMEASURED_AXES]
        # A graph may be replayed with other indices, and so with any smaller problem.
        self._indexed = any(is_index(name, spec) for name, spec in definition.inputs.items())
        digest, by_solution = definition_digest(definition), defaultdict(list)
        for finding in shelf.findings(gpu_model, definition.name):
            if finding.evidence.definition == digest:
                by_solution[finding.solution].append(finding)
        self.entrants = []
        self.barred: dict[str, str] = {}  # why each other measured solution is no entrant
        for name, findings in by_solution.items():
            solution = shelf.solution(name)
            digest = solution.digest if solution else ""
            unchanged = [each for each in findings if each.evidence.digest == digest]
            if solution and (current := _latest(unchanged)):
                op, measured = current[0].evidence.op, self._by_point(current)
                left_out = settings.why_left_out(definition.name, name)
                self.entrants.append(Entrant(solution, digest, op, measured, left_out))
            else:
                stale = why_stale((unchanged or findings)[0].evidence.digest, digest)
                self.barred[name] = stale or ranges.FAILED.objection

    def weigh(
        self, axes: Mapping[str, int], captured: bool, margin: float
    ) -> dict[Entrant, ranges.Verdict]:
        point = tuple(axes[axis] for axis in self.axes)
        verdicts = {}
        for each in self.entrants:
            if each.left_out:
                verdicts[each] = ranges.Verdict(objection=each.left_out)
            elif not (support := each.support(point, captured and self._indexed)):
                verdicts[each] = ranges.UNMEASURED
            elif each.digest in switched_off:
                verdicts[each] = ranges.SWITCHED_OFF
            else:
                verdicts[each] = ranges.judge(support, captured, margin)
        return verdicts

    def choose(self, axes: Mapping[str, int], captured: bool, margin: float) -> Entrant | None:
        verdicts = self.weigh(axes, captured, margin)
        covered = any(v != ranges.UNMEASURED for each, v in verdicts.items() if not each.left_out)
        if covered or self._config.on_miss_policy != "use_def_best":
            return ranges.fastest(verdicts)
        for entrant in self.winners(margin):
            if all(
                each.device and (each.capturable or not captured) for each in entrant.everything
            ):
                return entrant
        return None

    def winners(self, margin: float) -> list[Entrant]:
        """Those that win the most measured sizes come first."""
        results = (
            (point, entrant, each)
            for entrant in self.entrants
            if not entrant.left_out
            for point, cell in entrant.measured.items()
            for each in cell
        )
        return [each for each in ranges.winners(results, margin) if each.digest not in switched_off]

    def _by_point(self, findings: Sequence[Finding]) -> dict[Point, list[Evidence]]:
        measured = defaultdict(list)
        for _, evidence, trace in findings:
            axes = trace["workload"]["axes"]
            if not self._config.admits(trace["evaluation"].get("correctness")):
                evidence.device = evidence.host = None
            if all(axis in axes for axis in self.axes):
                measured[tuple(axes[axis] for axis in self.axes)].append(evidence)
        return dict(measured)


def _latest(findings: Iterable[Finding]) -> list[Finding]:
    """For each workload and form. A failure through an adapter voids all that came before it."""
    latest: dict[tuple[Any, ...], Finding] = {}
    failed_in = ""
    for finding in sorted(findings, key=lambda each: each.evidence.sweep):
        evidence = finding.evidence
        latest[evidence.form, finding.trace["workload"]["uuid"]] = finding
        if evidence.form != REFERENCE and not evidence.device:
            failed_in = evidence.sweep
    return [finding for finding in latest.values() if finding.evidence.sweep > failed_in]


def _within(smaller: Point, larger: Point) -> bool:
    return all(map(int.__le__, smaller, larger))


def _volume(point: Point) -> int:
    return math.prod(size + 1 for size in point)
