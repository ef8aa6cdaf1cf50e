"""A sweep's measurements as traces, and their summary."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timezone
from typing import Any

from fib_apply import settings
from fib_apply.bench.checking import Errors, Mismatch
from fib_apply.bench.jobs import Job, Point
from fib_apply.bench.messages import Outcome
from fib_apply.builders import BuildError, WrongDtype, WrongShape
from fib_apply.data import (
    Correctness,
    Environment,
    Evaluation,
    EvaluationStatus,
    Performance,
    Trace,
)
from fib_apply.dispatch import ranges, table
from fib_apply.dispatch.candidate import Candidate
from fib_apply.dispatch.evidence import Clock, Evidence, installed_versions
from fib_apply.hardware import Gpu

_STATUSES = {
    Mismatch: EvaluationStatus.INCORRECT_NUMERICAL,
    WrongShape: EvaluationStatus.INCORRECT_SHAPE,
    WrongDtype: EvaluationStatus.INCORRECT_DTYPE,
    BuildError: EvaluationStatus.COMPILE_ERROR,
}


def status_of(error: BaseException, otherwise: EvaluationStatus) -> EvaluationStatus:
    return _STATUSES.get(type(error), otherwise)  # type: ignore[arg-type]


class Recorder:
    def __init__(self, job: Job, gpu: Gpu, sweep: str) -> None:
        self.job, self.gpu, self.sweep, self.form = job, gpu, sweep, job.form
        self._passed: list[tuple[Candidate, Point, Evidence]] = []

    def passed(
        self,
        candidate: Candidate,
        point: Point,
        errors: Errors,
        device: Clock,
        host: Clock,
        reference_ms: float,
        facts: Mapping[str, bool],
    ) -> Trace:
        evidence = self._evidence(candidate, point, device=device, host=host, **facts)
        self._passed.append((candidate, point, evidence))
        latency_ms = device.ours / 1e3
        performance = Performance(
            latency_ms=_short(latency_ms),
            reference_latency_ms=_short(reference_ms),
            speedup_factor=_short(reference_ms / latency_ms),
        )
        blocks = {"correctness": _correctness(errors), "performance": performance}
        return self._trace(candidate, point, EvaluationStatus.PASSED, evidence, **blocks)

    def failed(
        self, candidate: Candidate, point: Point, errors: Errors, status: EvaluationStatus, log: str
    ) -> Trace:
        numerical = status is EvaluationStatus.INCORRECT_NUMERICAL
        blocks = {"log": log, "correctness": _correctness(errors) if numerical else None}
        return self._trace(candidate, point, status, self._evidence(candidate, point), **blocks)

    def outcome(self, failed: Collection[Candidate], remark: str) -> Outcome:
        """Counts the sizes at which apply would now substitute this solution."""
        by_candidate, by_point = defaultdict(list), defaultdict(list)
        for candidate, point, evidence in self._passed:
            if candidate not in failed:
                by_candidate[candidate].append(evidence)
                by_point[point.workload.uuid].append(evidence)
        sweeps = [[(each, ranges.Curve(measured)) for each, measured in by_candidate.items()]]
        capacity = max(point.capacity for point in self.job.points)
        points = [point for point in self.job.points if point.workload.uuid in by_point]
        sizes = [self.job.op.size(point.case)._replace(capacity=capacity) for point in points]

        def wins(captured: bool) -> int:
            margin = settings.min_speedup()
            return sum(bool(table.best(sweeps, size, captured, margin)) for size in sizes)

        def ratios(clock: str) -> list[float]:
            return [
                max(getattr(each, clock).ratio for each in found) for found in by_point.values()
            ]

        return Outcome(
            len(sizes), wins(False), wins(True), ratios("device"), ratios("host"), remark
        )

    def _evidence(self, candidate: Candidate, point: Point, **measured: Any) -> Evidence:
        size = self.job.op.size(point.case)
        return Evidence(
            op=self.job.op.constants,
            form=self.form,
            gpu=self.gpu.model,
            digest=candidate.digest,
            config={**candidate.config},
            sweep=self.sweep,
            rows=size.rows,
            length=size.length,
            longest=max(point.case.lengths, default=1),
            **measured,
        )

    def _trace(
        self,
        candidate: Candidate,
        point: Point,
        status: EvaluationStatus,
        evidence: Evidence,
        **blocks: Any,
    ) -> Trace:
        evaluation = Evaluation(
            status=status,
            environment=Environment(hardware=self.gpu.name, libs=installed_versions()),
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


def _correctness(errors: Errors) -> Correctness:
    return Correctness(
        max_absolute_error=_short(errors.absolute), max_relative_error=_short(errors.relative)
    )


def _short(value: float) -> float:
    return float(f"{value:.4g}")
