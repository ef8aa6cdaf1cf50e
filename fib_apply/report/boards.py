"""Leaderboards: the results that may be compared with one another, in order."""

import bisect
import functools
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from fib_apply.evidence.currency import CURRENT, IMPORTED, version_key
from fib_apply.evidence.failures import Bans
from fib_apply.evidence.migration import identity
from fib_apply.evidence.records import REFERENCE, baseline_of
from fib_apply.report.explanation import call_in_words
from fib_apply.report.records import Classified, WorkloadKey
from fib_apply.report.text import versions_in_words


class Scope(NamedTuple):
    """Results are compared only within one. Imported ones are not told apart by the last four."""

    definition: str
    freshness: str
    hardware: str
    model: str = ""
    call: str = ""
    op: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()


class Spread(NamedTuple):
    mean: float
    least: float
    greatest: float


class Placing:
    """How one solution did, by the result that stands for it on each workload."""

    def __init__(self, records: list[Classified], bans: Bans) -> None:
        """`records` are in the order of the dataset's lines."""
        self.solution = records[0].solution
        self.banned = bool(bans.objection(self.solution))
        self.latest: dict[WorkloadKey, Classified] = {}
        for record in records:
            old = self.latest.get(record.workload_key)
            if old is None or record.replaces(old):
                self.latest[record.workload_key] = record
        latest = self.latest.values()
        self.measured = len(latest)
        self.passed = sum(each.trace.is_successful() for each in latest)
        self.losses = sum(each.loses for each in latest)
        self.speedups = [each.speedup for each in latest if each.speedup]
        self.evidence = [each.evidence for each in latest if each.evidence]
        self.loosened = any(each.loosened for each in self.evidence)
        # From the clocks that the chart draws, where there are any.
        on_device = [each.device.ratio for each in self.evidence if each.device]
        self.device = spread_of(on_device or self.speedups)
        self.host = spread_of([each.host.ratio for each in self.evidence if each.host])
        self.rank: int | None = None  # given by its board, unless it passes nowhere

    def merit(self) -> tuple[bool, bool, float]:
        return self.passed == self.measured, self.passed > 0, self.device.mean if self.device else 0


class Board:
    def __init__(
        self, scope: Scope, records: list[Classified], siblings: list[Scope], bans: Bans
    ) -> None:
        """`siblings` are the scopes of its definition, in order."""
        self.scope, self.records = scope, records
        self.id, self.distinction = _id(scope, siblings), _distinction(scope, siblings)
        first = records[0].evidence
        self.constants = first.op if first else {}
        self.baseline = baseline_of(first.form if first else REFERENCE)
        by_solution = defaultdict(list)
        for record in records:
            by_solution[record.solution].append(record)
        self._placings = {name: Placing(own, bans) for name, own in by_solution.items()}
        self.entries = sorted(self._placings.values(), key=Placing.merit, reverse=True)
        self.ranked = sum(bool(entry.passed) for entry in self.entries)
        self._times: dict[WorkloadKey, list[float]] = defaultdict(list)
        for rank, entry in enumerate(self.entries, 1):
            entry.rank = rank if entry.passed else None
            for key, record in entry.latest.items():
                if time := record.microseconds[0]:
                    bisect.insort(self._times[key], time)

    @property
    def versions(self) -> list[str]:
        """Imported results may have been measured with several sets."""
        if self.scope.versions:
            return [", ".join(self.scope.versions)]
        return versions_of(self.records)

    def latest(self, record: Classified) -> Classified:
        """The result that stands for the same solution on the same workload."""
        return self._placings[record.solution].latest[record.workload_key]

    def place(self, record: Classified) -> tuple[int, int]:
        """A result's rank among the solutions that passed on its workload, and their number."""
        if not (time := record.microseconds[0]):
            return 0, 0
        times, own = self._times[record.workload_key], self.latest(record).microseconds[0]
        ahead = bisect.bisect_left(times, time) - bool(own and own < time)
        return ahead + 1, len(times) + (not own)

    def fastest_on(self, entry: Placing) -> int:
        """The workloads on which neither another solution nor the baseline is faster."""
        count = 0
        for key, record in entry.latest.items():
            own, baseline = record.microseconds
            if own and own == min(self._times[key][0], baseline or own):
                count += 1
        return count


def boards_of(records: Iterable[Classified], bans: Bans) -> list[Board]:
    """Current evidence is first and imported last. Within each, they go by definition."""
    groups: dict[Scope, list[Classified]] = defaultdict(list)
    for record in records:
        if record.trace.evaluation and record.trace.solution:
            groups[_scope(record)].append(record)
    order = sorted(
        groups, key=lambda a: (a.freshness != CURRENT, a.freshness == IMPORTED, a.definition, a)
    )
    siblings = defaultdict(list)
    for scope in order:
        siblings[scope.definition].append(scope)
    return [Board(scope, groups[scope], siblings[scope.definition], bans) for scope in order]


def spread_of(ratios: Sequence[float]) -> Spread | None:
    return Spread(geometric_mean(ratios), min(ratios), max(ratios)) if ratios else None


def versions_of(records: Iterable[Classified]) -> list[str]:
    return sorted({versions_in_words(each.evaluation.environment.libs) for each in records} - {""})


def _scope(record: Classified) -> Scope:
    trace, freshness, ours = record
    environment = record.evaluation.environment
    if ours is None:
        return Scope(trace.definition, freshness, environment.hardware)
    op = tuple(f"{name}={value}" for name, value in sorted(identity(ours.op).items()))
    versions = _versions(*environment.libs.items())
    where = environment.hardware, ours.gpu
    return Scope(trace.definition, freshness, *where, call_in_words(ours.form), op, versions)


@functools.cache  # a large dataset has few sets of them
def _versions(*libs: tuple[str, str]) -> tuple[str, ...]:
    return tuple(map(" ".join, sorted(version_key(dict(libs)).items())))


def _id(scope: Scope, siblings: list[Scope]) -> str:
    """For links, so it rests on what was measured, and not on which other boards there are.

    Freshness depends on who makes the report, and when. It counts only where nothing else tells
    two boards apart, as after a solution was edited and measured again.
    """
    first = next(each for each in siblings if each[2:] == scope[2:])
    facts = scope._replace(freshness="") if scope == first else scope
    gpu = "-".join(re.findall(r"[a-z0-9]+", scope.hardware.lower()))[:40] or "gpu"
    return f"{gpu}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]}"


def _distinction(scope: Scope, siblings: list[Scope]) -> str:
    """What tells it from the boards with the same GPU's name, call and freshness."""
    shared = set.intersection(
        *(
            {each.model, *each.op, *each.versions}
            for each in siblings
            if (each[:3], each.call) == (scope[:3], scope.call)
        )
    )
    return ", ".join(x for x in (scope.model, *scope.op, *scope.versions) if x not in shared)
