"""Hands jobs to workers, sees each through their deaths, and alone writes to the dataset."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling import cluster
from fib_apply.bench.scheduling.messages import (
    Attempt,
    Death,
    DefinitionBundle,
    JobList,
    Label,
    Order,
    Outcome,
    Progress,
    Ticket,
)
from fib_apply.bench.scheduling.pool import WorkerPool
from fib_apply.bench.scheduling.resuming import settled
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.bench.scheduling.workers import Lost, Worker, conversation, local_workers
from fib_apply.data import EvaluationStatus, Trace, TraceSet, files
from fib_apply.errors import UserError
from fib_apply.evidence import index
from fib_apply.log import logger

LEAST_PLANNING_SECONDS = 300  # a short limit is meant for solutions, and planning runs none
JOBS_AHEAD = 5  # whose kernels are compiled during a job
MOST_LOSSES = 2  # a job that outlives more nodes than this is taken to be killing them


class Driver:
    """A context manager, which leaves no worker behind."""

    def __init__(
        self,
        dataset: TraceSet,
        config: BenchmarkConfig,
        save: bool = True,
        resume: bool = False,
        workers: Sequence[Worker] = (),
    ) -> None:
        """Without `workers`, each GPU gets one."""
        self._given = workers
        self.dataset, self.config, self.save, self.resume = dataset, config, save, resume
        self.selection = JobFilter(dataset, config.definitions or (), config.solutions or ())
        self.notes = self.selection.notes
        self.definitions = {d.definition.name: d.definition for d in self.selection.bundles}
        self.borrowed = {n: d for n, d in self.definitions.items() if n not in dataset.definitions}
        self.traces: dict[str, list[Trace]] = {}  # this run's
        self._writing = threading.Lock()
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.save and self.dataset.root:
            index.refresh(self.dataset.root)

    def close(self) -> None:
        self._resources.pop_all().close()

    @property
    def devices(self) -> str:
        return ", ".join(sorted(self._pool.devices))

    def plan(self) -> list[Ticket]:
        workers = self._given or self._workers()
        self._pool, self._alone = WorkerPool(workers), len(workers) == 1
        self._resources.callback(self._pool.close)
        plans = self._pool.map([functools.partial(self._plan, d) for d in self.selection.bundles])
        self.notes += dict.fromkeys(note for plan in plans for note in plan.notes)
        wanted = set(self.config.solutions or ())
        unknown = wanted - {name for plan in plans for name in plan.kernels}
        if unknown := {name for name in unknown if not self.dataset.get_solution(name)}:
            where = self.dataset.root or "the dataset"
            raise UserError(f"{where} has no solution named {', '.join(sorted(unknown))}")
        tickets = [ticket for plan in plans for ticket in plan.tickets]
        if len(self._given) > 1:  # or the longest might begin when the other workers are done
            tickets.sort(key=lambda each: -each.points)
        tickets.sort(key=lambda each: not each.shipped)  # they share a process and its compilers
        tickets = [each for each in tickets if each.label.solution in wanted or not wanted]
        for ticket in tickets if self.save else ():
            self._require_place(ticket)
        return tickets

    def run(
        self,
        tickets: Sequence[Ticket],
        advance: Callable[[int, float], None] = lambda *_: None,
        later: Sequence[Ticket] = (),
    ) -> list[tuple[Label, Outcome]]:
        """`advance` hears a job's number and the share of it that is done, from any thread.

        The `later` jobs are only compiled for.
        """
        courses = [Course(self, t, functools.partial(advance, n)) for n, t in enumerate(tickets)]
        for number, course in enumerate(courses):
            # Not the jobs that may be another machine's, or done already. Of workers that share a
            # GPU, those with the longest jobs leave it to the last.
            shares = bool(self._given) and number + 1 >= len(self._given)
            others = courses[number + 1 :] if self._alone or shares else []
            coming = [each.ticket for each in others if not each.order.history]
            if course.ticket.shipped:
                ahead = [course.ticket, *[*coming, *later][:JOBS_AHEAD]]
                course.order.ahead = [each.job for each in ahead if each.shipped]
        outcomes = self._pool.map([course.follow for course in courses])
        results = [
            (each.label.against_reference() if o.by_reference else each.label, o)
            for each, o in zip(tickets, outcomes, strict=True)
        ]
        return sorted(results, key=lambda result: (result[0].definition, result[0].form))

    def store(self, trace: Trace, shipped: bool) -> None:
        assert trace.evaluation is not None
        subject = f"{trace.solution} on {trace.definition} {trace.workload.axes}"
        logger.debug("fib_apply: %s: %s %s", subject, trace.evaluation.status, trace.evaluation.log)
        with self._writing:
            self.traces.setdefault(trace.definition, []).append(trace)
            if self.save:
                if trace.definition not in self.dataset.definitions:
                    self.dataset.add_definition(self.borrowed[trace.definition])
                # In traces/, a best trace whose solution flashinfer-bench lacks would switch its
                # apply off.
                (self.dataset.add_evidence if shipped else self.dataset.add_traces)([trace])

    def _require_place(self, ticket: Ticket) -> None:
        """Before any time is spent on results that could not be kept."""
        definition = self.definitions[ticket.label.definition]
        folder = "evidence" if ticket.shipped else "traces"
        places = [files.record_name(folder, definition.op_type, definition.name, ".jsonl")]
        places += [files.definition_name(definition)] * (definition.name in self.borrowed)
        if self.dataset.root:
            files.require_own(self.dataset.root, places)

    def _workers(self) -> list[Worker]:
        if ray := self.config.ray:
            return self._resources.enter_context(cluster.workers_at("auto" if ray is True else ray))
        return local_workers(self._resources)

    def _plan(self, bundle: DefinitionBundle, worker: Worker) -> JobList:
        name = bundle.definition.name
        seconds = max(self.config.timeout_seconds, LEAST_PLANNING_SECONDS)
        fetch = functools.partial(self.selection.blob, name)
        *_, answer = conversation(worker, bundle, seconds, fetch)
        if isinstance(answer, Death):
            return JobList([], [f"{name} is skipped: {answer.cause}"])
        assert isinstance(answer, JobList)
        return answer


class Course:
    """One job, through as many processes as it takes. Each goes on from the last one's traces."""

    def __init__(self, driver: Driver, ticket: Ticket, advance: Callable[[float], None]) -> None:
        self.driver, self.ticket, self.advance = driver, ticket, advance
        label = ticket.label
        earlier = driver.dataset.traces.get(label.definition, []) if driver.resume else []
        config = driver.config.for_definition(driver.definitions[label.definition])
        own = [trace for trace in earlier if trace.solution == label.solution]
        self.order = Order(ticket.job, config, settled(own, config.timeout_seconds, ticket.shipped))
        self.recorded: list[Trace] = []  # since the last configuration was excluded
        self.failures: list[Trace] = []
        self.attempt = Attempt()
        self.remark = ""
        self.losses = 0
        self.tainted = False  # what one solution does to its process must not touch another

    def follow(self, worker: Worker) -> Outcome:
        if not self.losses:
            self.advance(0.0)
        outcome = self._try(worker)
        while outcome.worker_spent and self._learn():
            self.remark = self.remark or outcome.remark
            outcome = self._try(worker)
        self.advance(1.0)
        return dataclasses.replace(outcome, remark=self.remark or outcome.remark)

    def _try(self, worker: Worker) -> Outcome:
        if self.losses > MOST_LOSSES:
            self.losses = 1
            return self._record(Death("it has cost the run several workers"))
        try:
            outcome = self._converse(worker)
            if self.tainted or outcome.worker_spent or self.order.config.use_isolated_runner:
                worker.retire()
        except Lost:
            self.losses += 1
            raise
        return outcome

    def _converse(self, worker: Worker) -> Outcome:
        order = dataclasses.replace(self.order, history=[*self.order.history, *self.recorded])
        fetch = functools.partial(self.driver.selection.blob, self.ticket.label.definition)
        self.attempt, self.tainted = Attempt(), False
        for message in conversation(worker, order, order.config.timeout_seconds, fetch):
            if isinstance(message, Attempt):
                self.attempt = message
                self.tainted |= bool(message.blames) and not self.ticket.shipped
            elif isinstance(message, Progress):
                self.advance(message.done)
            elif isinstance(message, Trace):
                self._store(message)
        return self._record(message) if isinstance(message, Death) else message

    def _record(self, death: Death) -> Outcome:
        attempt = self.attempt
        if attempt.capturing:
            return Outcome(worker_spent=True)
        if not attempt.blames:
            remark = f"not measured in full: outside the solution, {death.cause}"
            return Outcome(remark=remark, worker_spent=True)
        status = EvaluationStatus.TIMEOUT if death.timed_out else EvaluationStatus.RUNTIME_ERROR
        for trace in attempt.blames:
            assert trace.evaluation is not None
            trace.evaluation.status = status
            trace.evaluation.log = death.cause + trace.evaluation.log  # which names the input
            self._store(trace)
        return Outcome(remark=f"{status.value}: {death.cause}", worker_spent=True)

    def _learn(self) -> bool:
        """Take the cause of a worker's end out of the order. False if that would gain nothing."""
        attempt, order = self.attempt, self.order
        evaluation = attempt.blames[0].evaluation if attempt.blames else None
        culprit = evaluation and (evaluation.fib_apply or {}).get("config")
        if attempt.capturing:
            order.uncapturable.append(attempt.capturing)
        elif culprit and culprit not in order.excluded:
            order.excluded.append(culprit)
            self.recorded = []  # the kernel's other configurations get a whole sweep of their own
        elif attempt.point is not None and attempt.point not in order.abandoned:
            order.abandoned.append(attempt.point)
        else:
            return False
        return True

    def _store(self, trace: Trace) -> None:
        self.recorded.append(trace)
        if not trace.is_successful():
            self.failures.append(trace)
        self.driver.store(trace, self.ticket.shipped)
