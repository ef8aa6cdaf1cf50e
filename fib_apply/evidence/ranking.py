"""Which of a definition's solutions the evidence allows at given axes, on one GPU model."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fib_apply import builders, ops, settings
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition
from fib_apply.data.runnable import is_index
from fib_apply.evidence import kernel_entries as kernels
from fib_apply.evidence import ranges
from fib_apply.evidence.config import ApplyConfig
from fib_apply.evidence.currency import Finding, why_changed
from fib_apply.evidence.entry import Entry, axes_of, by_point
from fib_apply.evidence.failures import solution_names, switched_off
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import (
    REFERENCE,
    UNREADABLE,
    Evidence,
    definition_digest,
    is_shipped,
    tuned_in,
)
from fib_apply.evidence.table import SUPERSEDED
from fib_apply.ops.base import Op

Barred = frozenset[str]  # the digests of those that failed a live check against the fallback


@dataclass(eq=False)
class Own(Entry):
    """A solution of the dataset's."""

    op: Mapping[str, Any]

    def build(self, definition: Definition, inputs: Sequence[Any], wait: bool) -> builders.Function:
        self.candidate.require_reach(inputs)
        fields = {**definition.model_dump(), "fib_apply": {"op": self.op}}
        overwritten = {name for each in self.everything for name in each.overwrites}
        function = self.candidate.function(fields, wait)
        return builders.copying(function, fields, overwritten)

    def known_op(self) -> Op | None:
        with contextlib.suppress(*UNREADABLE):
            return ops.from_constants(self.op)
        return None


class Ranking:
    def __init__(
        self,
        definition: Definition,
        reader: EvidenceReader,
        gpu_model: str,
        config: ApplyConfig,
        shipped: EvidenceReader | None = None,
    ) -> None:
        self._config, self.axes = config, axes_of(definition)
        # A graph may be replayed with other indices, and so with any smaller problem.
        self._indexed = any(is_index(name, spec) for name, spec in definition.inputs.items())
        digest, by_solution = definition_digest(definition), defaultdict(list)
        found = reader.findings(gpu_model, definition.name)
        for finding in found:
            if finding.evidence.definition == digest and not is_shipped(finding.solution):
                by_solution[finding.solution].append(finding)
        # `barred` says why each other measured solution is no entry.
        self.entries, self.barred = kernels.entries(definition, found, shipped, gpu_model, config)
        for name, findings in by_solution.items():
            solution = reader.solution(name)
            digest = solution.digest if solution else ""
            unchanged = [each for each in findings if each.evidence.digest == digest]
            if solution and (current := _latest(unchanged)):
                op, measured = current[0].evidence.op, by_point(current, self.axes, config)
                left_out = settings.why_left_out(definition.name, name)
                small = any(each.evidence.small_caches for each in current)
                tuned = tuned_in(each.evidence for each in unchanged)
                candidate = Candidate(name, digest, {}, solution, small_caches=small, tuned=tuned)
                self.entries.append(Own(candidate, measured, left_out, op))
            else:
                stale = why_changed((unchanged or findings)[0].evidence.digest, digest)
                self.barred[name] = stale or ranges.FAILED.objection
        for entry in self.entries:
            name = solution_names[entry.candidate.digest] = entry.candidate.name
            entry.left_out = reader.bans.objection(name) or entry.left_out
        points = [point for each in self.entries for point in each.measured]
        self._marks = [sorted({point[n] for point in points}) for n in range(len(self.axes))]
        self._choices: dict[Hashable, Entry | None] = {}

    def weigh(
        self, axes: Mapping[str, int], captured: bool, margin: float, barred: Barred = frozenset()
    ) -> dict[Entry, ranges.Verdict]:
        point = tuple(axes[axis] for axis in self.axes)
        verdicts = {}
        deciding: dict[str, list[Evidence]] = defaultdict(list)
        for each in self.entries:
            name, digest = each.candidate.name, each.candidate.digest
            if each.left_out:
                verdicts[each] = ranges.Verdict(objection=each.left_out)
            elif not (support := each.support(point, captured and self._indexed)):
                verdicts[each] = ranges.UNMEASURED
            elif any(_supersedes(other, support.evidence[0]) for other in deciding[name]):
                verdicts[each] = SUPERSEDED
            elif digest in switched_off:
                verdicts[each] = ranges.SWITCHED_OFF
            elif digest in barred:
                verdicts[each] = ranges.DIFFERED
            else:
                deciding[name].append(support.evidence[0])
                verdicts[each] = ranges.judge(support, captured, margin)
        return verdicts

    def choose(
        self, axes: Mapping[str, int], captured: bool, margin: float, barred: Barred = frozenset()
    ) -> Entry | None:
        """Sizes between the same measured ones share an answer, as each decode step is new."""
        cell = (
            bisect.bisect_left(marks, axes[axis]) + bisect.bisect_right(marks, axes[axis])
            for axis, marks in zip(self.axes, self._marks, strict=True)
        )
        key = (*cell, captured, margin, barred, len(switched_off))
        if key not in self._choices:
            self._choices[key] = self._choose(axes, captured, margin, barred)
        return self._choices[key]

    def _choose(
        self, axes: Mapping[str, int], captured: bool, margin: float, barred: Barred
    ) -> Entry | None:
        verdicts = self.weigh(axes, captured, margin, barred)
        covered = any(v != ranges.UNMEASURED for each, v in verdicts.items() if not each.left_out)
        if covered or self._config.on_miss_policy != "use_def_best":
            return ranges.fastest(verdicts)
        for entry in self.winners(margin):
            if entry.candidate.digest not in barred and all(
                each.device and (each.capturable or not captured) for each in entry.everything
            ):
                return entry
        return None

    def winners(self, margin: float) -> list[Entry]:
        """Those that win the most measured sizes come first."""
        results = (
            (point, entry, each)
            for entry in self.entries
            if not entry.left_out
            for point, cell in entry.measured.items()
            for each in cell
        )
        found = ranges.winners(results, margin)
        return [each for each in found if each.candidate.digest not in switched_off]


def _supersedes(earlier: Evidence, later: Evidence) -> bool:
    """In the entries' order. A sweep against the reference measured `apply`'s very calls."""
    return earlier.sweep != later.sweep and earlier.form in (REFERENCE, later.form)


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
