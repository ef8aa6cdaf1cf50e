"""What running a job involves, whether its solution is a shipped kernel or a dataset's own."""

import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from fib_apply.bench.harness import failure_log, timing
from fib_apply.bench.harness.inputs import start_from
from fib_apply.bench.harness.records import Recorder
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.bench.scheduling.messages import Order, Outcome
from fib_apply.log import summarise


class Spent(Exception):
    """This process can run nothing more. The driver knows why from the last `Attempt`."""


class JobRun(ABC):
    def __init__(self, job: Job | ReferenceJob, order: Order, send: Callable[[Any], None]) -> None:
        self.job, self.order, self.config, self.send = job, order, order.config, send
        self.on_gpu = torch.cuda.is_available()
        # The user's tolerances are not for shipped kernels.
        self.recorder = Recorder(job, order.config.tolerances if job.solution else {})
        self.remark, self.seed = "", 0
        self.occasion = ""  # what is unusual about the current inputs

    def run(self) -> Outcome:
        if reason := self._obstacle():
            if (spoiled := timing.device_is_spoiled()) or not (other := self._by_reference()):
                return Outcome(remark=f"not measured: {reason}", worker_spent=spoiled)
            outcome = other.run()
            remark = f"measured against the reference, as the original fails: {reason}"
            return dataclasses.replace(outcome, remark=outcome.remark or remark, by_reference=True)
        try:
            self._measure_all()
        except Spent:
            return Outcome(remark=self.remark, worker_spent=True)
        return self.recorder.outcome(self.remark)

    @abstractmethod
    def _prepare(self) -> None:
        """Raises if the baseline cannot run."""

    @abstractmethod
    def _by_reference(self) -> "JobRun | None":
        """The same job without its host, if the reference can stand in."""

    @abstractmethod
    def _measure_all(self) -> None: ...

    def _obstacle(self) -> str | None:
        try:
            self._prepare()
        except (Exception, SystemExit) as error:
            return summarise(error)
        return None

    def _points_left(self, measured: bool = False) -> dict[int, Point]:
        """By their numbers, the `measured` ones too if asked. A replay wants only its own."""
        uuid = self.config.replay and self.config.replay.partition(":")[2]
        return {
            number: point
            for number, point in enumerate(self.job.points)
            if uuid in (None, point.workload.uuid)
            and number not in self.order.abandoned
            and (measured or not self.recorder.has(point))
        }

    def _reseed(self) -> None:
        """All of one workload's inputs follow from the seed."""
        replay = self.config.replay
        self.seed = int(replay.partition(":")[0]) if replay else secrets.randbits(48)
        start_from(self.seed)

    def _advice(self, point: Point) -> str:
        return failure_log.advice(self.job.label, point, self.occasion, self.seed, self.config)
