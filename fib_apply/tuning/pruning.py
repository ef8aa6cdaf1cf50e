"""Takes out of a dataset what one `fib-apply tune` has added, and that decides nothing."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import orjson

from fib_apply import settings
from fib_apply.data import SafetensorsInput, TraceSet, files, limits
from fib_apply.data.counts import counts_path, read_counts
from fib_apply.evidence import index
from fib_apply.evidence.currency import Finding, finding_in
from fib_apply.evidence.pruning import Records
from fib_apply.evidence.records import REFERENCE, UNREADABLE
from fib_apply.report.traced import Traced, representatives


def drop_workloads(
    dataset: TraceSet, traced: Sequence[Traced], earlier: Collection[tuple[str, str]]
) -> None:
    """Ladders span them. A dataset's own solutions are measured on more, so theirs stay."""
    kept = {(x.definition, x.workload.uuid) for x in representatives(traced)}.union(earlier)
    idle = defaultdict(list)
    for name, workload, *_ in traced:
        if (name, workload.uuid) not in kept and not dataset.solutions.get(name):
            idle[name].append(workload)
    root = dataset.root
    assert root
    for name, workloads in idle.items():
        definition, uuids = dataset.definitions[name], {each.uuid for each in workloads}
        with files.locked(root):
            path = files.record_path(root, "workloads", definition.op_type, name, ".jsonl")
            _keep_lines(path, lambda text: orjson.loads(text)["workload"]["uuid"] not in uuids)  # noqa: B023
            counts = read_counts(path := counts_path(root, definition))
            left = {uuid: count for uuid, count in counts.items() if uuid not in uuids}
            files.write_atomic(path, orjson.dumps(left))
            inputs = (spec for each in workloads for spec in each.inputs.values())
            for blob in {spec.path for spec in inputs if isinstance(spec, SafetensorsInput)}:
                files.blob_path(root, blob).unlink(missing_ok=True)


def drop_evidence(dataset: TraceSet, traced: Sequence[Traced], since: str) -> None:
    """Of the shipped kernels' sweeps that began `since` then. Failures stay."""
    root = dataset.root
    assert root
    for name in {each.definition for each in traced}:
        op_type = dataset.definitions[name].op_type
        path = files.record_path(root, "evidence", op_type, name, ".jsonl")
        capacities = {each.call.size.capacity for each in traced if each.definition == name}
        sweeps: dict[str, dict[bytes, Finding]] = defaultdict(dict)
        for _, text in files.read_lines(path) if path.exists() else ():
            with contextlib.suppress(*UNREADABLE):
                if (found := finding_in(text)) and found.evidence.sweep >= since:
                    sweeps[found.evidence.sweep][text] = found
        if idle := {text for each in sweeps.values() for text in _idle(each, capacities)}:
            with files.locked(root):
                _keep_lines(path, lambda text: text not in idle)
    index.refresh(root)


def _idle(sweep: dict[bytes, Finding], capacities: Collection[int]) -> list[bytes]:
    """The configuration that was measured everywhere stays whole, to overrule older sweeps."""
    failed = [x.evidence.config for x in sweep.values() if not x.evidence.device]
    passes = {text: x for text, x in sweep.items() if x.evidence.config not in failed}
    if not passes or any(each.evidence.form == REFERENCE for each in passes.values()):
        return []
    records = Records([x.evidence for x in passes.values()], settings.min_speedup(), capacities)
    widest = max(records.records.values(), key=len)
    kept = records.deciding({*map(id, widest)})
    return [text for text, each in passes.items() if id(each.evidence) not in kept]


def _keep_lines(path: Path, wanted: Callable[[bytes], bool]) -> None:
    """The others stay byte for byte, since a running server knows where its records lie."""
    kept = []
    for line in files.read_bytes(path, limits.FILE_BYTES).splitlines(keepends=True):
        with contextlib.suppress(*UNREADABLE):
            if not wanted(line.strip()):
                continue
        kept.append(line)
    files.write_atomic(path, b"".join(kept))
