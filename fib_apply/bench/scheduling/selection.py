"""Selects what a run will measure, and gathers it for workers. None of it is executed here."""

from collections.abc import Sequence
from pathlib import Path

from fib_apply import settings
from fib_apply.bench.scheduling.messages import DefinitionBundle
from fib_apply.data import TraceSet, files, limits
from fib_apply.errors import UserError


class JobFilter:
    def __init__(
        self,
        dataset: TraceSet,
        wanted: Sequence[str],
        solutions: Sequence[str],
        strict: bool = True,
    ) -> None:
        """Unless `strict`, a wanted definition that has no workloads is passed over."""
        self.notes = [str(problem) for problem in dataset.problems]
        self._dataset = dataset
        # For each definition, the dataset that its workloads come from.
        self._sources = {name: dataset for name, each in dataset.workloads.items() if each}
        if not self._sources or set(wanted) - set(self._sources):
            shipped = TraceSet.from_path(settings.SHIPPED_DATASET)
            self._sources = dict.fromkeys(shipped.workloads, shipped) | self._sources
            if not wanted:
                self.notes.append("the dataset has no workloads, so the standard ones are measured")
        if strict and (unknown := set(wanted) - set(self._sources)):
            where = dataset.root or "the dataset"
            raise UserError(f"{where} has no workloads for {', '.join(sorted(unknown))}")
        names = set(wanted or self._sources) & set(self._sources)
        own = [dataset.get_solution(name) for name in solutions]
        if own and all(own):  # no shipped kernel is asked for
            names &= {solution.definition for solution in own if solution}
        self.bundles = []
        for name in sorted(names):
            try:
                self.bundles.append(self._bundle(name))
            except (ValueError, OSError) as error:
                self.notes.append(f"{name} is skipped: {error}")
        if not wanted:
            idle = {name for name, each in dataset.solutions.items() if each} - set(self._sources)
            self.notes += [f"{name} has solutions, but no workloads" for name in sorted(idle)]

    def root_of(self, definition: str) -> Path:
        """The dataset that its workloads come from."""
        root = self._sources[definition].root
        assert root is not None  # or no workload of it with a blob would be runnable
        return root

    def blob(self, definition: str, path: str) -> bytes:
        return files.read_blob(self.root_of(definition), path)

    def _bundle(self, name: str) -> DefinitionBundle:
        source = self._sources[name]
        definition = self._dataset.definitions.get(name) or source.definitions.get(name)
        if definition is None:
            raise ValueError("its definition is absent")
        judge = TraceSet(source.root, {name: definition})
        listed = []
        for trace in source.workloads[name]:
            if reason := limits.why_too_large(definition, trace.workload):
                self.notes.append(f"workload {trace.workload.uuid} of {name} is skipped: {reason}")
            else:
                listed.append(trace.workload)
        counts = b"{}"
        if source.root:
            path = source.root / files.record_name("counts", definition.op_type, name, ".json")
            counts = files.read_document(path, limits.FILE_BYTES) if path.exists() else counts
        workloads = [(each, judge.why_not_runnable(name, each)) for each in listed]
        solutions = self._dataset.solutions.get(name, [])
        return DefinitionBundle(definition, workloads, solutions, counts)
