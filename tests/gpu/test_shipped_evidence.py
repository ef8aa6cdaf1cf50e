"""Each shipped configuration passes every edge case, at each size that its evidence spans.

Each worker takes up to 10 GB, and one at a time 18 more.
"""

import functools
from collections import defaultdict
from unittest import mock

import pytest
import torch
from filelock import FileLock

from fib_apply import hardware, settings
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness import on_edges
from fib_apply.bench.scheduling import planning
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import TraceSet
from fib_apply.errors import Declined
from fib_apply.evidence.records import Evidence

SHIPPED = TraceSet.from_path(settings.SHIPPED_DATASET)
PARTS = 4  # of a definition's sizes, for as many workers


@functools.cache
def problems(name):
    """Each problem of the standard ladders, with the configurations that may serve it."""
    standard, measured, found = JobFilter(TraceSet(None), [name], []), defaultdict(list), {}
    for trace in SHIPPED.traces[name]:
        each = Evidence.model_validate(trace.evaluation.fib_apply)
        measured[trace.solution, str(each.op), each.form, (*each.config.items(),)].append(each)
    fetch = functools.partial(standard.blob, name)
    for job in planning._Planner(standard.bundles[0], fetch, mock.Mock()).jobs():
        for (kernel, _, form, config), records in measured.items():
            if form == job.form and records[0].op == job.op.constants:
                for case in (each.case for each in job.points if spans(records, job.size(each))):
                    found.setdefault((job.op, case), {})[kernel, config] = None
    return [*found.items()]


def spans(records, size):
    pairs = ((size.rows, [x.rows for x in records]), (size.length, [x.length for x in records]))
    return all(min(values) <= value <= max(values) for value, values in pairs)


@pytest.mark.slow
@pytest.mark.usefixtures("flashinfer")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("name", sorted(SHIPPED.traces))
def test_every_edge(name, part, tmp_path_factory):
    if hardware.identify(hardware.default_index()).arch != "sm90":
        pytest.skip("the shipped configurations are for Hopper")
    far, seen = FileLock(tmp_path_factory.getbasetemp().parent / "far.lock"), set()
    assert problems(name)
    for (op, case), configurations in problems(name)[part::PARTS]:
        for edge in op.edges(case):
            due = {(op, edge.name, edge.case, *each) for each in configurations} - seen
            seen |= due
            with far if edge.far else mock.MagicMock():
                check(op, edge, [Candidate(kernel, "", dict(x)) for *_, kernel, x in due])
        torch.cuda.empty_cache()


def check(op, edge, candidates):
    with on_edges.harness_on(op, edge) as (harness, bands):
        for candidate in candidates:
            try:
                with bands:
                    (call,) = harness.substituted(candidate)
            except Declined:  # as such a call would be
                continue
            try:
                Checker().check(harness, call, given=bands)
            except Exception as error:
                pytest.fail(f"{candidate.config}, {edge.name}, {op.axes(edge.case)}: {error}")
