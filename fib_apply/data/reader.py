"""Reads a dataset's folders. A bad record costs only itself, and nothing is created."""

import gc
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import orjson
from pydantic import TypeAdapter, ValidationError

from fib_apply.data import limits
from fib_apply.data.definition import Definition
from fib_apply.data.dialects import parse
from fib_apply.data.files import TRACE_FOLDERS, read_document, read_lines
from fib_apply.data.solution import Solution
from fib_apply.data.trace import Trace
from fib_apply.data.walking import walk
from fib_apply.data.workload import InputSpec, TaggedInputSpec
from fib_apply.log import visible

NamedT = TypeVar("NamedT", Definition, Solution)
_MANY_OBJECTS = 10_000
_FILES_PER_FIND = 8
_BURST_SECONDS = 1.0
_INPUT_SPEC: TypeAdapter[InputSpec] = TypeAdapter(TaggedInputSpec)


@dataclass(frozen=True)
class Problem:
    """What is wrong with a record. It was skipped, unless `loaded`."""

    file: Path
    line: int
    cause: str
    loaded: bool = False

    def __str__(self) -> str:
        return visible(f"{self.file}:{self.line}: {self.cause}")


def read_definitions(root: Path) -> dict[str, Definition]:
    found = NamedRecords(Definition).scan(root / "definitions", [])
    return {name: definition for name, (_, definition) in found.items()}


def read_solutions(root: Path) -> list[Solution]:
    found = NamedRecords(Solution).scan(root / "solutions", [])
    return [solution for _, solution in found.values()]


class NamedRecords(Generic[NamedT]):
    """Reads folders of one record per file. A later scan parses only the files that changed."""

    def __init__(self, kind: type[NamedT]) -> None:
        self._kind: type[NamedT] = kind
        self._parsed: dict[Path, tuple[tuple[int, ...], NamedT]] = {}
        self._paths: dict[str, Path] = {}  # by name, as last scanned
        self._finds, self._last_find = 0, -math.inf

    def find(self, folder: Path, name: str, usual: Path) -> tuple[Path, NamedT] | None:
        """As `scan(folder, []).get(name)`, given the file to which a writer would add that name.

        In a burst of calls, scans grow rarer as the folder grows, so that the work is linear.
        """
        self._finds += 1
        in_burst = time.monotonic() - self._last_find < _BURST_SECONDS
        try:
            if in_burst and self._finds * _FILES_PER_FIND < len(self._paths):
                path = self._paths.get(name, usual)
                if name not in self._paths and not os.path.lexists(path):
                    return None
                with suppress(OSError, ValueError):
                    if (record := self._read(path)).name == name:
                        return path, record
            return self.scan(folder, []).get(name)
        finally:
            self._last_find = time.monotonic()

    def scan(self, folder: Path, problems: list[Problem]) -> dict[str, tuple[Path, NamedT]]:
        """Each name's file and record. Of two files with one name, the first by path counts."""
        found: dict[str, tuple[Path, NamedT]] = {}
        for path in map(Path, find_files(folder, ".json", problems)):
            with reported(path, problems):
                record = self._read(path)
                if record.name in found:
                    raise ValueError(
                        f"the name {record.name!r} is taken by {found[record.name][0]}"
                    )
                found[record.name] = path, record
        self._paths, self._finds = {name: path for name, (path, _) in found.items()}, 0
        return found

    def _read(self, path: Path) -> NamedT:
        status = path.stat()
        version = (status.st_ino, status.st_mtime_ns, status.st_size)
        if path not in self._parsed or self._parsed[path][0] != version:
            self._parsed[path] = version, parse(self._kind, read_document(path))
        return self._parsed[path][1]


def read_traces(
    root: Path, problems: list[Problem], folders: Iterable[str] = TRACE_FOLDERS
) -> Iterator[tuple[str, Path, int, Trace]]:
    """Each line of a dataset, with its top folder, its file and its number."""
    known_inputs: dict[bytes, InputSpec] = {}
    for folder in folders:
        for path in map(Path, find_files(root / folder, ".jsonl", problems)):
            with reported(path, problems):
                for number, line in read_lines(path):
                    try:
                        trace = _parse_trace(line, known_inputs)
                    except ValueError as error:
                        problems.append(Problem(path, number, describe(error)))
                        continue
                    if cause := misfiled(trace, folder):
                        problems.append(Problem(path, number, cause, loaded=True))
                    yield folder, path, number, trace


@contextmanager
def reported(path: Path, problems: list[Problem]) -> Iterator[None]:
    """A file that cannot be read, parsed or written becomes a problem."""
    try:
        yield
    except (OSError, ValueError) as error:
        problems.append(Problem(path, 1, describe(error)))


def flawed(definitions: Iterable[tuple[Path, Definition]]) -> Iterator[Problem]:
    for path, definition in definitions:
        if flaws := definition.flaws:
            yield Problem(path, 1, "; ".join(flaws), loaded=True)


def misfiled(trace: Trace, folder: str) -> str | None:
    if trace.is_workload_trace() == (folder == "workloads"):
        return None
    kind = "a workload without a result" if trace.is_workload_trace() else "a solution's result"
    return f"{kind} does not belong in {folder}/"


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records hold no cycles, yet scanning them for some takes most of a large dataset's load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Promotes them unscanned. Not if the application has frozen its own: that would thaw them.
        if gc.get_count()[0] > _MANY_OBJECTS > gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def _parse_trace(line: bytes, known_inputs: dict[bytes, InputSpec]) -> Trace:
    """As `parse`, but equal inputs become one object: they would be half of a trace's memory."""
    if len(line) > limits.RECORD_BYTES or line.count(b"{") + line.count(b"[") > limits.NESTING:
        return parse(Trace, line)  # which holds it to the limits
    try:
        fields = orjson.loads(line)
        inputs = fields["workload"]["inputs"]
        for name, spec in inputs.items():
            key = orjson.dumps(spec)
            if key not in known_inputs:
                known_inputs[key] = _INPUT_SPEC.validate_python(spec)
            inputs[name] = known_inputs[key]
        return Trace.model_validate(fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        return parse(Trace, line)  # An older dialect, or a fault for it to name.


def find_files(folder: Path, suffix: str, problems: list[Problem]) -> list[str]:
    return walk(folder, suffix, lambda path, cause: problems.append(Problem(Path(path), 1, cause)))


def describe(error: Exception) -> str:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors(include_url=False)[0]
    field = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    others = f" (and {error.error_count() - 1} more)" if error.error_count() > 1 else ""
    return (f"{field}: {message}" if field else message) + others
