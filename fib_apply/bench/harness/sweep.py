"""Runs one job of a shipped kernel: searches its configurations, then checks and times the best."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fib_apply.adapters.base import Adapter, Call, Serve, Tensors
from fib_apply.bench.checks.checker import Baseline, Checker, guarded
from fib_apply.bench.checks.guard_bands import GuardBands
from fib_apply.bench.harness import clocks, draws, on_edges, search, timing, turns
from fib_apply.bench.harness.base import NotRunnable
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.bench.harness.inputs import new_seed, start_from
from fib_apply.bench.harness.job_run import JobRun, Spent
from fib_apply.bench.harness.records import status_of
from fib_apply.bench.harness.references import reference_of
from fib_apply.bench.harness.suites import trials
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.bench.harness.timing import Calls, device_is_spoiled
from fib_apply.bench.scheduling import compiling
from fib_apply.bench.scheduling.jobs import Job, Point
from fib_apply.bench.scheduling.messages import Attempt, Order, Progress
from fib_apply.candidates.by_name import launcher_for
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import EvaluationStatus
from fib_apply.errors import Declined
from fib_apply.evidence.records import REFERENCE
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.log import summarise
from fib_apply.ops.sizes import Case

KernelHarness = AdapterHarness | OpHarness
# A shipped kernel allocates little, so a lack of memory is the harness's or a neighbour's.
BLAMELESS = (Declined, NotRunnable, torch.OutOfMemoryError)
SEARCH_ROUNDS = 3
# A reference that takes a millisecond, and this many times as long as ours, needs no more timing.
FAR_BEHIND = 5
SEARCH_SHARE = 0.4  # of the progress bar


class _Configuration(Candidate):
    """A size's dozen harnesses share their launches, which cost more to bind than to check."""

    def prepare(
        self, adapter: Adapter, call: Call, context: Any, tensors: Tensors, wait: bool = True
    ) -> Serve:
        return self.with_launches(launcher_for, adapter, call, context, tensors)


