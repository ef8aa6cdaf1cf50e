"""A job's measurements as traces, those that it need not repeat, and their summary."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple

from fib_apply import hardware, settings
from fib_apply.bench.checks.judging import Errors, Mismatch
from fib_apply.bench.harness import failure_log
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.bench.scheduling.messages import Outcome
from fib_apply.builders import BuildError, WrongDtype, WrongShape
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import (
    Correctness,
    Environment,
    Evaluation,
    EvaluationStatus,
    Performance,
    Trace,
    Workload,
)
from fib_apply.evidence import ranges, table
from fib_apply.evidence import records as evidence_rules
from fib_apply.evidence.currency import Machine
from fib_apply.evidence.definitions import stated_op
from fib_apply.evidence.records import REFERENCE, Clock, Evidence

PASSED = EvaluationStatus.PASSED
_STATUSES = {
    Mismatch: EvaluationStatus.INCORRECT_NUMERICAL,
    WrongShape: EvaluationStatus.INCORRECT_SHAPE,
    WrongDtype: EvaluationStatus.INCORRECT_DTYPE,
    BuildError: EvaluationStatus.COMPILE_ERROR,
}


def status_of(error: BaseException, otherwise: EvaluationStatus) -> EvaluationStatus:
    return _STATUSES.get(type(error), otherwise)  # type: ignore[arg-type]


class _Result(NamedTuple):
    workload: Hashable  # its `_key`
    config: Hashable
    passed: bool
    evaluation: Evaluation
    evidence: Evidence


class Recorder:
    def __init__(self, job: Job | ReferenceJob, tolerances: Mapping[str, float]) -> None:
        self.job, self.form = job, job.form
        self.gpu = hardware.identify(hardware.default_index())
        self.sweep = datetime.now(timezone.utc).isoformat()
        self._standalone = isinstance(job, ReferenceJob)
        self._libs = evidence_rules.versions_for(job.form, evidence_rules.installed_versions())
        self._constants, self._tolerances = job.constants, {**tolerances}
        self._definition = evidence_rules.definition_digest(job.definition) if _names(job) else ""
        self._entries: list[_Result] = []

    def recall(self, history: Iterable[Trace], digest: str) -> None:
        """Go on from the current evidence among `history`. Ranges need it to be of one sweep."""
        entries = [e for e in map(_entry, history) if e and self._is_current(e, digest)]
        entries.sort(key=lambda entry: entry.evidence.sweep)
        if self._standalone:
            self._entries = [*{entry.workload: entry for entry in entries}.values()]
        elif entries:
            self.sweep = entries[-1].evidence.sweep
            self._entries = [entry for entry in entries if entry.evidence.sweep == self.sweep]

    def has(self, point: Point) -> bool:
        valid = self._entries if self._standalone else self._valid()
        return _key(point.workload) in (entry.workload for entry in valid)

    def points_of(self, candidate: Candidate) -> set[int]:
        """The numbers of those at which it has been measured."""
        keys = {e.workload for e in self._entries if e.evidence.config == candidate.config}
        return {n for n, point in enumerate(self.job.points) if _key(point.workload) in keys}

    def has_failed(self, candidate: Candidate) -> bool:
        return any(not e.passed and e.evidence.config == candidate.config for e in self._entries)

    def blame(
        self, candidate: Candidate, point: Point, status: EvaluationStatus, log: str = ""
    ) -> Trace:
        """For the driver to store if this process dies. Unlike the others, it is not counted."""
        return self._trace(candidate, point, status, {}, log=log)

    def passed(
        self,
        candidate: Candidate,
        point: Point,
        errors: Errors,
        device: Clock,
        host: Clock,
        reference_ms: float,
        facts: Mapping[str, Any],
        log: str = "",
    ) -> Trace:
        measured = {"device": device, "host": host, **facts}
        latency_ms = device.ours / 1e3
        performance = Performance(
            latency_ms=_short(latency_ms),
            reference_latency_ms=_short(reference_ms),
            speedup_factor=_short(reference_ms / latency_ms),
        )
        blocks = {"log": log, "correctness": _correctness(errors), "performance": performance}
        return self._counted(self._trace(candidate, point, PASSED, measured, **blocks))

    def failed(
        self, candidate: Candidate, point: Point, errors: Errors, status: EvaluationStatus, log: str
    ) -> Trace:
        numerical = status is EvaluationStatus.INCORRECT_NUMERICAL
        blocks = {"log": log, "correctness": _correctness(errors) if numerical else None}
        return self._counted(self._trace(candidate, point, status, {}, **blocks))

    def outcome(self, remark: str) -> Outcome:
        """Counts the sizes at which apply would now substitute this solution."""
        points = {_key(point.workload): point for point in self.job.points}
        valid = self._valid()
        by_point = defaultdict(list)
        for entry in valid:
            if entry.workload in points:
                by_point[entry.workload].append(entry.evidence)
        failures = [entry.evaluation for entry in self._entries if not entry.passed]
        if failures and not remark:
            remark = f"{failures[0].status.value}: {failure_log.shortened(failures[0].log)}"
        if not (remark or self._standalone) and any(e.evidence.loosened for e in valid):
            remark = "passes only by the tolerances given, so it serves no adapted call"
        wins = self._wins([points[key] for key in by_point], valid)

        def ratios(clock: str) -> list[float]:
            return [max(getattr(e, clock).ratio for e in found) for found in by_point.values()]

        measured = *wins, ratios("device"), ratios("host")
        return Outcome(len(by_point), *measured, remark, failures=len(failures))

    def _counted(self, trace: Trace) -> Trace:
        entry = _entry(trace)
        assert entry is not None
        self._entries.append(entry)
        return trace

    def _wins(self, points: Collection[Point], valid: list[_Result]) -> tuple[int, int]:
        """In eager mode, and under capture."""
        margin = settings.min_speedup()
        by_config = defaultdict(list)
        for entry in valid:
            by_config[entry.config].append(entry.evidence)
        sweep = [
            (Candidate("", found[0].digest, found[0].config), ranges.Curve(found))
            for found in by_config.values()
            if not any(each.loosened for each in found)
        ]
        capacity = max(point.capacity for point in self.job.points)
        own = {entry.workload: entry.evidence for entry in valid}

        def wins(point: Point, captured: bool) -> bool:
            if self._standalone:
                support = ranges.Support([own[_key(point.workload)]], False)
                return ranges.speedup(support, captured, margin) is not None
            size = self.job.size(point)._replace(capacity=capacity)
            return bool(table.best([sweep], size, captured, margin))

        return sum(wins(each, False) for each in points), sum(wins(each, True) for each in points)

    def _valid(self) -> list[_Result]:
        """The passes that no failure voids."""
        void = set() if self._standalone else {e.config for e in self._entries if not e.passed}
        return [entry for entry in self._entries if entry.passed and entry.config not in void]

    def _is_current(self, entry: _Result, digest: str) -> bool:
        evidence, status = entry.evidence, entry.evaluation.status
        if (evidence.op, evidence.form, evidence.digest) != (self._constants, self.form, digest):
            return False
        machine = Machine(self.gpu.model, self._libs)
        if machine.why_stale(self.job.label.solution, evidence, entry.evaluation.environment.libs):
            return False
        if evidence.tolerances == self._tolerances:
            return True
        # Under other tolerances, only a verdict that cannot depend on them stands.
        if entry.passed:
            return not (self._tolerances or evidence.loosened)
        return status is not EvaluationStatus.INCORRECT_NUMERICAL

    def _trace(
        self,
        candidate: Candidate,
        point: Point,
        status: EvaluationStatus,
        measured: Mapping[str, Any],
        **blocks: Any,
    ) -> Trace:
        size = self.job.size(point)
        evidence = Evidence(
            op=self._constants,
            form=self.form,
            gpu=self.gpu.model,
            digest=candidate.digest,
            config={**candidate.config},
            sweep=self.sweep,
            rows=size.rows,
            length=size.length,
            longest=max(point.case.lengths, default=1),
            tolerances=self._tolerances,
            checks=evidence_rules.CHECKS,
            **{"definition": self._definition, **measured},
        )
        evaluation = Evaluation(
            status=status,
            environment=Environment(hardware=self.gpu.name, libs=self._libs),
            timestamp=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            fib_apply={"version": 1, **evidence.model_dump(mode="json", exclude_defaults=True)},
            **blocks,
        )
        # The evidence holds all that our addition to the workload would repeat.
        workload = point.workload.model_copy(update={"fib_apply": None})
        name = self.job.definition.name
        return Trace(
            definition=name, workload=workload, solution=candidate.name, evaluation=evaluation
        )


def _names(job: Job | ReferenceJob) -> bool:
    """Whether its evidence must name the definition, for `apply` to know that it holds."""
    if isinstance(job, ReferenceJob) or job.solution or job.form == REFERENCE:
        return True
    return job.agrees and stated_op(job.definition) != job.op


def _entry(trace: Trace) -> _Result | None:
    """None for an imported trace, or one that a later version wrote."""
    if (evaluation := trace.evaluation) is None:
        return None
    try:
        evidence = Evidence.model_validate(evaluation.fib_apply)
    except ValueError:
        return None
    if (passed := evaluation.status is PASSED) and not (evidence.device and evidence.host):
        return None
    config = frozenset(evidence.config.items())
    return _Result(_key(trace.workload), config, passed, evaluation, evidence)


def _key(workload: Workload) -> Hashable:
    return workload.uuid, frozenset(workload.axes.items())


def _correctness(errors: Errors) -> Correctness:
    return Correctness(
        max_absolute_error=_short(errors.absolute), max_relative_error=_short(errors.relative)
    )


def _short(value: float) -> float:
    return float(f"{value:.4g}")
