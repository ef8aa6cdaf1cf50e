"""Writes traced definitions, workloads and call counts to a dataset that other processes share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import orjson

from fib_apply.data import files
from fib_apply.data.counts import counts_path, read_counts
from fib_apply.data.definition import Definition, same_interface
from fib_apply.data.dialects import parse
from fib_apply.data.journal import Journal, Note, Row, Subject
from fib_apply.data.trace import Trace
from fib_apply.data.workload import SafetensorsInput, Workload
from fib_apply.data.workload_file import WorkloadFile


class Writer:
    def __init__(self, dataset: Any, meanwhile: Callable[[float], None] | None = None) -> None:
        """`dataset` is a `TraceSet`, which itself uses this class as it loads.

        It need not have been read. It gains the definitions that are used.
        """
        self._root, self._dataset, self._meanwhile = dataset.root, dataset, meanwhile
        self._places: dict[Subject, tuple[Definition, WorkloadFile]] = {}

    def add(self, note: Note) -> bool:
        """Whether the dataset now has the workload. A cap may forbid it."""
        uuid, caps = note.workload["uuid"], note.subject.caps
        with files.locked(self._root, self._meanwhile):
            definition, workloads = self._place_of(note.subject)
            if uuid in (known := workloads.uuids()):
                return True
            if not caps.admit(definition.name, note.size, len(known), workloads.blob_bytes):
                return False
            inputs = {**note.workload["inputs"]}
            if note.keys:
                blob = note.blob if isinstance(note.blob, bytes) else note.blob()
                # Replaces any that a killed process left without its workload.
                path = self._dataset.add_workload_blob(definition.name, uuid, blob, replace=True)
                inputs |= {key: SafetensorsInput(path=path, tensor_key=key) for key in note.keys}
            workload = Workload.model_validate({**note.workload, "inputs": inputs})
            trace = Trace(definition=definition.name, workload=workload)
            if note.subject.other_name:
                files.append_lines(workloads.path, [files.dump(trace)])
            else:  # a call of `apply`, which a TraceSet in memory hears of too
                self._dataset.add_workload_traces([trace])
        return True

    def add_counts(self, subject: Subject, rows: Iterable[Row], journal: Journal) -> None:
        """Exactly once, wherever a kill lands. Only of workloads that the dataset has."""
        with files.locked(self._root, self._meanwhile):
            definition, workloads = self._place_of(subject)
            path = counts_path(self._root, definition)
            files.path_inside(self._root, path.relative_to(self._root))
            counts, added = read_counts(path), {row: row.unwritten() for row in rows}
            known = workloads.uuids()
            for row, pair in added.items():
                for kind, count in zip(("calls", "replays"), pair, strict=True):
                    if count and row.uuid in known:
                        entry = counts.setdefault(row.uuid, {})
                        entry[kind] = entry.get(kind, 0) + count
            committing = functools.partial(journal.committing, added)
            files.write_atomic(path, orjson.dumps(counts), committing)

    def _place_of(self, subject: Subject) -> tuple[Definition, WorkloadFile]:
        # Somebody may have deleted the dataset while the application runs.
        if subject not in self._places or not self._places[subject][1].path.exists():
            definition = self._ensure_definition(subject)
            name = definition.name
            path = files.record_path(self._root, "workloads", definition.op_type, name, ".jsonl")
            self._places[subject] = definition, WorkloadFile(self._root, path)
        return self._places[subject]

    def _ensure_definition(self, subject: Subject) -> Definition:
        """The dataset's, which is written if absent and never overwritten."""
        ours = parse(Definition, subject.definition.encode())
        for name in (ours.name, subject.other_name):
            self._dataset.add_definition(ours.model_copy(update={"name": name}))
            theirs: Definition = self._dataset.definitions[name]
            if not subject.other_name or (not theirs.flaws and same_interface(theirs, ours)):
                return theirs
        raise ValueError(f"other definitions have taken the name {ours.name}")
