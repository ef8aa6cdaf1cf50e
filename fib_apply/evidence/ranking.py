"""Which of a definition's solutions the evidence allows at given axes, on one GPU model."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from fib_apply import settings
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition
from fib_apply.evidence import ranges, sweeps, table
from fib_apply.evidence.config import ApplyConfig
from fib_apply.evidence.currency import Finding, digest_of, why_changed
from fib_apply.evidence.definitions import known_op, stated_op
from fib_apply.evidence.entry import Entry, axes_of
from fib_apply.evidence.failures import solution_names, switched_off
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import REFERENCE, definition_digest, is_shipped, tuned_in
from fib_apply.ops.base import Op

Barred = frozenset[str]  # the digests of those that failed a live check against the fallback


class Ranking:
    def __init__(
        self,
        definition: Definition,
        reader: EvidenceReader,
        gpu_model: str,
        config: ApplyConfig,
        shipped: EvidenceReader | None = None,
    ) -> None:
        self._definition, self._config, self.axes = definition, config, axes_of(definition)
        self.entries: list[Entry] = []
        self.barred: dict[str, str] = {}  # why each other measured solution is no entry
        found, digest = reader.findings(gpu_model, definition.name), definition_digest(definition)
        of_this_maths = [each for each in found if each.evidence.definition == digest]
        # Somebody else's definition is the op that `run` found its reference to agree with.
        measured_ops = (known_op(x.evidence.op) for x in of_this_maths if is_shipped(x.solution))
        if op := stated_op(definition) or next(filter(None, measured_ops), None):
            ours = shipped.findings(gpu_model, op.name) if shipped else []
            self._enter_kernels(op, sweeps.newest_first(found) + sweeps.newest_first(ours))
        self._enter_solutions(reader, of_this_maths)
        for entry in self.entries:
            name = solution_names[entry.candidate.digest] = entry.candidate.name
            withheld = table.withheld(op) if op and is_shipped(name) else ""
            objection = reader.bans.objection(name) or withheld
            entry.left_out = objection or settings.why_left_out(definition.name, name)
        points = [point for each in self.entries for point in each.measured]
        self._marks = [sorted({point[n] for point in points}) for n in range(len(self.axes))]
        self._choices: dict[Hashable, Entry | None] = {}

    def _enter_kernels(self, op: Op, findings: Sequence[Finding]) -> None:
        """Sweeps against the reference come first."""
        wanted = (x for x in findings if is_shipped(x.solution) and x.evidence.op == op.constants)
        for found, changed, failed in sweeps.series_of(wanted, self._config, digest_of):
            name, first, _ = found[0]
            candidate = Candidate(name, first.digest, first.config)
            if changed or failed:
                self.barred[name] = changed or ranges.FAILED.objection
            elif (entry := Entry(self._definition, candidate, found)).measured:
                self.entries.append(entry)
        self.entries.sort(key=lambda each: each.first.form != REFERENCE)
        for entry in self.entries:
            self.barred.pop(entry.candidate.name, None)

    def _enter_solutions(self, reader: EvidenceReader, findings: Sequence[Finding]) -> None:
        by_name = defaultdict(list)
        for each in findings:
            if not is_shipped(each.solution):
                by_name[each.solution].append(each)
        for name, found in by_name.items():
            solution = reader.solution(name)
            digest = solution.digest if solution else ""
            unchanged = [each for each in found if each.evidence.digest == digest]
            if solution and (current := sweeps.latest_by_workload(unchanged)):
                sweeps.hold_to_limits(current, self._config)
                small = any(each.evidence.small_caches for each in current)
                tuned = tuned_in(each.evidence for each in unchanged)
                candidate = Candidate(name, digest, {}, solution, small_caches=small, tuned=tuned)
                self.entries.append(Entry(self._definition, candidate, current))
            else:
                changed = why_changed((unchanged or found)[0].evidence.digest, digest)
                self.barred[name] = changed or ranges.FAILED.objection

    def weigh(
        self, axes: Mapping[str, int], captured: bool, margin: float, barred: Barred = frozenset()
    ) -> dict[Entry, ranges.Verdict]:
        point = tuple(axes[axis] for axis in self.axes)
        candidates = (
            (each.candidate, sweeps.Source(each.first.sweep, each.first.form), each.support)
            for each in self.entries
            if not each.left_out
        )
        weighed, verdicts = sweeps.weigh(candidates, point, captured, margin), {}
        for each in self.entries:
            if each.left_out:
                verdicts[each] = ranges.Verdict(objection=each.left_out)
            elif each.candidate.digest in barred and weighed[each.candidate] != ranges.UNMEASURED:
                verdicts[each] = ranges.DIFFERED
            else:
                verdicts[each] = weighed[each.candidate]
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
