"""What apply adds when it serves an application, and a benchmark leaves out."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from fib_apply import settings
from fib_apply.candidates.candidate import Candidate
from fib_apply.dispatch.building import Builder
from fib_apply.dispatch.probation import Checks
from fib_apply.evidence.table import Table

Trace = Callable[[Any], object]  # hands one call to a `TracingRuntime`


class Safeguards:
    def __init__(self, table: Table, save: Callable[[Trace], Path | None]) -> None:
        """`save` returns the dataset that took the call."""
        self.builder, self.failures, self._save = Builder(table), table.failures, save
        self.period = settings.verify_period()
        self._checks: dict[Hashable, Checks] = defaultdict(Checks)

    def checks_for(self, kind: Hashable) -> Callable[[Candidate], Checks]:
        """`kind` tells apart the calls of which each needs a check of its own."""
        return lambda each: self._checks[kind, each.digest, frozenset(each.config.items())]

    def bar(self, candidate: Candidate, baseline: str, name: str, fault: str, trace: Trace) -> None:
        """It has failed a check on a call of that definition, whose workload is saved."""
        self.failures.add(candidate, baseline, name, fault, self._save(trace))