class Sweep(JobRun):
    job: Job
    point: Point  # the current one
    checkers: dict[Candidate, Checker]  # for its candidates

    def __init__(self, job: Job, order: Order, send: Callable[[Any], None]) -> None:
        super().__init__(job, order, send)
        self.reference = reference_of(job.definition) if job.agrees else job.op.reference
        self.reference_is_warm = False
        self.failed: set[Candidate] = set()
        self.examined: set[Candidate] = set()  # those that have had the checks made only once
        self.built: set[tuple[Candidate, type]] = set()

    def compile_later(self) -> None:
        """Start on the binaries that the search will need, and then on those for the edges."""
        candidates = self._candidates()
        cases = [point.case for point in self._points_left().values() if self.on_gpu]
        for case in cases:
            compiling.compile_later(_launches(candidates, self._harness(case)))
        for case in cases[:: max(len(cases) // 3, 1)] if self.job.op.looked_up else ():
            harness = OpHarness(self.job.op, self.reference, case)
            compiling.compile_later(_launches(candidates, harness))

    def _prepare(self) -> None:
        if self.job.form != REFERENCE:
            harness = AdapterHarness(self.job.op, self.job.form, self.job.points[0].case)
            harness.stock[0]()
            self.recorder.form = harness.form()

    def _by_reference(self) -> JobRun | None:
        job = dataclasses.replace(self.job, form=REFERENCE)
        return Sweep(job, self.order, self.send) if job.agrees else None

    def _measure_all(self) -> None:
        candidates = self._candidates()
        regions = self._search(candidates) if self._points_left() else {}
        for each, region in regions.items():
            if earlier := self.recorder.points_of(each):  # its ranges must have no holes
                span = range(min(*earlier, *region), max(*earlier, *region) + 1)
                regions[each] = [index for index in span if index not in earlier]
        for index, point in self._points_left(measured=True).items():
            with self._at(point, [each for each, region in regions.items() if index in region]):
                if self.checkers:
                    self._measure()
            self.send(Progress(SEARCH_SHARE + (1 - SEARCH_SHARE) * index / len(self.job.points)))

    def _candidates(self) -> list[Candidate]:
        kernel, recorder = kernels()[self.job.name], self.recorder
        recorder.recall(self.order.history, kernel.digest)
        configs = (c for c in kernel.space(recorder.gpu.arch) if c not in self.order.excluded)
        candidates = (_Configuration(kernel.name, kernel.digest, each) for each in configs)
        return [each for each in candidates if not recorder.has_failed(each)]

    def _search(self, candidates: list[Candidate]) -> dict[Candidate, Sequence[int]]:
        points = self.job.points
        if len(candidates) <= 1 or not self.on_gpu:
            return {each: range(len(points)) for each in candidates[:1]}
        if self.config.replay:  # another search might not pick the one that failed
            return dict.fromkeys(candidates, range(len(points)))
        timed: dict[int, dict[Candidate | None, float]] = {}
        host: dict[Candidate, list[float]] = {each: [] for each in candidates}
        for index, point in enumerate(points):
            with self._at(point, candidates):
                timed[index] = self._quick_times(host)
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

    def _quick_times(self, host: dict[Candidate, list[float]]) -> dict[Candidate | None, float]:
        """On the device, with stock's under None. The smallest batches add to the `host` times."""
        harness = self._harness(self.point.case, for_timing=True)
        sides = self._built(harness, warm=True)
        stock = {} if self.job.form == REFERENCE else {None: harness.stock}
        for calls in stock.values():
            calls[0]()
        everyone: dict[Any, Calls] = {**stock, **sides}
        samples = timing.device_samples([*everyone.values()], SEARCH_ROUNDS, briefly=True)
        if self.point.case.rows == self.job.points[0].case.rows and sides:
            with turns.alone(), compiling.paused():
                issued, _ = timing.eager_samples([*sides.values()], 2, 8, SEARCH_ROUNDS)
            for each, times in zip(sides, issued, strict=True):
                host[each] += times
        return {None: math.inf, **dict(zip(everyone, map(statistics.median, samples), strict=True))}

    def _measure(self) -> None:
        self._reseed()
        op, usual = self.job.op, self.point.case
        for occasion, case, magnitude in trials(op, usual, self.config.num_trials):
            self.occasion = occasion
            self._check(*guarded(functools.partial(self._harness, case, magnitude)))
        self._check_edges()
        self.occasion = ""
        self._check_replays()
        self._time()

    def _check(self, harness: KernelHarness, bands: GuardBands) -> None:
        with bands:  # for a kernel's scratch memory
            sides = self._built(harness)
        self._compare(harness, {each: calls[0] for each, calls in sides.items()}, bands)

    def _compare(
        self,
        harness: KernelHarness,
        calls: dict[Candidate, Callable[[], Any]],
        bands: GuardBands | None = None,
    ) -> None:
        baseline = None
        for each, call in calls.items():
            baseline = baseline or Baseline(harness)
            with self._blaming([each]):
                self.checkers[each].check(harness, call, given=bands, shared=baseline)
            if each in self.failed:  # and may have left the inputs changed
                baseline = None

    def _check_edges(self) -> None:
        """A kernel that declines an edge would decline such a call too."""
        if not self.on_gpu and self.examined.issuperset(self.checkers):
            return  # an interpreted kernel is slow, and its evidence serves no GPU
        for number, edge in enumerate(self.job.op.edges(self.point.case)):
            start_from(self.seed + 2 + number)
            self.occasion = on_edges.occasion_of(self.job.op, edge, self.point.case)
            try:
                with on_edges.harness_on(self.job.op, edge) as made:
                    self._check(*made)
                del made  # before the next is made, since each may take gigabytes
            except (on_edges.NoRoom, Declined):
                self.send(Attempt())

    def _check_replays(self) -> None:
        op, harness, replays = self.job.op, self._harness(self.point.case), {}
        for each, calls in self._built(harness).items():
            with self._blaming([each]):
                if each in self.examined:
                    calls[0]()
                else:
                    self.checkers[each].check_results_are_new(harness, calls[0])
                    if op.draws:
                        draws.examine(op, self.job.form, self.point.case, each)
                    self.examined.add(each)
                replays[each] = timing.replayer(calls[0])
        start_from(self.seed + 1)  # how many seeds were taken depends on the configurations
        harness.refill(new_seed())
        harness.shorten()
        self._compare(harness, replays)

    def _time(self) -> None:
        """All take turns with one baseline, so a failure here is laid to them all."""
        harness = self._harness(self.point.case, for_timing=True)
        sides = self._built(harness, warm=True)
        if not sides:
            return
        times, direct = self._reference_times(harness), self.job.form == REFERENCE
        known = times if direct and _outclassed(times, next(iter(sides.values()))) else ()
        if not known:
            harness.stock[0]()
        replayed = range(len(sides) + 1 if self.on_gpu else 0)
        if direct and replayed and (known or not timing.can_be_captured(harness.stock)):
            replayed = replayed[1:]
        everyone, facts = [harness.stock, *sides.values()], harness.facts()
        with turns.alone(), compiling.paused(), self._blaming([*sides]):
            timed = clocks.measure(everyone, self.config, replayed, known, alike=not direct)
            for each, (device, host) in zip(sides, timed, strict=True):
                reference_us = device.stock if direct else clocks.quickest(times)
                figures = self.checkers[each].judge.errors, device, host, reference_us / 1e3, facts
                self.send(self.recorder.passed(each, self.point, *figures))

    def _built(self, harness: KernelHarness, warm: bool = False) -> dict[Candidate, Calls]:
        """Those that build and, if they are to be `warm`, survive a first call."""
        sides, wanted = {}, [each for each in self.checkers if each not in self.failed]
        timing.make_room()
        if self.on_gpu and len(wanted) > 1:
            compiling.compile_all(_launches(wanted, harness))
        for each in wanted:
            if (each, type(harness)) in self.built:  # so building is not likely to end the process
                with contextlib.suppress(Exception):  # which is met again below
                    sides[each] = harness.substituted(each)
                    continue
            with self._blaming([each], EvaluationStatus.COMPILE_ERROR):
                sides[each] = harness.substituted(each)
                self.built.add((each, type(harness)))
        if warm:
            for each, calls in sides.items():
                with self._blaming([each]):
                    calls[0]()
        return {each: calls for each, calls in sides.items() if each not in self.failed}

    def _harness(
        self, case: Case, magnitude: float = 1.0, for_timing: bool = False
    ) -> KernelHarness:
        op, form = self.job.op, self.job.form
        harness = (
            OpHarness(op, self.reference, case, magnitude, for_timing)
            if form == REFERENCE
            else AdapterHarness(op, form, case, magnitude, for_timing)
        )
        harness.primary = True  # a shipped kernel's errors are against its baseline
        return harness

    def _reference_times(self, harness: KernelHarness) -> clocks.Times:
        if not self.reference_is_warm:  # its first call pays for loading kernels
            self.reference(harness.values)
            self.reference_is_warm = True
        return clocks.single_calls(lambda: self.reference(harness.values), most=3)

    @contextlib.contextmanager
    def _blaming(
        self, suspects: list[Candidate], usual: EvaluationStatus = EvaluationStatus.RUNTIME_ERROR
    ) -> Iterator[None]:
        """Whatever goes wrong inside is recorded against the suspects, which then drop out."""
        point, advice = self.point, self._advice(self.point)
        self.send(Attempt([self.recorder.blame(each, point, usual, advice) for each in suspects]))
        try:
            yield
            timing.synchronize()
        except BLAMELESS:
            raise
        except (Exception, SystemExit) as error:
            status, log = status_of(error, usual), summarise(error) + advice
            for each in suspects:
                errors = self.checkers[each].judge.errors
                self.send(self.recorder.failed(each, point, errors, status, log))
            self.failed.update(suspects)
            self.remark = self.remark or f"{status.value}: {log}"
            if device_is_spoiled():
                raise Spent from error
        self.send(Attempt())

    @contextlib.contextmanager
    def _at(self, point: Point, candidates: list[Candidate]) -> Iterator[None]:
        """A size that stock or the adapter cannot run, or that does not fit, blames nobody."""
        self.point = point
        self.checkers = {each: Checker() for each in candidates if each not in self.failed}
        try:
            yield
        except Spent:
            raise
        except Exception as error:
            self.send(Attempt())
            self.remark = self.remark or f"{point.workload.axes} skipped: {summarise(error)}"
            if device_is_spoiled():
                raise Spent from error


def _outclassed(reference: clocks.Times, ours: Calls) -> bool:
    least = max(FAR_BEHIND * timing.eager_time(ours[0])[2], 1000)
    return clocks.quickest(reference) > min(least, clocks.SLOW_MICROSECONDS)


def _launches(candidates: list[Candidate], harness: KernelHarness) -> list[Any]:
    """To compile in parallel. A failure shows again when the candidate is built."""
    launches: list[Any] = []
    for each in candidates:
        with contextlib.suppress(Exception):
            launches += harness.launches(each)
    return launches
