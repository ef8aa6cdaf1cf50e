"""Which of a dataset's workloads are to be measured, and in which order."""

import contextlib
import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fib_apply import hardware, settings
from fib_apply.adapters.base import Call, Form, adapters
from fib_apply.data import Trace, TraceSet, files, reader
from fib_apply.data.trace_set import counts_of
from fib_apply.dispatch import active
from fib_apply.evidence import records
from fib_apply.evidence.table import Table
from fib_apply.kernels.launch.catalog import kernels, kernels_for
from fib_apply.ops.base import Op
from fib_apply.report.traced import Traced, representatives, traced_calls

FOLDER = ".autotune"  # in a dataset: locks, and what was measured in vain
# A call's worth, in weights that it could have read: a launch takes as long as some millions.
LAUNCH, ATTENTION = 4 << 20, 32 << 20


class DueWork(NamedTuple):
    """Of one definition."""

    workloads: list[Traced]
    least_rows: int  # engines capture their largest batch first, and the smaller ones follow
    worth: int


def is_measurable(call: Call) -> bool:
    """Whether a shipped kernel may serve it, and is meant for so many rows."""
    if not _has_kernel(call.op, call.form._replace(flags=())):
        return False
    ladder = call.op.ladder([call.size], call.device == hardware.CPU_INDEX)
    return any(call.op.size(case).rows >= call.size.rows for case in ladder)


@functools.lru_cache(1024)
def _has_kernel(op: Op, form: Form) -> bool:
    found = kernels_for(op, adapters()[form.adapter].kernel_operands(op))
    return any(not settings.why_left_out(each.name, op.name) for each in found)


class TracedCalls:
    """What has been traced, for the hosts that this process has loaded."""

    def __init__(self, root: Path, device: int) -> None:
        self._root, self._device = root, device
        self._dataset = TraceSet(root, reader.read_definitions(root))
        for *_, trace in reader.read_traces(root, [], ["workloads"]):
            self._dataset.workloads.setdefault(trace.definition, []).append(trace)
        loaded = {
            site.adapter.name
            for site in active.sites
            if not site.adapter.host.setting or settings.toggle(site.adapter.host.setting)
        }
        self._traced = [
            each._replace(call=replace(each.call, device=device))
            for each in traced_calls(self._dataset, counts_of(self._dataset))
            if each.call.form.adapter in loaded
        ]

    def due(self) -> dict[str, DueWork]:
        """By definition, the most valuable first."""
        table, found = Table(self._root, settings.min_speedup()), defaultdict(list)
        for each in self._lacking(table, self._traced):
            found[each.definition].append(each)
        due = {
            name: DueWork(
                representatives(listed),
                min(table.measured_below(each.call) for each in listed),
                sum(map(_worth, listed)),
            )
            for name, listed in sorted(found.items())
        }
        return dict(sorted(due.items(), key=lambda item: -item[1].worth))

    def dataset_of(self, due: dict[str, DueWork]) -> TraceSet:
        """With those workloads alone, and none of the dataset's own solutions."""
        workloads = {
            name: [Trace(definition=name, workload=x.workload) for x in each.workloads]
            for name, each in due.items()
        }
        return TraceSet(self._root, self._dataset.definitions, workloads=workloads)

    def give_up(self, definition: str) -> bool:
        """On what still lacks evidence now that it was measured, lest each start try again."""
        own = [each for each in self._traced if each.definition == definition]
        left = self._lacking(Table(self._root, settings.min_speedup()), own)
        for each in left:
            files.append_lines(self._in_vain(each.call.form), [f"{each.workload.uuid}\n".encode()])
        return bool(left)

    def _lacking(self, table: Table, traced: Iterable[Traced]) -> list[Traced]:
        @functools.cache
        def given_up(form: Form) -> set[bytes]:
            with contextlib.suppress(OSError):
                return {text.strip() for _, text in files.read_lines(self._in_vain(form))}
            return set()

        return [
            each
            for each in traced
            if table.lacks(each.call)
            and each.workload.uuid.encode() not in given_up(each.call.form)
            and is_measurable(each.call)
        ]

    def _in_vain(self, form: Form) -> Path:
        """Another GPU, version or kernel gets another try."""
        versions = sorted(records.versions_for(form, records.installed_versions()).items())
        digests = [each.digest for each in kernels().values()]
        facts = hardware.identify(self._device).model, versions, digests
        name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        return files.path_inside(self._root, f"{FOLDER}/in-vain-{name}")


def _worth(traced: Traced) -> int:
    op, size = traced.call.op, traced.call.size
    attends, calls = size.capacity > 0 or size.length != 1, max(traced.counted.total(), 1)
    if adapters()[traced.call.form.adapter].parts:  # it serves only once its parts do
        return calls
    return calls * (LAUNCH + op.weight_elements + ATTENTION * attends)
