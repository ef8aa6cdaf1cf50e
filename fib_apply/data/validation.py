"""All that can be found wrong with a dataset without executing any of it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from fib_apply.data import limits, packing
from fib_apply.data.definition import Definition
from fib_apply.data.reader import (
    NamedRecords,
    Problem,
    collector_paused,
    find_files,
    flawed,
    read_traces,
)
from fib_apply.data.runnable import why_not_runnable
from fib_apply.data.solution import Solution
from fib_apply.data.trace import Trace


class Validation:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.errors: list[Problem] = []
        self._alike: dict[tuple[Path, str], list[Problem]] = {}
        self._uuids: set[tuple[str, str]] = set()
        definitions = NamedRecords(Definition).scan(root / "definitions", self.errors)
        self._definitions = {name: definition for name, (_, definition) in definitions.items()}
        self._solutions = NamedRecords(Solution).scan(root / "solutions", self.errors)
        self.counts = {"definitions": len(definitions), "solutions": len(self._solutions)}
        self.counts |= {"workloads": 0, "runnable": 0, "traces": 0}
        self.errors += flawed(definitions.values())
        for path, solution in self._solutions.values():
            if fault := self._fault_of(solution):
                self.errors.append(Problem(path, 1, fault, loaded=True))
        for folder in ("counts", "blob"):
            find_files(root / folder, ".json", self.errors)  # for their broken links
        with collector_paused():
            for folder, path, line, trace in read_traces(root, self.errors):
                for kind, cause in self._doubts(trace, folder):
                    problem = Problem(path, line, cause, loaded=True)
                    self._alike.setdefault((path, kind), []).append(problem)

    @property
    def warnings(self) -> list[Problem]:
        """The first of each kind in a file stands for the others."""
        return [
            dataclasses.replace(first, cause=f"{first.cause} (and {len(rest)} more in this file)")
            if rest
            else first
            for first, *rest in self._alike.values()
        ]

    def _fault_of(self, solution: Solution) -> str | None:
        if solution.definition not in self._definitions:
            return f"definition {solution.definition} is absent"
        try:
            packing.takes_outputs(solution, self._definitions[solution.definition])
        except ValueError as error:
            return str(error)
        return None

    def _doubts(self, trace: Trace, folder: str) -> Iterator[tuple[str, str]]:
        """Each with its kind."""
        definition, workload = self._definitions.get(trace.definition), trace.workload
        self.counts["workloads" if trace.is_workload_trace() else "traces"] += 1
        if definition is None:
            yield "definition", f"definition {trace.definition} is absent"
        elif not trace.is_workload_trace():
            if folder == "traces" and trace.solution not in self._solutions:
                yield "solution", f"solution {trace.solution} is absent"
        else:
            if (trace.definition, workload.uuid) in self._uuids:
                yield "uuid", f"an earlier workload has the uuid {workload.uuid}"
            self._uuids.add((trace.definition, workload.uuid))
            if unknown := [name for name in workload.inputs if name not in definition.inputs]:
                yield "input", f"{definition.name} has no input named {unknown[0]}"
            # A standard workload gives its requests' lengths, from which index tensors are made.
            made_up = (workload.fib_apply or {}).get("lengths")
            if reason := (
                limits.why_too_large(definition, workload)
                if made_up
                else why_not_runnable(self._root, definition, workload)
            ):
                yield reason.split()[0], f"not runnable: {reason}"
            else:
                self.counts["runnable"] += 1
