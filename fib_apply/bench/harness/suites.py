"""A suite says on which harnesses a dataset's solution is checked and timed."""

import contextlib
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from fib_apply import builders
from fib_apply.adapters.base import Form
from fib_apply.bench.checks.checker import Blaming
from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.harness import draws, sampling
from fib_apply.bench.harness.base import Harness, NotRunnable, default_device
from fib_apply.bench.harness.by_definition import AdvisoryHarness, ReferenceHarness
from fib_apply.bench.harness.inputs import Fetch, Inputs, stored_inputs
from fib_apply.bench.harness.references import bound_op, reference_of
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.candidates.candidate import Candidate
from fib_apply.log import summarise
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case

Check = tuple[str, Callable[[], Harness]]  # what is unusual about it, and what makes its harness
# The small one makes an epsilon matter. The large one overflows an unguarded exponential.
MAGNITUDES = (1e-3, 32.0)
DRAWS = 1 << 18  # enough to notice that the likeliest token comes up 5% too often
DRAW_STAGES = (DRAWS // 8, DRAWS, DRAWS * 3, DRAWS * 8)  # the last two only to settle a doubt
DRAWING_SECONDS = 60
DRAWING_ELEMENTS = 1 << 24


def trials(op: Op, case: Case, count: int) -> list[tuple[str, Case, float]]:
    """The problems and magnitudes that an op is checked on, with what is unusual about each."""
    magnitudes = (op.magnitudes * count)[: max(count, len(op.magnitudes))]
    awkward = op.between(case)
    usual = [(_scaled(magnitude), case, magnitude) for magnitude in magnitudes]
    return [*usual, (f"at {op.axes(awkward)}", awkward, 1.0)]


class Suite(ABC):
    job: Job | ReferenceJob
    standalone: bool  # whether each point's trace stands alone, or one failure voids them all

    def __init__(self, job: Job | ReferenceJob, config: BenchmarkConfig, fetch: Fetch) -> None:
        assert job.solution is not None
        self.job, self.config, self.fetch, self.solution = job, config, fetch, job.solution
        self.candidate = Candidate(job.solution.name, job.solution.digest, {}, job.solution)
        self._fields = job.definition.model_dump(mode="json")

    def prepare(self) -> Form:
        """Runs nothing of the solution's. Returns the form in which it will be called."""
        self.reference = reference_of(self.job.definition)
        return self.job.form

    def function(self) -> builders.Function:
        """A new one for each harness, as apply has for each shape."""
        return self.candidate.function(self._fields)

    @abstractmethod
    def checks(self, point: Point) -> Iterator[Check]:
        """Each has fresh inputs. The first is a primary one."""

    @abstractmethod
    def problem(self, point: Point) -> tuple[Op, Case] | None:
        """Whose edges it is checked on after those, if the definition is an op's."""

    @abstractmethod
    def timed(self, point: Point, overwritten: Collection[str]) -> Harness: ...

    def examine(self, point: Point, judge: Judge, blaming: Blaming) -> None:  # noqa: B027
        """Whatever single calls cannot show."""


class AdapterSuite(Suite):
    job: Job
    standalone = False

    def prepare(self) -> Form:
        super().prepare()
        harness = AdapterHarness(self.job.op, self.job.form, self.job.points[0].case)
        asked = harness.results(harness.stock[0]())
        self._unasked = [name for name in self.job.op.definition()["outputs"] if name not in asked]
        return harness.form()

    def problem(self, point: Point) -> tuple[Op, Case]:
        return self.job.op, point.case

    def checks(self, point: Point) -> Iterator[Check]:
        yield "", functools.partial(self._advisory, point.case)
        for occasion, case, magnitude in trials(self.job.op, point.case, self.config.num_trials):
            yield occasion, functools.partial(self._harness, case, magnitude)

    def timed(self, point: Point, overwritten: Collection[str]) -> Harness:
        return self._harness(point.case, for_timing=True)

    def examine(self, point: Point, judge: Judge, blaming: Blaming) -> None:
        if self.job.op.draws and point is self.job.points[0]:
            with blaming():
                draws.examine(self.job.op, self.job.form, point.case, self.candidate)

    def _advisory(self, case: Case) -> Harness:
        harness = AdvisoryHarness(self.job.op, self.reference, case, definition=self.job.definition)
        harness.take(self.function())
        harness.unasked = self._unasked
        return harness

    def _harness(self, case: Case, magnitude: float = 1.0, for_timing: bool = False) -> Harness:
        harness = AdapterHarness(self.job.op, self.job.form, case, magnitude, for_timing)
        harness.ours = harness.substituted(self.candidate)
        return harness


class ReferenceSuite(Suite):
    standalone = True

    def prepare(self) -> Form:
        self._sampler = sampling.is_sampler(self.job.definition)
        self._stored: dict[str, Any] = {}  # of the point being measured
        self._verdict_at_length: tuple[str | None, int] | None = None
        self._op = None
        with contextlib.suppress(Exception):  # a reference need not take an op's test sizes
            self._op = bound_op(self.job.definition, ())
        return super().prepare()

    def problem(self, point: Point) -> tuple[Op, Case] | None:
        if self._op is None:
            return None
        try:
            case = self._op.case(point.workload.axes, self._stored)
        except (ValueError, LookupError) as error:
            raise NotRunnable(f"its edge cases cannot be made ({summarise(error)})") from None
        return (self._op, case) if case.rows else None

    def checks(self, point: Point) -> Iterator[Check]:
        axes, definition = point.workload.axes, self.job.definition
        self._stored = stored = stored_inputs(point.workload, self.fetch)
        for _ in range(self.config.num_trials):
            yield "", functools.partial(self._harness, axes, stored, primary=True)
        for magnitude in () if self._sampler else MAGNITUDES:
            yield _scaled(magnitude), functools.partial(self._harness, axes, stored, magnitude)
        # A size may vary only if no constraint and no stored tensor depends on it.
        free = [a for a in definition.var_axes if not any(a in c for c in definition.constraints)]
        if free and not any(isinstance(value, torch.Tensor) for value in stored.values()):
            size = axes.get(free[0], 1)
            awkward = {**axes, free[0]: size * 3 // 4 | 1 if size > 3 else size + 1}
            try:
                self._harness(awkward, stored).stock[0]()
            except Exception:
                return  # no solution need take a size that the reference refuses
            yield f"at {awkward}", functools.partial(self._harness, awkward, stored)

    def timed(self, point: Point, overwritten: Collection[str]) -> Harness:
        # As `apply` calls it: on copies of the inputs that it overwrites.
        function = builders.copying(self.function(), self._fields, overwritten)
        return self._harness(point.workload.axes, self._stored, timed=function)

    def examine(self, point: Point, judge: Judge, blaming: Blaming) -> None:
        """A short test at every batch size, and a long one once."""
        if not self._sampler:
            return
        # Stored probabilities may hold ties, which leave the right distribution open.
        scalars = {n: value for n, value in self._stored.items() if not torch.is_tensor(value)}
        if self._verdict_at_length is None:
            self._verdict_at_length = self._draw_at_length(point.workload.axes, scalars, blaming)
        fault, count = self._verdict_at_length
        if count < DRAWS:
            judge.remarks.add(f"only {count} draws were made in time, so a small bias may hide")
        harness = self._harness(point.workload.axes, scalars)
        with blaming():
            draws = sampling.draws_of(harness.ours[0], self.config.sampling_validation_trials)
        if fault := fault or sampling.Law(harness.values).bias(draws):
            raise Mismatch(fault)

    def _draw_at_length(
        self, axes: Mapping[str, int], scalars: Mapping[str, Any], blaming: Blaming
    ) -> tuple[str | None, int]:
        definition = self.job.definition
        batch, vocabulary = definition.inputs["probs"].shape or []
        width = {**axes, **definition.const_axes}[vocabulary]
        rows = min(max(DRAWING_ELEMENTS // width, 8), 1024)
        harness = self._harness({**axes, batch: rows}, scalars)
        law = sampling.Law(harness.values)
        sampling.require_known(law.bias(sampling.draws_of(harness.stock[0], 1)))
        parts: list[torch.Tensor] = []
        count, end = 0, time.monotonic() + DRAWING_SECONDS
        for goal in DRAW_STAGES:
            while count < goal and time.monotonic() < end:
                with blaming():
                    parts.append(sampling.draws_of(harness.ours[0], min(len(parts) + 1, 16)))
                count += parts[-1].numel()
            verdict = law.test(torch.cat(parts, 1))
            if verdict.fault or count < goal or (count >= DRAWS and not verdict.doubtful):
                break
        if verdict.distance > self.config.sampling_tvd_threshold:
            return f"the distributions are {verdict.distance:.3g} apart", count
        return verdict.fault, count

    def _harness(
        self,
        axes: Mapping[str, int],
        stored: Mapping[str, Any],
        magnitude: float = 1.0,
        primary: bool = False,
        timed: builders.Function | None = None,
    ) -> ReferenceHarness:
        definition = self.job.definition
        inputs = sampling.SamplerInputs if self._sampler else Inputs
        source = inputs(definition, axes, stored, default_device())
        magnitude = magnitude if source.scaled else 1.0
        kind = sampling.SamplerHarness if self._sampler else ReferenceHarness
        harness = kind(definition, self.reference, source, magnitude, for_timing=bool(timed))
        harness.take(timed or self.function())
        harness.primary = primary
        return harness


def _scaled(magnitude: float) -> str:
    return "" if magnitude == 1 else f"with inputs scaled by {magnitude:g}"
