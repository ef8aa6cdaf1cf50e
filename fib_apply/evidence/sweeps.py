"""How a solution's sweeps bear on each other: a failure voids passes, and the newest decides."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from fib_apply.adapters.base import Form
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence import ranges
from fib_apply.evidence.config import ApplyConfig
from fib_apply.evidence.currency import Finding, why_changed
from fib_apply.evidence.failures import switched_off
from fib_apply.evidence.records import REFERENCE

# Paid by each call whose eager and captured solutions differ. Measured beside an H100.
CAPTURE_CHECK_MICROSECONDS = 0.8
Verdicts = dict[Candidate, ranges.Verdict]


class Series(NamedTuple):
    """What one sweep measured of one configuration of a solution, in one form."""

    findings: list[Finding]
    changed: str  # why its code is not the solution's now, if it is not
    failed: bool  # in this sweep or in a newer one


class Source(NamedTuple):
    """Where a candidate's measurements are from."""

    sweep: Hashable
    form: Form | None = None  # where a solution's sweeps may have several

    def supersedes(self, older: "Source") -> bool:
        """A sweep against the reference measured `apply`'s very calls, so it spans all forms."""
        return self.sweep != older.sweep and self.form in (REFERENCE, older.form)


# A candidate, with the means to find its measurements around a size, captured or not.
Measured = tuple[Candidate, Source, Callable[[Any, bool], ranges.Support | None]]


def newest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda each: each.evidence.sweep, reverse=True)


def series_of(
    findings: Iterable[Finding], limits: ApplyConfig, digest_now: Callable[[str], str | None]
) -> Iterator[Series]:
    """From findings whose newest come first. A failure also voids the older passes."""
    groups = defaultdict(list)
    for each in findings:
        name, evidence, _ = each
        config = orjson.dumps(evidence.config, option=orjson.OPT_SORT_KEYS)
        groups[name, evidence.digest, config, evidence.form, evidence.sweep].append(each)
    failed = set()
    for (name, digest, config, *_), group in groups.items():
        hold_to_limits(group, limits)
        changed = why_changed(digest, digest_now(name))
        if not changed and not all(each.evidence.device for each in group):
            failed.add((digest, config))
        yield Series(group, changed, (digest, config) in failed)


def latest_by_workload(findings: Sequence[Finding]) -> list[Finding]:
    """For a dataset's solution under `apply`, where a trace against the reference stands alone.

    So only a failure through an adapter voids all that came before it.
    """
    latest: dict[Hashable, Finding] = {}
    failed_in = ""
    for finding in sorted(findings, key=lambda each: each.evidence.sweep):
        evidence = finding.evidence
        latest[evidence.form, finding.trace["workload"]["uuid"]] = finding
        if evidence.form != REFERENCE and not evidence.device:
            failed_in = evidence.sweep
    return [finding for finding in latest.values() if finding.evidence.sweep > failed_in]


def hold_to_limits(findings: Iterable[Finding], limits: ApplyConfig) -> None:
    """Evidence whose errors they do not admit becomes a failure."""
    for _, evidence, trace in findings:
        if not limits.admits(trace["evaluation"].get("correctness")):
            evidence.device = evidence.host = None


def weigh(
    candidates: Iterable[Measured],
    size: object,
    captured: bool,
    margin: float,
    under_capture: Candidate | None = None,
) -> Verdicts:
    """From candidates whose newest come first. A solution's first sweep to cover `size` decides."""
    deciding: dict[str, set[Source]] = defaultdict(set)
    verdicts = {}
    for candidate, source, support_at in candidates:
        newer = deciding[candidate.name]
        if source not in newer and any(each.supersedes(source) for each in newer):
            verdicts[candidate] = ranges.SUPERSEDED
        elif support := support_at(size, captured):
            newer.add(source)
            toll = 0.0 if under_capture in (None, candidate) else CAPTURE_CHECK_MICROSECONDS
            verdicts[candidate] = (
                ranges.SWITCHED_OFF
                if candidate.digest in switched_off
                else ranges.judge(support, captured, margin, toll)
            )
        else:
            verdicts[candidate] = ranges.UNMEASURED
    return verdicts
