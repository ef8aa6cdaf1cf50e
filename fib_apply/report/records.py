"""A dataset's results, each with its freshness and the figures that reports show of it."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable
from datetime import datetime, timezone
from typing import NamedTuple

import pydantic

from fib_apply.data import Evaluation, Trace, TraceSet
from fib_apply.evidence.currency import Classifier, Machine
from fib_apply.evidence.records import Evidence

WorkloadKey = tuple[str, frozenset[tuple[str, int]]]
_DATE = pydantic.TypeAdapter(datetime)


class Classified(NamedTuple):
    trace: Trace
    freshness: str
    evidence: Evidence | None

    @property
    def solution(self) -> str:
        return self.trace.solution or ""

    @property
    def evaluation(self) -> Evaluation:
        """A record has one if it has evidence, or is on a leaderboard."""
        assert self.trace.evaluation
        return self.trace.evaluation

    @property
    def workload_key(self) -> WorkloadKey:
        """Other programs' datasets give one uuid to several sizes."""
        return self.trace.workload.uuid, frozenset(self.trace.workload.axes.items())

    @property
    def key(self) -> Hashable:
        """Not the line itself: a copy may be spelled otherwise, and keep its blobs elsewhere."""
        trace, _, ours = self
        subject = trace.definition, trace.solution, self.workload_key
        if (evaluation := trace.evaluation) is None:
            return subject
        timings, environment = evaluation.performance, evaluation.environment
        return (
            subject,
            (evaluation.timestamp, evaluation.status, environment.hardware),
            frozenset(environment.libs.items()),
            timings and (timings.latency_ms, timings.speedup_factor),
            ours and (ours.gpu, ours.sweep, ours.digest, ours.form, frozenset(ours.config.items())),
            ours and repr(sorted(ours.op.items())),
        )

    @property
    def date(self) -> datetime | None:
        """None if it cannot be read. One without a zone is taken as UTC."""
        try:
            date = _DATE.validate_python(self.evaluation.timestamp)
            return date.replace(tzinfo=date.tzinfo or timezone.utc).astimezone(timezone.utc)
        except (ValueError, OverflowError):
            return None

    @property
    def microseconds(self) -> tuple[float | None, float | None]:
        """The solution's GPU time and its baseline's, where they were measured."""
        if not (timings := self.evaluation.performance):
            return None, None
        if self.evidence and self.evidence.device:
            return self.evidence.device.ours, self.evidence.device.stock
        return timings.latency_ms * 1e3 or None, timings.reference_latency_ms * 1e3 or None

    @property
    def speedup(self) -> float:
        """Against the definition's reference. 0 if it was not measured."""
        timings = self.evaluation.performance
        return timings.speedup_factor if timings else 0

    @property
    def loses(self) -> bool:
        """To the baseline, on GPU time, beyond the noise if that was measured."""
        clock = self.evidence and self.evidence.device
        return clock.loses if clock else 0 < self.speedup < 1

    def replaces(self, old: "Classified") -> bool:
        """`old` is of the same solution and workload, and on an earlier line."""
        if self.evidence and old.evidence:  # one sweep may try several configurations
            return (self.evidence.sweep, self.speedup) > (old.evidence.sweep, old.speedup)
        now, then = self.date, old.date
        return not (now and then and now < then)  # where the dates do not tell, the later line


def records_of(dataset: TraceSet, machine: Machine | None = None) -> list[Classified]:
    """Without the copies of a result, of which the first is kept."""
    classifier = Classifier(dataset, machine)
    found: dict[Hashable, Classified] = {}
    for trace in itertools.chain(*dataset.traces.values()):
        record = Classified(trace, *classifier.classify(trace))
        found.setdefault(record.key, record)
    return list(found.values())


def freshness_counts(records: Iterable[Classified]) -> dict[str, int]:
    return dict(Counter(record.freshness for record in records).most_common())
