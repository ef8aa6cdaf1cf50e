"""One row for each definition: what serves it, the gain, and the main reason for the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fib_apply.evidence.currency import CURRENT
from fib_apply.evidence.records import REFERENCE
from fib_apply.report.explanation import SILENT, Explainer, Range, Section
from fib_apply.report.records import Classified, freshness_counts


class OverviewRow(NamedTuple):
    name: str
    serving: list[str]  # the solution of the most ranges first
    ratios: list[float]
    rest: str  # the main reason why calls run unchanged
    against_reference: bool  # as the ratios are, and not against a host


class Overview:
    def __init__(self, explainer: Explainer) -> None:
        self._explainer, survey = explainer, explainer.survey
        self._own: dict[str, list[Classified]] = {name: [] for name in survey.dataset.workloads}
        for record in survey.own_records:
            self._own.setdefault(record.trace.definition, []).append(record)
        self.own = [self._row(name) for name in sorted(self._own)]
        self.shipped = [self._row(name) for name in sorted({*survey.by_definition} - {*self._own})]

    def shipped_by_type(self) -> list[OverviewRow]:
        """There are too many for a row each."""
        groups = defaultdict(list)
        for row in self.shipped:
            definition = self._explainer.survey.shipped.definitions.get(row.name)
            groups[definition.op_type if definition else row.name].append(row)
        return [
            OverviewRow(
                f"{op_type} ({len(rows)} shipped)",
                most_common(name for row in rows for name in row.serving),
                [ratio for row in rows for ratio in row.ratios],
                most_common(row.rest for row in rows)[0],
                any(row.against_reference for row in rows),
            )
            for op_type, rows in sorted(groups.items())
        ]

    def _row(self, name: str) -> OverviewRow:
        sections = self.called(name)
        found = [each for section in sections if not section.off for each in section.ranges]
        serving = most_common(each.chosen.partition("#")[0] for each in found if each.chosen)
        reasons = [section.off for section in sections if section.off] or [
            reason for each in found if not each.chosen for reason in _reasons(each)
        ]
        rest = most_common(reasons) or ["sizes not measured" if sections else self._why_none(name)]
        ratios = [ratio for each in found for ratio in each.ratios]
        by_name = bool(ratios) and any(section.form == REFERENCE for section in sections)
        return OverviewRow(name, serving, ratios, rest[0], by_name)

    def called(self, name: str) -> Sequence[Section]:
        """Evidence on an adapted call would serve `apply` too, which few programs then use."""
        sections = self._explainer.sections(name)
        own = (each.evidence for each in self._own.get(name, ()))
        if any(evidence and evidence.form == REFERENCE for evidence in own):
            return sections
        return [each for each in sections if each.form != REFERENCE] or sections

    def _why_none(self, name: str) -> str:
        if self._explainer.libs:  # freshness is this machine's, and the question is about another
            return "no current evidence"
        records = (
            self._own[name] if name in self._own else self._explainer.survey.by_definition[name]
        )
        here = [x for x in records if x.evidence and x.evidence.gpu == self._explainer.gpu_model]
        counts = freshness_counts(each for each in here or records if each.freshness != CURRENT)
        return next(iter(counts), "no current evidence" if records else "never measured")


def most_common(texts: Iterable[str]) -> list[str]:
    return [text for text, _ in Counter(texts).most_common()]


def _reasons(found: Range) -> list[str]:
    """Once each, or a kernel with many configurations would outvote the other ranges."""
    every = (reason for reasons in found.passed_over.values() for reason in reasons)
    return [reason for reason in most_common(every) if reason not in SILENT]
