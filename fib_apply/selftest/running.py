"""Plans the selftest, and sees its tasks through, in a folder from which it can resume."""

import contextlib
import dataclasses
import fnmatch
import functools
import os
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson

from fib_apply import settings
from fib_apply.adapters.hosts import hosts
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.driver import JOBS_AHEAD, Course, Driver
from fib_apply.bench.scheduling.messages import Hello, Outcome, Ticket
from fib_apply.bench.scheduling.pool import WorkerPool
from fib_apply.bench.scheduling.workers import greet, only_gpu, sharers
from fib_apply.data import Trace, TraceSet, files
from fib_apply.errors import UserError
from fib_apply.selftest import process
from fib_apply.selftest.results import (
    ADAPTERS,
    REFERENCE,
    SHAPES,
    STAGES,
    TOO_LARGE,
    HostPlan,
    Result,
    ResultFile,
    Task,
    failure_in,
)
from fib_apply.selftest.workers import LoggedWorker

JOURNAL, FACTS, DATASET = "results.jsonl", "machine.json", "dataset"
_SHORT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC_FAILED")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    folder: Path
    quick: bool
    only: Sequence[str]
    retry: bool
    workers: int
    seconds: float


class Selftest:
    """`facts`, `tasks` and `journal` say how far it got, however `run` ends."""

    def __init__(self, options: RunOptions, hear: Callable[["Selftest", Result], None]) -> None:
        self.options, self._hear = options, hear
        self.journal = ResultFile(options.folder / JOURNAL)
        self.facts: dict[str, str] = {}
        self.tasks: list[Task] = []
        self._hello: Hello | None = None

    def run(self) -> None:
        with self._pool(self.options.workers) as pool:
            self._plan(pool)
            self._recall()
            together = [x for x in self._left() if self.options.quick or x.stage != SHAPES]
            self._perform(pool, [x for x in together if not self._is_suspect(x)])
        assert self._hello
        count = min(sharers(self._hello), self.options.workers)
        if count > 1 and (left := [x for x in self._left() if not self._is_suspect(x)]):
            with tempfile.TemporaryDirectory() as locks, self._pool(count, locks) as pool:
                self._perform(pool, sorted(left, key=_longest_first))
        if left := self._left():
            with self._pool(0) as pool:
                self._perform(pool, left)

    def _left(self) -> list[Task]:
        return [each for each in self.tasks if not self.journal.final(each)]

    def _is_suspect(self, task: Task) -> bool:
        earlier = self.journal.latest.get(task.name)
        return bool(earlier and (earlier.doubtful or earlier.status == "begun"))

    @contextlib.contextmanager
    def _pool(self, count: int, locks: str = "") -> Iterator[WorkerPool]:
        """Of at least one worker for each GPU. Given a folder for `locks`, they time in turns."""

        def worker(number: int, shared: bool, **variables: str) -> LoggedWorker:
            log = self.options.folder / f"worker{number}.log"
            variables |= {settings.TURNS: locks} if locks else {}
            made = LoggedWorker(log, self.options.seconds, shared, **variables)
            return stack.enter_context(contextlib.closing(made))

        with contextlib.ExitStack() as stack:
            workers = [] if self._hello else [worker(0, count > 1)]
            self._hello = self._hello or greet(workers[0])
            gpus, rocm = max(self._hello.gpus, 1), self._hello.rocm
            if gpus > 1 and workers:  # it sees them all
                workers.pop().close()
            for n in range(len(workers), max(count, gpus)):
                variables = only_gpu(n % gpus, rocm, os.environ) if gpus > 1 else {}
                workers.append(worker(n, count > gpus, **variables))
            self._single = len(workers) == 1
            yield stack.enter_context(contextlib.closing(WorkerPool(workers)))

    def _plan(self, pool: WorkerPool) -> None:
        def plan(host: str, worker: Any) -> HostPlan:
            found = worker.call(functools.partial(process.plan, host, self.options.quick))
            log = worker.finish(spoiled=not isinstance(found, HostPlan))
            if isinstance(found, HostPlan):
                return found
            if not host:
                raise UserError(f"the kernels cannot be listed: {log.splitlines()[-1:] or found}")
            obstacle = f"importing it ends the process\n{found.detail}\n{log}"
            return HostPlan([Task(ADAPTERS, host, None, obstacle)], {host: "cannot be imported"})

        plans = pool.map([functools.partial(plan, each) for each in ("", *hosts())])
        facts: dict[str, str] = {}
        for each in plans:  # the toolchain's versions, and not a required host's
            facts |= {name: fact for name, fact in each.facts.items() if name not in facts}
        self._require_same_machine(facts)
        tasks = {task.name: task for each in plans for task in each.tasks}
        wanted = [x for x in tasks.values() if _matches(x.name, self.options.only)]
        if not wanted:
            raise UserError("--only matches no task. Try adapters/, kernels/ or an op's name.")
        self._start_dataset(plans)
        self.facts, self.tasks = facts, _by_value(wanted)

    def _require_same_machine(self, facts: dict[str, str]) -> None:
        path = self.options.folder / FACTS
        with contextlib.suppress(FileNotFoundError, orjson.JSONDecodeError):
            then = orjson.loads(files.read_document(path))
            if name := next((each for each in facts if then.get(each) != facts[each]), None):
                raise UserError(
                    f"{path.parent} was begun elsewhere or with other versions ({name} was "
                    f"{then.get(name)}, is {facts[name]}). Give another --output."
                )
        files.write_atomic(path, orjson.dumps(facts, option=orjson.OPT_INDENT_2))

    def _start_dataset(self, plans: Sequence[HostPlan]) -> None:
        """Rough timings are no evidence, so they are not stored."""
        options = self.options
        dataset = TraceSet() if options.quick else TraceSet.from_path(options.folder / DATASET)
        for bundle in (each for plan in plans for each in plan.bundles):
            name = bundle.definition.name
            dataset.add_definition(bundle.definition)
            known = {each.workload.uuid for each in dataset.workloads.get(name, ())}
            new = (each for each, _ in bundle.workloads if each.uuid not in known)
            dataset.add_workload_traces(Trace(definition=name, workload=each) for each in new)
        trials = 1 if options.quick else BenchmarkConfig.num_trials
        config = BenchmarkConfig(num_trials=trials, timeout_seconds=options.seconds)
        self._driver = Driver(dataset, config, save=not options.quick, resume=not options.retry)

    def _recall(self) -> None:
        for task in self.tasks:
            earlier = self.journal.latest.get(task.name)
            if task.work is None:
                self.journal.add(Result(name=task.name, status="unchecked", detail=task.obstacle))
            elif earlier and self.options.retry and earlier.status != "passed":
                self.journal.add(Result(name=task.name, status="stopped"))
            elif earlier and earlier.status == "begun" and earlier.alone and earlier.doubtful:
                detail = "the selftest was killed, or the machine went down, twice during it"
                self.journal.add(Result(name=task.name, status="failed", detail=detail))

    def _perform(self, pool: WorkerPool, tasks: Sequence[Task]) -> None:
        calls = [
            functools.partial(self._one, x, tasks[n:][:JOBS_AHEAD]) for n, x in enumerate(tasks)
        ]
        try:
            pool.map(calls)
        except KeyboardInterrupt:
            pool.close()
            for task in tasks:
                if (earlier := self.journal.latest.get(task.name)) and earlier.status == "begun":
                    self.journal.add(Result(name=task.name, status="stopped"))
            raise

    def _one(self, task: Task, coming: Sequence[Task], worker: Any) -> None:
        start, alone = time.monotonic(), not worker.shared
        earlier = self.journal.latest.get(task.name)
        afresh = bool(earlier and earlier.doubtful)  # its failures may have been a neighbour's
        again = bool(earlier and earlier.status == "begun")
        self.journal.add(Result(name=task.name, status="begun", alone=alone, doubtful=again))
        if isinstance(task.work, Ticket):
            result = self._measure(task, task.work, coming, worker, afresh)
        else:
            result = worker.call(task.work)
        log = worker.finish(spoiled=result.status == "failed")
        short = bool(_SHORT_OF_MEMORY.search(result.detail))
        result.name, result.alone, result.rough = task.name, alone, worker.crowded
        result.doubtful = (result.doubtful or short) and not alone
        result.detail += f"\n{log}" if log and result.status != "passed" else ""
        result.seconds = round(time.monotonic() - start, 1)
        self.journal.add(result)
        self._hear(self, result)

    def _measure(
        self, task: Task, ticket: Ticket, coming: Sequence[Task], worker: Any, afresh: bool
    ) -> Result:
        course = Course(self._driver, ticket, lambda _: None)
        ahead = [x.work.job for x in coming if isinstance(x.work, Ticket) and not x.excluded]
        course.order.ahead = ahead if self._single else ahead[:1]
        course.order.excluded += task.excluded
        if afresh:
            course.order.history = []
        return _result_of(course.follow(worker), course.failures, ticket.label.baseline)


