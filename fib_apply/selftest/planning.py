"""Finds one host's tasks, in a worker. Those of no host are the kernels' own."""

import dataclasses
import functools
import importlib.util
import pickle
import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from fib_apply import hardware
from fib_apply.adapters.base import Adapter, Form, adapters
from fib_apply.adapters.hosts import version_of
from fib_apply.bench.harness.through_adapter import load_host, site_of
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.jobs import Job
from fib_apply.bench.scheduling.messages import DefinitionBundle
from fib_apply.errors import Declined
from fib_apply.evidence.records import REFERENCE, toolchain_versions
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.selftest import checks, concurrency, problems
from fib_apply.selftest.problems import OpProblem, Shape
from fib_apply.selftest.results import (
    ABSENT,
    ADAPTERS,
    CONCURRENCY,
    KERNELS,
    SHAPES,
    HostPlan,
    Task,
)
from fib_apply.version import VERSION

LONG_CALLS, QUICK_CALLS = 20_000, 4_000


def plan(host: str, quick: bool) -> HostPlan:
    planner = _TaskPlanner(quick)
    facts = planner.add_host(host) if host else planner.add_kernels()
    return HostPlan(planner.tasks, facts, planner.bundles)


class _TaskPlanner:
    def __init__(self, quick: bool) -> None:
        self.gpu = hardware.identify(hardware.default_index())
        self.on_gpu, self.quick = self.gpu.arch != "cpu", quick
        self.tasks: list[Task] = []
        self.bundles: list[DefinitionBundle] = []
        self._at_length: set[str] = set()  # kernels

    def add_kernels(self) -> dict[str, str]:
        for kernel in kernels().values():
            samples, count = problems.by_name(kernel), len(kernel.space(self.gpu.arch))
            if not samples:
                self.tasks.append(Task(KERNELS, kernel.stem, None, "it does not run on this GPU"))
                continue
            pairs = [(s, c) for s in range(len(samples)) for c in range(count)]
            if not self.on_gpu:
                pairs = pairs[:count]
            elif self.quick:  # each sample and each configuration once
                pairs = [(n % len(samples), n % count) for n in range(max(len(samples), count))]
            for sample, number in pairs:
                subject = f"{kernel.stem} #{number} on {samples[sample].op.name} ({sample})"
                self._add(KERNELS, subject, checks.check, samples[sample], number)
            if not problems.is_adapted(kernel):
                self._add_concurrency(kernel.stem, samples[0])
        self._add_shapes([x for x in problems.standard_shapes() if x.origin.form == REFERENCE])
        machine = {"gpu": self.gpu.name, "model": self.gpu.model, "fib-apply": VERSION}
        return machine | {"python": platform.python_version()} | toolchain_versions()

    def add_host(self, name: str) -> dict[str, str]:
        if not importlib.util.find_spec(name):
            return {name: ABSENT}
        obstacle, shapes = load_host(name), []
        for adapter in (each for each in adapters().values() if each.host.name == name):
            if reason := obstacle or _obstacle(adapter):
                self.tasks.append(Task(ADAPTERS, adapter.name, None, reason))
            else:
                self._add_adapter(adapter)
                shapes += problems.shapes_of(adapter)
        self._add_shapes(shapes)
        return {name: "cannot be imported" if obstacle else version_of(name) or "installed"}

    def _add_adapter(self, adapter: Adapter) -> None:
        found = problems.through(adapter)
        for each in found:
            self._add(ADAPTERS, _subject(each.form, each.op.name), checks.check, each, 0)
        if not found:
            self.tasks.append(Task(ADAPTERS, adapter.name, None, "no shipped kernel serves it"))
        for each in concurrency.problems_of(adapter):
            self._add_concurrency(f"{adapter.name} on {each.op.name}", each)

    def _add_concurrency(self, subject: str, problem: OpProblem) -> None:
        functions: dict[str, Callable[[OpProblem], None]] = {
            "in threads": concurrency.in_threads,
            "under an old graph": concurrency.after_its_route,
        }
        if problem.form != REFERENCE and adapters()[problem.form.adapter].parts:
            functions["merged in a graph"] = concurrency.merged
        if problem.kernel not in self._at_length:
            self._at_length.add(problem.kernel)
            calls = QUICK_CALLS if self.quick else LONG_CALLS
            length = functools.partial(concurrency.at_length, calls=calls)
            functions["at some length" if self.quick else "at length"] = length
        for name, function in functions.items():
            if self.on_gpu:
                self._add(CONCURRENCY, f"{subject}, {name}", checks.concurrently, function, problem)
            else:
                self.tasks.append(Task(CONCURRENCY, f"{subject}, {name}", None, "it needs a GPU"))

    def _add(self, stage: str, subject: str, function: Any, *arguments: Any) -> None:
        kernel = next(each.kernel for each in arguments if isinstance(each, OpProblem))
        work = pickle.dumps(functools.partial(function, *arguments))
        self.tasks.append(Task(stage, subject, work, kernel=kernel))

    def _add_shapes(self, shapes: Sequence[Shape]) -> None:
        measured, by_op = set(), defaultdict(list)
        for shape in shapes:
            by_op[shape.op].append((shape.workload, None))
        for op, workloads in by_op.items():
            definition = problems.definition_of(op)
            bundle = DefinitionBundle(definition, workloads, [], b"{}")
            tickets = planning.plan(bundle, problems.no_blob, lambda _: None).tickets
            for ticket in tickets:
                job: Job = pickle.loads(ticket.job)
                if not self.on_gpu and job.name in measured:
                    continue  # an interpreted kernel is slow, and its times mean nothing
                measured.add(job.name)
                given = [each for each in job.points if each.workload.fib_apply]
                points = (given if self.quick else job.points) if self.on_gpu else job.points[:1]
                work = pickle.dumps(dataclasses.replace(job, points=points))
                others = kernels()[job.name].space(self.gpu.arch)[1:] if self.quick else []
                subject = _subject(job.form, definition.name) + ", roughly" * self.quick
                ticket = dataclasses.replace(ticket, job=work)
                self.tasks.append(Task(SHAPES, subject, ticket, "", [*map(dict, others)], job.name))
            if tickets:
                self.bundles.append(bundle)


def _obstacle(adapter: Adapter) -> str:
    try:
        site_of(Form(adapter.name, (), ""))
    except Declined as reason:
        return str(reason).replace(f"the {adapter.name} adapter", "it")
    return ""


def _subject(form: Form, op: str) -> str:
    details = " ".join([form.backend, *form.flags]).strip()
    return f"{form.adapter}{details and f' ({details})'} on {op}"
