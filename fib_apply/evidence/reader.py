"""The few records that apply needs of a dataset, which is in memory or in a folder."""

import codecs
import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from fib_apply import settings
from fib_apply.data import Definition, Solution, Trace, TraceSet, load_json_file
from fib_apply.data.reader import NamedT, collector_paused
from fib_apply.evidence import index, records
from fib_apply.evidence.currency import Finding, Machine, finding_in
from fib_apply.evidence.failures import Bans
from fib_apply.evidence.records import UNREADABLE
from fib_apply.log import warn_once


class EvidenceReader(ABC):
    root: Path | None
    versions: Mapping[str, str] | None = None  # of another machine, to read as it would

    @staticmethod
    def of(dataset: TraceSet | Path) -> "EvidenceReader":
        return _InMemory(dataset) if isinstance(dataset, TraceSet) else _InFolder(dataset)

    def with_shipped(self, shipped: "EvidenceReader | None" = None) -> list["EvidenceReader"]:
        """Itself, and then the shipped dataset if it is another."""
        if self.root == settings.SHIPPED_DATASET:
            return [self]
        return [self, shipped or _InFolder(settings.SHIPPED_DATASET)]

    @collector_paused()
    def findings(self, gpu_model: str, subject: str | Mapping[str, Any]) -> list[Finding]:
        """The current evidence for `apply` on a definition's name, or for an op's constants.

        `apply` needs no host. It gets the evidence of both kinds that is a shipped kernel's or
        names a definition's digest, whatever the host's version, loosened or not.
        """
        if imported := self._imported():
            warn_once(
                f"{imported} imported traces in {self.root or 'the TraceSet'} are ignored, since "
                "fib_apply did not measure them. `fib-apply run` measures their solutions here.",
                cause=f"imported {self.root}",
            )
        found, by_name = [], isinstance(subject, str)
        for finding, stale in self.measured(gpu_model, subject):
            solution, evidence, _ = finding
            if evidence.loosened and not by_name:
                evidence.device = evidence.host = None
            if not stale and (not by_name or evidence.definition or records.is_shipped(solution)):
                found.append(finding)
        return found

    def measured(
        self, gpu_model: str, subject: str | Mapping[str, Any]
    ) -> Iterator[tuple[Finding, str]]:
        """All the evidence on it. Each finding comes with why it is stale, if it is."""
        wanted, by_name = index.key(gpu_model, subject), isinstance(subject, str)
        machine = Machine(gpu_model, self.versions or records.installed_versions())
        for place, number, line in self._lines(wanted):
            try:
                if (finding := finding_in(line)) and wanted in index.keys_of(finding.trace):
                    solution, evidence, trace = finding
                    if trace["evaluation"]["status"].upper() != "PASSED":
                        evidence.device = evidence.host = None
                    yield finding, machine.why_stale(solution, evidence, finding.libs, by_name)
            except UNREADABLE:
                warn_once(
                    f"{place}:{number} is not readable evidence, so it is ignored. "
                    "`fib-apply run` measures again.",
                    cause=place,
                )

    @functools.cached_property
    def bans(self) -> Bans:
        return Bans(self.root)

    def gpu_models(self) -> list[str]:
        """Those that it has any evidence for."""
        return sorted({str(orjson.loads(key)[0]) for key in self._keys() if key})

    def measured_ops(self, gpu_model: str) -> list[Mapping[str, Any]]:
        """The constants of each op that has evidence on this GPU model, current or not."""
        pairs = map(orjson.loads, filter(None, self._keys()))
        return [subject for gpu, subject in pairs if gpu == gpu_model and isinstance(subject, dict)]

    @abstractmethod
    def definition(self, name: str) -> Definition | None: ...

    @abstractmethod
    def solution(self, name: str) -> Solution | None: ...

    @abstractmethod
    def _imported(self) -> int: ...

    @abstractmethod
    def _keys(self) -> Iterable[str]: ...

    @abstractmethod
    def _lines(self, key: str) -> Iterator[tuple[str, int, bytes]]:
        """At least the traces that have this key, each with its file and line."""


class _InMemory(EvidenceReader):
    def __init__(self, dataset: TraceSet) -> None:
        self.root, self._dataset = dataset.root, dataset

    def definition(self, name: str) -> Definition | None:
        return self._dataset.definitions.get(name)

    def solution(self, name: str) -> Solution | None:
        return self._dataset.get_solution(name)

    def _imported(self) -> int:
        return sum(trace.is_imported() for trace in itertools.chain(*self._dataset.traces.values()))

    @functools.cached_property
    def _by_key(self) -> dict[str, list[tuple[str, int, Trace]]]:
        found = defaultdict(list)
        for name, traces in self._dataset.traces.items():
            for number, trace in enumerate(traces, 1):
                if ours := trace.evaluation and trace.evaluation.fib_apply:
                    with contextlib.suppress(*UNREADABLE):
                        found[index.key(ours["gpu"], name)].append((name, number, trace))
                        found[index.key(ours["gpu"], ours["op"])].append((name, number, trace))
        return dict(found)

    def _keys(self) -> Iterable[str]:
        return self._by_key

    def _lines(self, key: str) -> Iterator[tuple[str, int, bytes]]:
        for name, number, trace in self._by_key.get(key, ()):
            yield name, number, trace.model_dump_json().encode()


class _InFolder(EvidenceReader):
    root: Path

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names = functools.cache(lambda folder: index.names(root / folder))

    def definition(self, name: str) -> Definition | None:
        return self._named(Definition, "definitions", name)

    def solution(self, name: str) -> Solution | None:
        return self._named(Solution, "solutions", name)

    def _named(self, kind: type[NamedT], folder: str, name: str) -> NamedT | None:
        for path in self._names(folder).get(name, ()):
            with contextlib.suppress(OSError, ValueError):
                return load_json_file(kind, path)
        return None

    @functools.cached_property
    def _files(self) -> dict[str, dict[str, Any]]:
        return index.evidence(self.root / "evidence") | index.evidence(self.root / "traces")

    def _keys(self) -> Iterable[str]:
        return {key: None for summary in self._files.values() for key in summary["spans"]}

    def _imported(self) -> int:
        return sum(summary["imported"] for summary in self._files.values())

    def _lines(self, key: str) -> Iterator[tuple[str, int, bytes]]:
        for path, summary in self._files.items():
            if spans := summary["spans"].get(key, []) + summary["spans"].get(index.UNREADABLE, []):
                with open(path, "rb") as file:
                    for first, start, end in spans:
                        file.seek(start)
                        for number, line in enumerate(file.read(end - start).splitlines(), first):
                            yield path, number, line.removeprefix(codecs.BOM_UTF8)
