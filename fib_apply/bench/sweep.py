"""Runs one job of a shipped kernel: searches its configurations, then checks and times the best."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fib_apply.bench import checking, draws, search, timing
from fib_apply.bench.checking import Comparison, Errors
from fib_apply.bench.jobs import Job, Point
from fib_apply.bench.messages import Attempt, Order, Outcome, Progress
from fib_apply.bench.records import Recorder, status_of
from fib_apply.bench.references import reference_of
from fib_apply.bench.stage import Calls, Stage
from fib_apply.data import EvaluationStatus
from fib_apply.dispatch.candidate import Candidate
from fib_apply.errors import Declined
from fib_apply.log import summarise

SEARCH_ROUNDS = 3
ROUNDS_PER_TRIAL = 3
SEARCH_SHARE = 0.4  # of the progress bar


class DeviceSpoiled(Exception):
    """A device error has left this process unable to run anything."""


class Sweep:
    def __init__(self, job: Job, order: Order, send: Callable[[Any], None]) -> None:
        self.job, self.order, self.send = job, order, send
        self.on_gpu = torch.cuda.is_available()
        self.recorder = Recorder(job)  # the user's tolerances are not for shipped kernels
        self.reference = reference_of(job.definition) if job.agrees else job.op.reference
        self.failed: set[Candidate] = set()
        self.examined: set[Candidate] = set()  # samplers whose distribution has been tested
        self.remark = ""

    def run(self) -> Outcome:
        try:
            stage = self._stage(self.job.points[0])
            stage.stock[0]()
            self.recorder.form = stage.read()[0].form  # the back end may be another than traced
        except Exception as error:
            return Outcome(remark=f"not measured: {summarise(error)}", worker_spent=_spoiled())
        candidates = self._candidates()
        left = {n: point for n, point in enumerate(self.job.points) if not self.recorder.has(point)}
        try:
            regions = self._search(candidates, stage) if left else {}
            for index, point in left.items():
                here = [each for each, region in regions.items() if index in region]
                with self._skipping(point):
                    self._measure(point, here)
                self.send(
                    Progress(SEARCH_SHARE + (1 - SEARCH_SHARE) * index / len(self.job.points))
                )
        except DeviceSpoiled:
            return Outcome(remark=self.remark, worker_spent=True)
        return self.recorder.outcome(self.remark)

    def _candidates(self) -> list[Candidate]:
        from fib_apply.kernels.catalog import kernels

        kernel, recorder = kernels()[self.job.name], self.recorder
        recorder.recall(self.order.history, kernel.digest)
        configs = [
            each for each in kernel.space(recorder.gpu.arch) if each not in self.order.excluded
        ]
        candidates = [Candidate(kernel.name, kernel.digest, each) for each in configs]
        return [each for each in candidates if not recorder.has_failed(each)]

    def _search(self, candidates: list[Candidate], stage: Stage) -> dict[Candidate, Sequence[int]]:
        points = self.job.points
        if len(candidates) <= 1 or not self.on_gpu:
            return {each: range(len(points)) for each in candidates[:1]}
        _precompile(candidates, stage)
        timed: dict[int, dict[Candidate | None, float]] = {}
        host: dict[Candidate, list[float]] = {each: [] for each in candidates}
        for index, point in enumerate(points):
            with self._skipping(point):
                stage = self._stage(point, for_timing=True)
                stage.stock[0]()
                sides = self._built(stage, point, candidates)
                samples = timing.device_samples([stage.stock, *sides.values()], SEARCH_ROUNDS)
                medians = map(statistics.median, samples)
                timed[index] = dict(zip([None, *sides], medians, strict=True))
                if point.case.rows == points[0].case.rows and sides:
                    issued, _ = timing.eager_samples([*sides.values()], 2, 8, SEARCH_ROUNDS)
                    for each, times in zip(sides, issued, strict=True):
                        host[each] += times
            self.send(Progress(SEARCH_SHARE * index / len(points)))
        left = [c for c in candidates if host[c] and all(c in row for row in timed.values())]
        if not left:
            return {}
        regions = search.finalists(
            [self.job.op.size(points[index].case) for index in timed],
            [row[None] for row in timed.values()],
            {n: [row[each] for row in timed.values()] for n, each in enumerate(left)},
            {n: statistics.median(host[each]) for n, each in enumerate(left)},
            replayed=any(point.capacity for point in points),
        )
        return {left[n]: [[*timed][i] for i in region] for n, region in regions.items()}

    def _measure(self, point: Point, candidates: list[Candidate]) -> None:
        op, config = self.job.op, self.order.config
        if self.failed.issuperset(candidates):
            return
        errors = {each: Errors() for each in candidates}
        magnitudes = op.magnitudes * config.num_trials
        trials = [(point.case, m) for m in magnitudes[: max(config.num_trials, len(op.magnitudes))]]
        for case, magnitude in [*trials, (op.between(point.case), 1.0)]:
            comparison = Comparison(Stage(op, self.job.form, case, magnitude))
            for each, calls in self._built(comparison.stage, point, candidates).items():
                with self._blaming(each, point, errors[each]):
                    comparison.check(calls[0], errors[each])
        del comparison
        for each in candidates:
            if op.draws and each not in self.failed and each not in self.examined:
                with self._blaming(each, point, errors[each]):
                    draws.examine(op, self.job.form, point.case, each)
                self.examined.add(each)

        stage = self._stage(point, for_timing=True)
        reference_ms = self._reference_ms(stage)
        call, _, tensors = stage.read()
        strided = stage.site.adapter.strided_cache(call, tensors)
        rounds = config.num_trials * (ROUNDS_PER_TRIAL if self.on_gpu else 1)
        stage.stock[0]()
        for each, calls in self._built(stage, point, candidates).items():
            with self._blaming(each, point, errors[each]):
                sides = [stage.stock, calls]
                host, device = timing.eager_samples(
                    sides, config.warmup_runs, config.iterations, rounds
                )
                device = timing.device_samples(sides, rounds) if self.on_gpu else device
                fresh, shorter = self._stage(point), op.between(point.case)
                checking.check_replay(fresh, fresh.substituted(each), shorter, errors[each])
                clocks = timing.clock(*device), timing.clock(*host)
                facts = {"strided_cache": strided}
                self.send(
                    self.recorder.passed(each, point, errors[each], *clocks, reference_ms, facts)
                )

    def _built(self, stage: Stage, point: Point, wanted: list[Candidate]) -> dict[Candidate, Calls]:
        """Those that build and, if they are about to be timed, survive a first call."""
        sides = {}
        for each in wanted:
            if each not in self.failed:
                with self._blaming(each, point, Errors(), EvaluationStatus.COMPILE_ERROR):
                    sides[each] = stage.substituted(each)
        if stage.for_timing:
            for each, calls in sides.items():
                with self._blaming(each, point, Errors()):
                    calls[0]()
        return {each: calls for each, calls in sides.items() if each not in self.failed}

    def _stage(self, point: Point, for_timing: bool = False) -> Stage:
        return Stage(self.job.op, self.job.form, point.case, for_timing=for_timing)

    def _reference_ms(self, stage: Stage) -> float:
        times: list[float] = []
        while len(times) < 3 and sum(times) < 0.02:
            start = time.perf_counter()
            self.reference(stage.inputs)
            timing.synchronize()
            times.append(time.perf_counter() - start)
        return min(times) * 1e3

    @contextlib.contextmanager
    def _blaming(
        self,
        candidate: Candidate,
        point: Point,
        errors: Errors,
        otherwise: EvaluationStatus = EvaluationStatus.RUNTIME_ERROR,
    ) -> Iterator[None]:
        """Whatever goes wrong inside is recorded against `candidate`, which then drops out."""
        self.send(Attempt(self.recorder.blame(candidate, point, otherwise)))
        try:
            yield
            timing.synchronize()
        except Declined:
            raise
        except (Exception, SystemExit) as error:
            status, log = status_of(error, otherwise), summarise(error)
            self.send(self.recorder.failed(candidate, point, errors, status, log))
            self.failed.add(candidate)
            self.remark = self.remark or f"{status.value}: {log}"
            if _spoiled():
                raise DeviceSpoiled from error
        self.send(Attempt(None))

    @contextlib.contextmanager
    def _skipping(self, point: Point) -> Iterator[None]:
        """A size that stock or the adapter cannot run, or that does not fit, blames nobody."""
        try:
            yield
        except DeviceSpoiled:
            raise
        except Exception as error:
            self.send(Attempt(None))
            self.remark = self.remark or f"{point.workload.axes} skipped: {summarise(error)}"
            if _spoiled():
                raise DeviceSpoiled from error


def _spoiled() -> bool:
    try:
        timing.synchronize()
    except RuntimeError:
        return True
    return False


def _precompile(candidates: list[Candidate], stage: Stage) -> None:
    """Fill Triton's cache in parallel. A failure shows again when the candidate is built."""
    from fib_apply.bench.compiling import compile_all

    launches: list[Any] = []
    for each in candidates:
        with contextlib.suppress(Exception):
            each.with_launches(launches.extend, stage.site.adapter, *stage.read())
    compile_all(launches)