def _result_of(outcome: Outcome, failures: Sequence[Trace], baseline: str) -> Result:
    faults = [text for text in map(failure_in, failures) if TOO_LARGE not in text]
    earlier = outcome.failures > len(failures) and TOO_LARGE not in outcome.remark  # if resumed
    died = outcome.worker_spent or "outside the solution" in outcome.remark
    if faults or earlier or died:
        detail = "\n".join(faults[:3]) or outcome.remark
        return Result(status="failed", detail=detail, doubtful=died or "the worker died" in detail)
    return Result(
        status="passed" if outcome.sizes and not outcome.by_reference else "unchecked",
        detail=outcome.remark,
        baseline=REFERENCE if outcome.by_reference else baseline,
        ratios=[round(each, 3) for each in outcome.device_ratios],
        wins=max(outcome.eager_wins, outcome.captured_wins),
    )


def _by_value(tasks: Sequence[Task]) -> list[Task]:
    """Within a stage, each kernel's first task comes before any kernel's second."""
    seen: Counter[tuple[str, str]] = Counter()

    def rank(task: Task) -> tuple[int, int]:
        seen[task.stage, task.kernel] += 1
        return STAGES.index(task.stage), seen[task.stage, task.kernel]

    return sorted(tasks, key=rank)


def _longest_first(task: Task) -> int:
    return -task.work.points if isinstance(task.work, Ticket) else 0


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatch.fnmatchcase(name, f"*{each}*") for each in patterns)
