"""Merges datasets into a folder. Merging again adds only what is new."""

import filecmp
import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import orjson

from fib_apply.data import files, limits
from fib_apply.data.counts import parse_counts
from fib_apply.data.definition import Definition
from fib_apply.data.reader import (
    NamedRecords,
    NamedT,
    Problem,
    collector_paused,
    describe,
    find_files,
    read_definitions,
    read_solutions,
    read_traces,
    reported,
)
from fib_apply.data.solution import Solution
from fib_apply.data.trace import Trace
from fib_apply.data.workload import CALL_FIELD, SafetensorsInput


class DatasetMerge:
    """A conflict between names raises ValueError before anything is written."""

    def __init__(self, roots: Sequence[Path], output: Path) -> None:
        self.skipped: list[Problem] = []
        self.absent: list[Problem] = []  # blobs that their own dataset lacks too
        self._output = output
        self._blobs: dict[tuple[Path, str], str] = {}
        roots = list(dict.fromkeys(root.resolve() for root in (output, *roots)))
        definitions = self._named(Definition, roots, "definitions")
        solutions = self._named(Solution, roots, "solutions")
        output.mkdir(parents=True, exist_ok=True)
        with files.locked(output), collector_paused():
            self._add_definitions(definitions)
            self._add_solutions(solutions)
            seen: set[Hashable] = set()
            for root in roots:
                self._add_lines(root, seen, is_output=root == roots[0])
            for root in roots[1:]:
                self._add_files(root, "counts", _merge_counts)
                # Or the merged evidence would bring back a solution that was banned or failed live.
                self._add_files(root, "bans", _copy_if_new)
                self._add_files(root, "failed_checks", _copy_if_new)

    def _named(
        self, kind: type[NamedT], roots: Sequence[Path], folder: str
    ) -> list[tuple[Path, NamedT]]:
        merged: dict[str, tuple[Path, NamedT]] = {}
        for root in roots:
            found = NamedRecords(kind).scan(root / folder, self.skipped)
            for name, (path, record) in found.items():
                first_path, first = merged.setdefault(name, (path, record))
                if _meaning(first) != _meaning(record):
                    raise ValueError(f"{first_path} and {path} differ, yet are both {name!r}")
                extra = {**(record.model_extra or {}), **(first.model_extra or {})}
                merged[name] = first_path, first.model_copy(update=extra)
        return list(merged.values())

    def _add_definitions(self, found: Sequence[tuple[Path, Definition]]) -> None:
        # Not by TraceSet's methods, whose scans of the folder would double a large merge's time.
        self._definitions = read_definitions(self._output)
        for path, definition in found:
            if definition.name not in self._definitions:
                try:
                    files.write_new(self._output, files.definition_name(definition), definition)
                    self._definitions[definition.name] = definition
                except ValueError as error:
                    self.skipped.append(Problem(path, 1, str(error)))

    def _add_solutions(self, found: Sequence[tuple[Path, Solution]]) -> None:
        stored = {solution.name: solution for solution in read_solutions(self._output)}
        for path, solution in found:
            try:
                if solution.definition not in self._definitions:
                    raise ValueError(f"definition {solution.definition} is absent")
                if solution.name not in stored:
                    op_type = self._definitions[solution.definition].op_type
                    files.write_new(self._output, files.solution_name(solution, op_type), solution)
                elif stored[solution.name] != solution:
                    raise ValueError(f"another solution has just been named {solution.name!r}")
            except ValueError as error:
                self.skipped.append(Problem(path, 1, str(error)))

    def _add_lines(self, root: Path, seen: set[Hashable], is_output: bool) -> None:
        lines = defaultdict(list)
        problems: list[Problem] = []
        for folder, _, _, trace in read_traces(root, problems):
            workload = trace.workload
            # Tracing names a workload after its size, so one uuid means one kind of call.
            traced = workload.fib_apply or CALL_FIELD in (workload.model_extra or {})
            name = traced and trace.is_workload_trace() and (trace.definition, workload.uuid)
            if name in seen:
                continue
            if not is_output:
                self._bring_blobs(root, trace)
            line = files.dump(trace)
            if (identity := name or hashlib.sha256(line).digest()) not in seen:
                seen.add(identity)
                results = "evidence" if folder == "evidence" else "traces"
                target = "workloads" if trace.is_workload_trace() else results
                lines[target, trace.definition].append(line)
        self.skipped += [each for each in problems if not each.loaded]
        for (folder, definition), new in () if is_output else lines.items():
            known = self._definitions.get(definition)
            op_type = known.op_type if known else "unknown"
            files.append_lines(
                files.record_path(self._output, folder, op_type, definition, ".jsonl"), new
            )

    def _bring_blobs(self, root: Path, trace: Trace) -> None:
        inputs = trace.workload.inputs
        for name, spec in inputs.items():
            if isinstance(spec, SafetensorsInput):
                if (root, spec.path) not in self._blobs:
                    self._blobs[root, spec.path] = self._copy(root, spec.path)
                inputs[name] = spec.model_copy(update={"path": self._blobs[root, spec.path]})

    def _copy(self, root: Path, relative: str) -> str:
        """Returns the copy's path. A blob that cannot be had stays absent."""
        try:
            source = files.blob_path(root, relative)
            if not os.path.isfile(source):
                self.absent.append(Problem(source, 1, "the blob is absent"))
                return relative
            limits.require_size(source, limits.BLOB_BYTES)
        except (OSError, ValueError) as error:
            self.skipped.append(Problem(root / relative, 1, describe(error)))
            return relative
        target = self._output / relative
        usual = os.path.normpath(relative).startswith("blob/")
        if not usual or (target.exists() and not filecmp.cmp(source, target, shallow=False)):
            relative = f"blob/{hashlib.sha256(source.read_bytes()).hexdigest()}.safetensors"
        if not (self._output / relative).exists():
            target = files.path_inside(self._output, relative)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copyfile(source, target.with_suffix(".tmp")), target)
        return relative

    def _add_files(self, root: Path, folder: str, add: Callable[[Path, Path], None]) -> None:
        """`add` is given each file, and its place in the output."""
        for path in map(Path, find_files(root / folder, ".json", self.skipped)):
            with reported(path, self.skipped):
                add(path, files.path_inside(self._output, path.relative_to(root)))


def _copy_if_new(source: Path, target: Path) -> None:
    if not target.exists():
        files.write_atomic(target, files.read_document(source))


def _merge_counts(source: Path, target: Path) -> None:
    """The greater of two counts is kept, since the datasets may share a history."""
    merged = parse_counts(target)
    for uuid, counts in parse_counts(source).items():
        known = merged.setdefault(uuid, {})
        known |= {kind: max(n, known.get(kind, 0)) for kind, n in counts.items()}
    files.write_atomic(target, orjson.dumps(merged))


def _meaning(record: Definition | Solution) -> object:
    if isinstance(record, Solution):
        return record.hash()
    return record.const_axes, record.tensor_types, record.reference.splitlines()
