"""Runs one job of a dataset's own solution, which is trusted with nothing."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fib_apply import builders
from fib_apply.bench.checks import audit, tampering
from fib_apply.bench.checks.checker import Checker, guarded
from fib_apply.bench.checks.judging import Errors, Judge, Mismatch
from fib_apply.bench.checks.tampering import Tampering
from fib_apply.bench.harness import clocks, failure_log, on_edges, timing
from fib_apply.bench.harness.base import Harness, NotRunnable
from fib_apply.bench.harness.inputs import Fetch, new_seed, start_from
from fib_apply.bench.harness.job_run import JobRun, Spent
from fib_apply.bench.harness.records import status_of
from fib_apply.bench.harness.suites import AdapterSuite, ReferenceSuite, Suite
from fib_apply.bench.harness.timing import Calls
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.bench.scheduling.messages import Attempt, Order, Progress
from fib_apply.data import EvaluationStatus, Trace
from fib_apply.errors import Declined
from fib_apply.evidence.records import Clock
from fib_apply.log import summarise

PLACEMENTS = 5
SMALL_BYTES = 256 << 20  # beyond a few times the GPU's cache, placement evens out


class SolutionRun(JobRun):
    def __init__(
        self, job: Job | ReferenceJob, order: Order, send: Callable[[Any], None], fetch: Fetch
    ) -> None:
        super().__init__(job, order, send)
        kind = AdapterSuite if isinstance(job, Job) else ReferenceSuite
        self.suite: Suite = kind(job, self.config, fetch)
        self._blamed = False
        self._ours = self._theirs = Attempt()
        self._tuned: set[str] = set()

    def _prepare(self) -> None:
        self.send(Attempt(untrusted=self.suite.standalone))
        self.recorder.form = self.suite.prepare()

    def _by_reference(self) -> JobRun | None:
        if not (isinstance(self.job, Job) and self.job.as_given):
            return None
        job = ReferenceJob(self.job.definition, self.job.as_given, self.suite.solution)
        return SolutionRun(job, self.order, self.send, self.suite.fetch)

    def _measure_all(self) -> None:
        self.recorder.recall(self.order.history, self.suite.candidate.digest)
        left = self._points_left()
        if left and not self._ended() and self._build([*left.values()]):
            for number, point in left.items():
                self._examine(number, point)
                self.send(Progress((number + 1) / len(self.job.points)))
                if self._ended():
                    break

    def _ended(self) -> bool:
        return not self.suite.standalone and self.recorder.has_failed(self.suite.candidate)

    def _build(self, points: Sequence[Point]) -> bool:
        points = points if self.suite.standalone else points[:1]
        status = EvaluationStatus.COMPILE_ERROR
        self._ours = Attempt([self.recorder.blame(self.suite.candidate, p, status) for p in points])
        self._verify = tampering.seal()
        try:
            with self._blaming():
                self.suite.function()
        except (Exception, SystemExit) as error:
            status = EvaluationStatus.RUNTIME_ERROR if isinstance(error, Tampering) else status
            for point in points:
                self._fail(point, Errors(), status, error)
            return False
        return True

    def _examine(self, number: int, point: Point) -> None:
        standalone, judge = self.suite.standalone, Judge(self.config)
        self._ours = Attempt(point=number if standalone else None)
        self._theirs = Attempt(point=number, untrusted=standalone)
        self._blamed = False
        self._reseed()
        self.send(self._theirs)
        try:
            self.send(self._measure(point, judge))
        except Spent:
            raise
        except (Exception, SystemExit) as error:
            blamed = self._blamed or isinstance(error, Mismatch | Tampering)
            if blamed and not isinstance(error, Declined):
                status = status_of(error, EvaluationStatus.RUNTIME_ERROR)
                self._fail(point, judge.errors, status, error)
                self.send(Attempt(point=self._ours.point))  # its trace is written
            else:
                reason = str(error) if isinstance(error, NotRunnable) else summarise(error)
                self.remark = self.remark or f"{point.workload.axes} is not runnable: {reason}"
                self.send(self._theirs)
            if isinstance(error, Tampering | MemoryError | torch.OutOfMemoryError):
                raise Spent from error
            try:
                timing.synchronize()
                self._verify()
            except (RuntimeError, Tampering):
                raise Spent from error

    def _measure(self, point: Point, judge: Judge) -> Trace:
        checker = Checker(judge, self._blaming)
        # The reference's first call pays for loading kernels, so its time must come from others.
        checked_again = self.suite.standalone and self.config.num_trials > 1
        timed_apart = self.config.profile_baseline and not checked_again
        for number, (occasion, make) in enumerate(self.suite.checks(point)):
            self._begin(point, occasion)
            checked, bands = guarded(make)
            checker.check(checked, checked.ours[0], given=bands)
            if number == 0 and timed_apart:
                checker.reference_times += clocks.single_calls(checked.stock[0], most=2)
            del checked, bands
        reaches_far = self._check_edges(point, checker)
        self._begin(point, "")
        self.suite.examine(point, judge, self._blaming)

        harness = self.suite.timed(point, checker.overwritten)
        stock, ours = harness.stock[0], harness.ours[0]
        times = checker.reference_times[1:] or checker.reference_times
        slow = clocks.quickest(times) > clocks.SLOW_MICROSECONDS
        untimed = self.suite.standalone and (slow or not self.config.profile_baseline)
        if not untimed:
            stock()
        with self._blaming():
            ours()
        replay = self._capture("solution", harness.ours) if self.on_gpu else ours
        with self._blaming():
            if self.on_gpu and replay and not harness.replays_well(replay):
                replay = None
        small = self.on_gpu and sum(x.nbytes for x in harness.inputs().values()) < SMALL_BYTES
        more = PLACEMENTS - 1 if replay and small else 0
        others = [self.suite.timed(point, checker.overwritten) for _ in range(more)]
        device, host = self._clocks(harness, others, bool(replay), times if untimed else ())
        del others

        self._begin(point, "after it was timed")  # and at the same addresses
        between = (lambda: None) if untimed else stock
        with self._blaming():
            audit.refuse_remembering(harness, lambda: timing.eager_time(ours)[2], between)
            if replay and self.on_gpu:
                audit.refuse_remembering(harness, lambda: audit.replay_time(replay), lambda: None)
        start_from(self.seed + 1)  # how many seeds that took depends on the clock
        harness.refill(new_seed())
        checker.check(harness, ours, warm=True)
        checker.check_results_are_new(harness, ours)
        facts = harness.facts() | {"capturable": bool(replay)}
        harness.shorten()
        if replay and (self.on_gpu or not self.suite.standalone):
            self._begin(point, "in a graph's replay")
            harness.refill(new_seed())
            checker.check(harness, replay)

        facts |= {"overwrites": sorted(checker.overwritten), "loosened": judge.loosened}
        facts |= {"small_caches": not reaches_far, "tuned": self._newly_tuned()}
        if why := builders.why_it_stalls(self.suite.solution):
            judge.remarks.add(f"{why}, so it serves only calls that have no fallback")
        facts |= {} if judge.matches_reference else {"definition": ""}
        reference_us = device.stock if self.suite.standalone else clocks.quickest(times)
        measured = judge.errors, device, host, reference_us / 1e3, facts
        log = "; ".join(sorted(judge.remarks))
        self.remark = self.remark or log
        return self.recorder.passed(self.suite.candidate, point, *measured, log)

    def _newly_tuned(self) -> dict[str, int]:
        foreign = sys.modules.get("fib_apply.kernels.launch.foreign")
        choices = foreign.choices(self.suite.candidate.digest) if foreign else {}
        new = {key: number for key, number in choices.items() if key not in self._tuned}
        self._tuned.update(new)
        return new

    def _check_edges(self, point: Point, checker: Checker) -> bool:
        """False if memory was too short for one of them."""
        if (problem := self.suite.problem(point)) is None:
            return True
        (op, case), complete = problem, True
        for edge in op.edges(case):
            self._begin(point, on_edges.occasion_of(op, edge, case))
            try:
                with on_edges.harness_on(op, edge, self.job.definition) as (harness, bands):
                    harness.take(self.suite.function())
                    checker.check(harness, harness.ours[0], given=bands)
            except on_edges.NoRoom:
                complete = self._blamed = False
                self.send(self._theirs)
                if self.on_gpu:
                    checker.judge.remarks.add(
                        "memory was too short to check far pages, so it serves no cache of over "
                        "2 GiB"
                    )
        return complete

    def _begin(self, point: Point, occasion: str) -> None:
        """A failure from here on is on these inputs, even one that ends this process."""
        self.occasion, status = occasion, EvaluationStatus.RUNTIME_ERROR
        blame = self.recorder.blame(self.suite.candidate, point, status, self._advice(point))
        self._ours = Attempt([blame], point=self._ours.point)

    def _clocks(
        self, harness: Harness, others: list[Harness], capturable: bool, known: clocks.Times
    ) -> tuple[Clock, Clock]:
        """The device's and the host's. `known` stands for a baseline that is not to be timed."""
        replayed = {0, 1} if capturable and self.on_gpu else set()
        if replayed and self.suite.standalone and not known:
            replayed = {0, 1} if self._capture("reference", harness.stock) else {1}
        harness.refill(new_seed())
        with self._blaming():
            sides, *elsewhere = ([each.stock, each.ours] for each in (harness, *others))
            for each in elsewhere:
                for calls in each[bool(known) :]:
                    calls[0]()
            return clocks.measure(sides, self.config, replayed, known, elsewhere=elsewhere)[0]

    def _capture(self, side: str, calls: Calls) -> Callable[[], Any] | None:
        """A function that replays the first call, unless that waits for the device."""
        if side in self.order.uncapturable:
            return None
        ours = side == "solution"
        with self._blaming() if ours else contextlib.nullcontext():
            if not timing.can_be_captured(calls):
                return None
        self.send(Attempt(capturing=side, untrusted=True))
        try:
            replay = timing.replayer(calls[0])
        except (Exception, SystemExit) as error:
            if ours and "unjoined" in str(error):
                raise Tampering("it leaves work on a stream that it does not wait for") from error
            raise Spent from error  # a failed capture leaves torch's generator capturing
        self.send(self._theirs)
        return replay

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        """Whatever goes wrong inside is the solution's fault."""
        verify, self._blamed = self._verify, True
        self.send(self._ours)
        stream = torch.cuda.current_stream() if self.on_gpu else None
        yield
        verify()
        if stream is not None and stream != torch.cuda.current_stream():
            raise Tampering("it leaves another stream current")
        timing.synchronize()
        self._blamed = False
        self.send(self._theirs)

    def _fail(
        self, point: Point, errors: Errors, status: EvaluationStatus, error: BaseException
    ) -> None:
        advice = failure_log.authors_line(error, self.suite.solution) + self._advice(point)
        log = failure_log.in_full(error) + advice
        self.send(self.recorder.failed(self.suite.candidate, point, errors, status, log))
        self.remark = self.remark or f"{status.value}: {summarise(error)}{advice}"
