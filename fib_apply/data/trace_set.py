"""A dataset in memory, and additions to it."""

from __future__ import annotations

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from fib_apply.data import files, limits, runnable
from fib_apply.data.counts import Counts, counts_path, read_counts
from fib_apply.data.definition import Definition
from fib_apply.data.reader import (
    NamedRecords,
    Problem,
    collector_paused,
    flawed,
    misfiled,
    read_traces,
)
from fib_apply.data.recovery import recover_into
from fib_apply.data.solution import Solution
from fib_apply.data.trace import Performance, Trace
from fib_apply.data.workload import Workload
from fib_apply.settings import dataset_path

if TYPE_CHECKING:
    import torch


@dataclass
class TraceSet:
    """Records by definition name. Additions are also written under `root`, if there is one."""

    root: Path | None = None
    definitions: dict[str, Definition] = field(default_factory=dict)
    solutions: dict[str, list[Solution]] = field(default_factory=dict)
    workloads: dict[str, list[Trace]] = field(default_factory=dict)
    traces: dict[str, list[Trace]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.root = None if self.root is None else Path(self.root)
        self._definition_files = NamedRecords(Definition)
        self._solution_files = NamedRecords(Solution)
        self._solution_by_name: dict[str, Solution] = {}
        for solution in itertools.chain(*self.solutions.values()):
            if solution.name in self._solution_by_name:
                raise ValueError(f"Duplicate solution name {solution.name!r}")
            self._solution_by_name[solution.name] = solution

    @classmethod
    def from_path(cls, path: str | os.PathLike[str] | None = None) -> TraceSet:
        """Read the dataset at `path`, by default FIB_DATASET_PATH. An absent folder is created."""
        root = dataset_path(path)
        root.mkdir(parents=True, exist_ok=True)
        recover(root)
        dataset = cls(root)
        with collector_paused():
            dataset._read()
        return dataset

    @property
    def definitions_path(self) -> Path:
        return self._folder / "definitions"

    @property
    def solutions_path(self) -> Path:
        return self._folder / "solutions"

    @property
    def workloads_path(self) -> Path:
        return self._folder / "workloads"

    @property
    def traces_path(self) -> Path:
        return self._folder / "traces"

    @property
    def blob_path(self) -> Path:
        return self._folder / "blob"

    @property
    def blob_workloads_path(self) -> Path:
        return self.blob_path / "workloads"

    def get_solution(self, name: str) -> Solution | None:
        return self._solution_by_name.get(name)

    def filter_traces(
        self, def_name: str, atol: float | None = None, rtol: float | None = None
    ) -> list[Trace]:
        """The passed traces whose largest errors are within both limits.

        A limit that is not given is 0.01 for an imported trace, as in flashinfer-bench. Our own
        need none: they passed limits that suit their dtype, and 0.01 is below bfloat16's rounding.
        """
        return [trace for trace in self.traces.get(def_name, ()) if _within(trace, atol, rtol)]

    def get_best_trace(
        self,
        def_name: str,
        axes: Mapping[str, int] | None = None,
        max_abs_error: float | None = None,
        max_rel_error: float | None = None,
    ) -> Trace | None:
        """Of the filtered traces whose workload has all of `axes`, the one of highest speedup."""
        candidates = [
            trace
            for trace in self.filter_traces(def_name, max_abs_error, max_rel_error)
            if (axes or {}).items() <= trace.workload.axes.items()
        ]
        return max(candidates, key=lambda trace: _timings(trace).speedup_factor, default=None)

    def summary(self) -> dict[str, Any]:
        traces = list(itertools.chain(*self.traces.values()))
        passed = [trace for trace in traces if trace.is_successful()]
        latencies = [latency for trace in passed if (latency := _timings(trace).latency_ms)]
        return {
            "total": len(traces),
            "passed": len(passed),
            "failed": len(traces) - len(passed),
            "min_latency_ms": min(latencies, default=None),
            "max_latency_ms": max(latencies, default=None),
            "avg_latency_ms": fmean(latencies) if latencies else None,
        }

    def to_dict(self) -> dict[str, Any]:
        def plain(groups: Mapping[str, Iterable[Solution | Trace]]) -> dict[str, Any]:
            return {
                name: [record.model_dump(mode="json") for record in records]
                for name, records in groups.items()
            }

        return {
            "definitions": {
                name: definition.model_dump(mode="json")
                for name, definition in self.definitions.items()
            },
            "solutions": plain(self.solutions),
            "workload": plain(self.workloads),  # Singular, as in flashinfer-bench.
            "traces": plain(self.traces),
        }

    def why_not_runnable(self, definition_name: str, workload: Workload) -> str | None:
        """Why `workload` cannot be benchmarked, or None if it can."""
        if definition_name not in self.definitions:
            return f"definition {definition_name} is absent"
        return runnable.why_not_runnable(self.root, self.definitions[definition_name], workload)

    def add_definition(self, definition: Definition) -> bool:
        """Add `definition` unless its name is taken, here or on disk. True if it was added."""
        name = definition.name
        if self.root is None:
            is_new = name not in self.definitions
            self.definitions.setdefault(name, definition)
            return is_new
        with files.locked(self.root):
            usual = files.definition_name(definition)
            if stored := self._definition_files.find(
                self.definitions_path, name, self.root / usual
            ):
                self.definitions.setdefault(name, stored[1])
                return False
            if self.definitions.get(name, definition) != definition:
                return False
            files.write_new(self.root, usual, definition)
        self.definitions[name] = definition
        return True

    def add_solution(self, solution: Solution, *, replace: bool = False) -> None:
        """Add `solution`. A different one of the same name raises ValueError, unless replaced."""
        op_type = self._definition(solution.definition).op_type
        if not replace:
            _refuse_other(self.get_solution(solution.name), solution)
        if self.root is not None:
            with files.locked(self.root):
                usual = files.solution_name(solution, op_type)
                stored = self._solution_files.find(
                    self.solutions_path, solution.name, self.root / usual
                )
                if stored is None:
                    files.write_new(self.root, usual, solution)
                elif replace:
                    path = stored[0]  # A link to a file is itself replaced.
                    files.path_inside(self.root, path.parent.relative_to(self.root))
                    files.write_atomic(path, files.dump(solution, indent=2))
                else:
                    _refuse_other(stored[1], solution)
        self._remember_solution(solution)

    def add_workload_traces(self, traces: Iterable[Trace]) -> None:
        self._append("workloads", traces)

    def add_traces(self, traces: Iterable[Trace]) -> None:
        self._append("traces", traces)

    def add_evidence(self, traces: Iterable[Trace]) -> None:
        """As `add_traces`, but to evidence/, which flashinfer-bench does not read."""
        self._append("evidence", traces)

    def add_workload_blob_tensor(
        self,
        def_name: str,
        workload_uuid: str,
        tensors: Mapping[str, torch.Tensor],
        *,
        replace: bool = False,
    ) -> str:
        """Save a workload's tensors, and return the blob's path relative to the root."""
        import safetensors.torch

        # Copies, because safetensors refuses strided tensors and those that share storage.
        copies = {key: value.detach().cpu().contiguous().clone() for key, value in tensors.items()}
        content = safetensors.torch.save(copies)
        return self.add_workload_blob(def_name, workload_uuid, content, replace=replace)

    def add_workload_blob(
        self, def_name: str, workload_uuid: str, content: bytes, *, replace: bool = False
    ) -> str:
        """As `add_workload_blob_tensor`, given the safetensors file's bytes."""
        root = self._folder
        folder = f"blob/workloads/{files.safe_name(self._definition(def_name).op_type)}"
        stem = f"{def_name}_{workload_uuid}"
        path = files.record_path(root, folder, def_name, stem, ".safetensors")
        with files.locked(root):
            if path.exists() and not replace:
                raise ValueError(f"Blob {path} already exists")
            files.write_atomic(path, content)
        return path.relative_to(root).as_posix()

    def get_workload_blob_tensor(self, path_str: str) -> dict[str, torch.Tensor]:
        """A blob's tensors, on the CPU."""
        import safetensors.torch

        path = files.blob_path(self._folder, path_str)
        if not path.is_file():
            raise ValueError(f"File not found: {path}")
        limits.require_size(path, limits.BLOB_BYTES)
        return safetensors.torch.load_file(path)

    def backup_traces(self) -> None:
        """Move traces/ and evidence/ to <folder>_bak_<time>/. Traces in memory stay."""
        stamp = f"{datetime.now():%Y%m%d_%H%M%S}"
        with files.locked(self._folder):
            self.traces_path.mkdir(exist_ok=True)
            for folder in (self.traces_path, self._folder / "evidence"):
                if folder.exists():
                    folder.rename(files.unused(folder.with_name(f"{folder.name}_bak_{stamp}")))
            self.traces_path.mkdir()

    @property
    def _folder(self) -> Path:
        if self.root is None:
            raise ValueError("Root path is not set: this TraceSet is only in memory")
        return self.root

    def _definition(self, name: str) -> Definition:
        if name not in self.definitions:
            raise ValueError(f"Definition {name} not found in this TraceSet: add it first")
        return self.definitions[name]

    def _remember_solution(self, solution: Solution) -> None:
        if previous := self.get_solution(solution.name):
            self.solutions[previous.definition].remove(previous)
        self.solutions.setdefault(solution.definition, []).append(solution)
        self._solution_by_name[solution.name] = solution

    def _read(self) -> None:
        definitions = self._definition_files.scan(self.definitions_path, self.problems)
        self.definitions = {name: definition for name, (_, definition) in definitions.items()}
        self.problems += flawed(definitions.values())
        for _, solution in self._solution_files.scan(self.solutions_path, self.problems).values():
            self._remember_solution(solution)
        for _, _, _, trace in read_traces(self._folder, self.problems):
            self._remember_trace(trace)

    def _remember_trace(self, trace: Trace) -> None:
        groups = self.workloads if trace.is_workload_trace() else self.traces
        groups.setdefault(trace.definition, []).append(trace)

    def _append(self, folder: str, traces: Iterable[Trace]) -> None:
        batches: dict[tuple[str, str], list[Trace]] = {}
        for trace in traces:
            op_type = self._definition(trace.definition).op_type
            if cause := misfiled(trace, folder):
                raise ValueError(cause)
            batches.setdefault((op_type, trace.definition), []).append(trace)
        for (op_type, name), batch in batches.items():
            if self.root is not None:
                path = files.record_path(self.root, folder, op_type, name, ".jsonl")
                lines = [files.dump(trace) for trace in batch]
                with files.locked(self.root):
                    files.append_lines(path, lines)
            for trace in batch:
                self._remember_trace(trace)


def _within(trace: Trace, atol: float | None, rtol: float | None) -> bool:
    default = 1e-2 if trace.is_imported() else math.inf
    atol, rtol = (default if limit is None else limit for limit in (atol, rtol))
    errors = trace.evaluation.correctness if trace.evaluation and trace.is_successful() else None
    return bool(errors and errors.max_absolute_error <= atol and errors.max_relative_error <= rtol)


def _timings(trace: Trace) -> Performance:
    return (trace.evaluation.performance if trace.evaluation else None) or Performance()


def _refuse_other(existing: Solution | None, solution: Solution) -> None:
    if existing is not None and existing != solution:
        raise ValueError(f"Another solution is named {solution.name!r}: rename or replace it")


def counts_of(dataset: TraceSet) -> Counts:
    """Has an entry for every workload, counted or not."""
    counts: Counts = {}
    for name, traces in dataset.workloads.items():
        if dataset.root and (definition := dataset.definitions.get(name)):
            stored = read_counts(counts_path(dataset.root, definition))
            for trace in traces:
                counts[name, trace.workload.uuid] = Counter(stored.get(trace.workload.uuid, {}))
    return counts


def recover(root: Path, meanwhile: Callable[[float], None] | None = None) -> None:
    """Write to a dataset what ended processes have left in their journals."""
    recover_into(TraceSet(root), meanwhile)
