"""Builds a frozen dataset's binaries, by having apply serve its workloads from empty caches.

So they are the very ones that a server will ask for. This executes the dataset's solutions.
"""

import contextlib
import functools
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fib_apply import api, builders, hardware, settings
from fib_apply.apply.runtime import ApplyRuntime
from fib_apply.bench.harness.base import default_device
from fib_apply.bench.harness.inputs import Inputs, stored_inputs
from fib_apply.bench.harness.references import reference_of
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.jobs import Job, Point, ReferenceJob
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.data import TraceSet
from fib_apply.errors import BUILDING, Priority
from fib_apply.evidence.records import REFERENCE
from fib_apply.evidence.table import Table
from fib_apply.kernels.launch import background, prebuilt
from fib_apply.log import summarise

MOST_ROUNDS = 12  # a solution's kernels are found one at a time


def prebuild(source: Path, frozen: Path, scratch: Path) -> tuple[Path | None, int, list[str]]:
    """The archive, its number of binaries, and what is missing. In a worker with empty caches."""
    copy = shutil.copytree(frozen, scratch / "dataset")  # a failed check would be written to it
    dataset = TraceSet.from_path(source)
    selection = JobFilter(dataset, [*dataset.traces, *dataset.workloads], [], strict=False)
    builder = _Builder(selection, copy)
    calls = [*builder.calls()]
    if any(isinstance(job, Job) and job.op.draws for job, _ in calls):
        os.environ[settings.SAMPLING] = "1"  # whoever serves may allow draws
    with torch.no_grad(), builder.runtime:
        for _ in range(MOST_ROUNDS):
            calls = [each for each in calls if builder.serve(*each)]
            background.hurry()
            api.wait_for_builds()
            if not calls:
                break
    errors = (each.exception() for each in (*background.builds(), *builders.builds.values()))
    notes = [*builder.notes, *(f"a build failed: {error}" for error in errors if error)]
    if not builder.has_winners:
        return None, 0, notes
    return *prebuilt.pack(frozen), notes


class _Builder:
    def __init__(self, selection: JobFilter, root: Path) -> None:
        self._selection, self.runtime = selection, ApplyRuntime(root)
        self._winners = functools.cache(Table(root, settings.min_speedup()).winners)
        self._model = hardware.identify(hardware.default_index()).model
        self.notes: dict[str, None] = {}

    @property
    def has_winners(self) -> bool:
        return bool(api.stats()["hits"] or len(background.builds()) > 1 or builders.builds)

    def calls(self) -> Iterator[tuple[Job | ReferenceJob, Point]]:
        """The traced sizes and their ladders, once for each form."""
        for bundle in self._selection.bundles:
            fetch = functools.partial(self._selection.blob, bundle.definition.name)
            tickets = planning.plan(bundle, fetch, lambda _: None).tickets
            jobs = [pickle.loads(each.job) for each in tickets]
            for job in {(getattr(x, "op", None), x.form): x for x in jobs}.values():
                yield from ((job, point) for point in job.points)

    def serve(self, job: Job | ReferenceJob, point: Point) -> bool:
        """Returns whether it has to wait for a build, after which it may need another."""
        try:
            adapted = isinstance(job, Job) and job.form != REFERENCE
            call = self._adapted(job, point) if adapted else self._by_name(job, point)
            before = _put_off()
            call()
            call()  # the first may only have warmed up the original
            return _put_off() > before or not api.wait_for_builds(0)
        except Exception as error:
            self.notes[f"{job.definition.name} is incomplete: {summarise(error)}"] = None
            return False

    def _adapted(self, job: Any, point: Point) -> Callable[[], Any]:
        harness = AdapterHarness(job.op, job.form, point.case)
        # A server's first call has all of them built, and its graphs may choose otherwise.
        for capacity in {0, *(each.capacity for each in job.points)}:
            for winner in self._winners(self._model, job.op, harness.form(), capacity):
                with contextlib.suppress(Exception):  # it may be a winner at other sizes only
                    if not winner.solution and torch.cuda.is_available():
                        background.build(harness.launches(winner), Priority.ASKED)
        site = harness.site
        if site.adapter.parts:  # a chain is never called, but its route foresees builds too
            return functools.partial(site.route, site.read(*harness.setup.calls[0][0])[0])
        return harness.calls_of(site.wrapper)[0]

    def _by_name(self, job: Job | ReferenceJob, point: Point) -> Callable[[], Any]:
        definition, device = job.definition, default_device()
        if isinstance(job, Job):
            values = job.op.inputs(point.case, device)
        else:
            stored = stored_inputs(
                point.workload, functools.partial(self._selection.blob, definition.name)
            )
            (inputs := Inputs(definition, point.workload.axes, stored, device)).refill(None)
            values = inputs.values
        reference = reference_of(definition)

        def fallback(*given: Any) -> Any:
            results = reference(dict(zip(definition.inputs, given, strict=True)))
            return results[0] if len(results) == 1 else results

        arguments = tuple(values[name] for name in definition.inputs)
        return functools.partial(self.runtime.dispatch, definition.name, arguments, {}, fallback)


def _put_off() -> int:
    return api.stats()["declined"].get(BUILDING, 0)
