"""Hands jobs to a worker process, replaces it when it dies, and alone writes to the dataset."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fib_apply import settings
from fib_apply.bench.messages import Attempt, Order, Outcome, Plan, Progress, Request
from fib_apply.data import EvaluationStatus, Trace, TraceSet, read_definitions, read_solutions
from fib_apply.errors import UserError


class _Worker:
    def __init__(self, request: Request) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "fib_apply.bench.worker", str(theirs.fileno())],
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,  # what solutions print must not mix with the results
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # so that its compilers can be ended with it
        )
        theirs.close()
        self.connection.send(request)

    def plan(self) -> Plan:
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            raise UserError(f"the worker died while reading the dataset: {self.stop()}") from None
        if isinstance(answer, UserError):
            raise answer
        assert isinstance(answer, Plan)
        return answer

    def stop(self) -> str:
        """Returns how it ended."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        status = self.process.wait()
        return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"


class Driver:
    """A context manager, which leaves no worker behind."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._worker: _Worker | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def start(self) -> Plan:
        root = self.request.root
        self._worker = _Worker(self.request)
        self.plan = self._worker.plan()
        self._dataset = TraceSet(root, read_definitions(root))
        self._own_solutions = {solution.name for solution in read_solutions(root)}
        for definition in self.plan.definitions:
            self._dataset.add_definition(definition)
        return self.plan

    def run(self, job: int, advance: Callable[[float], None]) -> Outcome:
        excluded: list[Mapping[str, int]] = []
        remark = ""
        while True:
            outcome, culprit = self._attempt(Order(job, excluded), advance)
            if not outcome.worker_spent:
                return Outcome(**{**vars(outcome), "remark": remark or outcome.remark})
            self._stop()
            if not culprit or culprit in excluded:
                return outcome
            excluded.append(culprit)  # the kernel's other configurations deserve their turn
            remark = remark or outcome.remark

    def _attempt(
        self, order: Order, advance: Callable[[float], None]
    ) -> tuple[Outcome, Mapping[str, int] | None]:
        """Also returns the configuration that was running last, if any."""
        if self._worker is None:
            self._worker = _Worker(self.request)
            if self._worker.plan().jobs != self.plan.jobs:
                raise UserError("the dataset gained or lost work during the run: run it again")
        connection, blame = self._worker.connection, None
        connection.send(order)
        while True:
            # flashinfer may compile for many minutes, so only solutions are held to the limit.
            if blame and not connection.poll(self.request.timeout_seconds):
                log = f"no answer in {self.request.timeout_seconds:g} s"
                return self._record_death(blame, EvaluationStatus.TIMEOUT, log)
            try:
                message = connection.recv()
            except (EOFError, ConnectionError):
                log = f"the worker died of {self._worker.stop()}"
                return self._record_death(blame, EvaluationStatus.RUNTIME_ERROR, log)
            if isinstance(message, Outcome):
                return message, _config_of(blame)
            if isinstance(message, Attempt):
                blame = message.blame
            elif isinstance(message, Progress):
                advance(message.done)
            else:
                self._store(message)

    def _record_death(
        self, blame: Trace | None, status: EvaluationStatus, log: str
    ) -> tuple[Outcome, Mapping[str, int] | None]:
        if blame and blame.evaluation:
            blame.evaluation.status, blame.evaluation.log = status, log
            self._store(blame)
        return Outcome(remark=f"{status.value}: {log}", worker_spent=True), _config_of(blame)

    def _store(self, trace: Trace) -> None:
        # In traces/, a best trace whose solution flashinfer-bench lacks would switch its apply off.
        own = trace.solution in self._own_solutions
        (self._dataset.add_traces if own else self._dataset.add_evidence)([trace])

    def _stop(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None


def child_environment(**variables: str) -> dict[str, str]:
    """For a Python that must import this very package, with only the toggles given here."""
    inherited = {k: v for k, v in os.environ.items() if k not in (settings.APPLY, settings.TRACING)}
    home = Path(settings.__file__).parents[1]
    if (home / "pyproject.toml").exists():  # a checkout, perhaps not installed
        paths = [inherited.get("PYTHONPATH"), str(home)]
        inherited["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return inherited | variables


def _config_of(trace: Trace | None) -> Any:
    return trace and trace.evaluation and (trace.evaluation.fib_apply or {}).get("config")
