"""Traces: a workload, and how a solution fared on it."""

import math
from typing import Any

from pydantic import Field, field_validator, model_validator

from fib_apply.data.record import ExtendedRecord, NonEmptyString, Record, TextEnum
from fib_apply.data.workload import Workload


class Correctness(Record):
    """The largest errors over all elements, so a passing solution may exceed its tolerances."""

    max_relative_error: float = 0.0
    max_absolute_error: float = 0.0
    extra: dict[str, Any] | None = None

    @field_validator("max_relative_error", "max_absolute_error")
    @classmethod
    def _refuse_negative(cls, error: float) -> float:
        if error < 0:
            raise ValueError("an error is non-negative or NaN")
        return error


class Performance(Record):
    """Timings against the definition's reference. 0 means not measured."""

    latency_ms: float = Field(default=0.0, ge=0)
    reference_latency_ms: float = Field(default=0.0, ge=0)
    speedup_factor: float = Field(default=0.0, ge=0)

    @model_validator(mode="after")
    def _void_infinities(self) -> "Performance":
        # An infinite speedup would win every comparison, and flashinfer-bench cannot rewrite one.
        for name in ("latency_ms", "reference_latency_ms", "speedup_factor"):
            if getattr(self, name) == math.inf:
                setattr(self, name, 0.0)
        return self


class Environment(Record):
    hardware: NonEmptyString
    libs: dict[str, str] = Field(default_factory=dict)


class EvaluationStatus(TextEnum):
    PASSED = "PASSED"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"


# The blocks that a status requires. It allows no others.
BLOCKS_BY_STATUS: dict[str, tuple[str, ...]] = {
    EvaluationStatus.PASSED: ("correctness", "performance"),
    EvaluationStatus.INCORRECT_NUMERICAL: ("correctness",),
}


class Evaluation(ExtendedRecord):
    status: EvaluationStatus
    environment: Environment
    timestamp: NonEmptyString
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None

    @model_validator(mode="after")
    def _match_blocks_to_status(self) -> "Evaluation":
        required = BLOCKS_BY_STATUS.get(self.status, ())
        for block in ("correctness", "performance"):
            if (getattr(self, block) is not None) != (block in required):
                rule = "must" if block in required else "must not"
                raise ValueError(f"status {self.status} {rule} include {block}")
        return self


class Trace(Record):
    """One line of a dataset. Without a solution and an evaluation it only records a workload."""

    definition: NonEmptyString
    workload: Workload
    solution: NonEmptyString | None = None
    evaluation: Evaluation | None = None

    def is_workload_trace(self) -> bool:
        return self.solution is None and self.evaluation is None

    def is_imported(self) -> bool:
        """Whether it is a result that another program measured."""
        return self.evaluation is not None and self.evaluation.fib_apply is None

    def is_successful(self) -> bool:
        return self.evaluation is not None and self.evaluation.status is EvaluationStatus.PASSED
