"""Writes traced definitions, workloads and call counts to a dataset that other processes share."""

import codecs
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Any

import orjson

from fib_apply.data import files, limits
from fib_apply.data.counts import counts_path, read_counts
from fib_apply.data.definition import Definition, same_interface
from fib_apply.data.dialects import parse
from fib_apply.data.journal import Journal, Note, Row, Subject
from fib_apply.data.trace import Trace
from fib_apply.data.workload import SafetensorsInput, Workload


class WorkloadFile:
    """What a file of workloads holds, as others add to it. Its user holds the dataset's lock."""

    blob_bytes: int  # as of the last `uuids`
    _offset: int  # the end of the last whole line that was read
    _last_line: bytes

    def __init__(self, root: Path, path: Path) -> None:
        self.path, self._root = path, root
        self._forget()

    def uuids(self) -> Set[str]:
        """Reads only what is new in the file."""
        try:
            limits.require_size(self.path, limits.FILE_BYTES)
            with open(self.path, "rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # it has been replaced
                    self._forget()
                    file.seek(0)
                for line in files.lines_of(file):
                    self._enter(line)
                    if line.endswith(b"\n") and len(line) <= limits.RECORD_BYTES:
                        self._offset, self._last_line = file.tell(), line
        except FileNotFoundError:
            self._forget()
        return self._uuids

    def _forget(self) -> None:
        self._offset = self.blob_bytes = 0
        self._last_line = b""
        self._uuids: set[str] = set()

    def _enter(self, line: bytes) -> None:
        # A torn line may show a uuid, but its workload has yet to be written.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OSError):
            workload = orjson.loads(line.removeprefix(codecs.BOM_UTF8))["workload"]
            if workload["uuid"] not in self._uuids:
                self._uuids.add(workload["uuid"])
                for blob in {spec.get("path") for spec in workload["inputs"].values()} - {None}:
                    self.blob_bytes += os.path.getsize(files.blob_path(self._root, blob))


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
