"""What is known of each solution: its record or shipped source, and where it was measured."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from fib_apply.data import Solution
from fib_apply.evidence.records import is_shipped
from fib_apply.report.boards import Board, Placing
from fib_apply.report.page.gpus import covers
from fib_apply.report.survey import Survey

_SPDX = re.compile(r"SPDX-License-Identifier:[ \t]*([\w.+() -]*[\w+)])")


@dataclass
class Profile:
    """A solution that traces name but the dataset lacks has no digest."""

    name: str
    digest: str = ""
    author: str = ""
    licence: str = ""
    language: str = ""
    description: str = ""
    entry_point: str = ""
    dependencies: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    declared: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    placings: list[tuple[Board, Placing]] = field(default_factory=list)
    freshness_counts: Counter[str] = field(default_factory=Counter)  # of its measurements
    measured_digests: set[str] = field(default_factory=set)

    @property
    def measured_on(self) -> dict[str, list[str]]:
        """For each GPU, the declarations that cover it."""
        found: dict[str, list[str]] = {}
        for hardware, model in dict.fromkeys(board.scope[2:4] for board, _ in self.placings):
            covering = (each for each in self.declared if covers(each, hardware, model))
            found.setdefault(hardware, []).extend(covering)
        return found

    @property
    def never_measured_on(self) -> list[str]:
        covering = {each for found in self.measured_on.values() for each in found}
        return [each for each in self.declared if each not in covering]


def profiles_of(survey: Survey, boards: Iterable[Board]) -> dict[str, Profile]:
    found = {s.name: _own(s) for group in survey.dataset.solutions.values() for s in group}
    readable = "triton" not in survey.unusable
    for board in boards:
        for entry in board.entries:
            if (name := entry.solution) not in found:
                found[name] = _shipped(name) if readable and is_shipped(name) else Profile(name)
            found[name].placings.append((board, entry))
            if board.scope.definition not in found[name].definitions:
                found[name].definitions.append(board.scope.definition)
        for trace, freshness, evidence in board.records:
            profile = found[trace.solution or ""]
            profile.freshness_counts[freshness] += 1
            if evidence:
                profile.measured_digests.add(evidence.digest)
    return dict(sorted(found.items()))


def _own(solution: Solution) -> Profile:
    extra, spec = solution.model_extra or {}, solution.spec
    tagged = (name for source in solution.sources for name in _SPDX.findall(source.content))
    return Profile(
        solution.name,
        solution.digest,
        solution.author,
        licence=str(extra.get("license") or extra.get("licence") or ", ".join(sorted({*tagged}))),
        language=str(spec.language),
        description=solution.description or "",
        entry_point=spec.entry_point,
        dependencies=spec.dependencies,
        definitions=[solution.definition],
        declared=spec.target_hardware,
        sources={source.path: source.content for source in solution.sources},
    )


def _shipped(name: str) -> Profile:
    from fib_apply.kernels.launch.catalog import kernels

    if (kernel := kernels().get(name)) is None:
        return Profile(name)
    return Profile(
        name,
        kernel.digest,
        author="fib_apply",
        licence="Apache-2.0",
        language="triton",
        description=(kernel.module.__doc__ or "").partition("\n\n")[0],
        declared=[arch for arch in kernel.spaces if arch != "cpu"],
        sources=kernel.sources,
    )
