"""The calls that a dataset's workloads were traced from, and how often each was made."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fib_apply import hardware, ops
from fib_apply.adapters.base import Call
from fib_apply.bench.harness.inputs import stored_inputs
from fib_apply.data import TraceSet, Workload, files
from fib_apply.data.counts import Counts
from fib_apply.evidence.records import REFERENCE
from fib_apply.tracing import workloads

MOST_FREQUENT = 4  # workloads of an op that are worth measuring besides its ladder


class Traced(NamedTuple):
    definition: str
    workload: Workload
    call: Call
    counted: Counter[str]


def counted_workloads(
    dataset: TraceSet, counts: Counts
) -> Iterator[tuple[str, Workload, Counter[str]]]:
    """Each workload that `counts` names, once, with its definition's name and its count."""
    for name, traces in dataset.workloads.items():
        for uuid, workload in {trace.workload.uuid: trace.workload for trace in traces}.items():
            if (name, uuid) in counts:
                yield name, workload, counts[name, uuid]


def traced_calls(dataset: TraceSet, counts: Counts) -> Iterator[Traced]:
    """The counted workloads that are of adapted calls."""
    for name, workload, count in counted_workloads(dataset, counts):
        if dataset.root and (call := call_of(dataset.root, workload)):
            yield Traced(name, workload, call, count)


def representatives(traced: Iterable[Traced]) -> list[Traced]:
    """For each op and form: the most frequent, and the extremes, between which ladders run."""
    groups = defaultdict(list)
    kept: dict[tuple[str, str], Traced] = {}
    for each in sorted(traced, key=lambda x: (-x.counted.total(), x.call.size)):
        groups[each.definition, each.call.op, each.call.form].append(each)
    for group in groups.values():
        ends = [end(group, key=lambda x: x.call.size[n]) for n in range(3) for end in (min, max)]
        by_rows = {each.call.size.rows: each for each in reversed(group)}
        frequent = [each for each in group if by_rows[each.call.size.rows] is each][:MOST_FREQUENT]
        kept |= {(x.definition, x.workload.uuid): x for x in frequent + ends}
    return [*kept.values()]


def call_of(root: Path, workload: Workload) -> Call | None:
    """None unless it is of an adapted call, and can be read."""
    try:
        origin = workloads.Origin.model_validate(workload.fib_apply)
        op = ops.from_constants(origin.op)
        stored = stored_inputs(workload, lambda path: files.read_blob(root, path))
        size = op.size(op.case(workload.axes, stored))._replace(capacity=origin.capacity)
    except Exception:  # a dataset can be wrong in any way, and `run` says how
        return None
    call = Call(op, origin.form, size, hardware.default_index())
    return None if call.form == REFERENCE else call
