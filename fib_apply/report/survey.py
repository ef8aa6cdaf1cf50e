"""What a process on this machine would find: its libraries, and the evidence within its reach."""

import contextlib
import functools
import importlib
import sys
import warnings
from pathlib import Path

from fib_apply import cpu_backend, hardware, settings
from fib_apply.adapters.hosts import usual_hosts
from fib_apply.data import TraceSet
from fib_apply.data.patterns import warn_of_idle_patterns
from fib_apply.data.trace_set import recover
from fib_apply.log import summarise
from fib_apply.report.records import Classified, records_of


class Survey:
    """Creates no dataset, and executes nothing in one."""

    def __init__(self, root: Path) -> None:
        self.root, self.gpu = root, hardware.identify(hardware.default_index())
        if self.gpu.arch == "cpu":
            cpu_backend.install()  # as `run` does
        libraries = ("triton", *usual_hosts())
        self.unusable = {name: why for name in libraries if (why := _load(name))}
        recover(root)
        self.dataset = TraceSet.from_path(root) if root.is_dir() else TraceSet()
        self.shipped = TraceSet()
        self.is_shipped = root.resolve() == settings.SHIPPED_DATASET.resolve()
        if not self.is_shipped and settings.SHIPPED_DATASET.is_dir():
            self.shipped = TraceSet.from_path(settings.SHIPPED_DATASET)
        warn_of_idle_patterns(root)
        self.own_records, self.shipped_records = records_of(self.dataset), records_of(self.shipped)

    @functools.cached_property
    def only_shipped(self) -> list[Classified]:
        """The shipped records that the dataset holds no copy of."""
        names = {each.solution for each in self.shipped_records}
        held = {each.key for each in self.own_records if each.solution in names}
        return [each for each in self.shipped_records if each.key not in held]

    @functools.cached_property
    def by_definition(self) -> dict[str, list[Classified]]:
        found: dict[str, list[Classified]] = {}
        for record in self.own_records + self.only_shipped:
            found.setdefault(record.trace.definition, []).append(record)
        return found


def _load(name: str) -> str:
    """Import a library. Returns why that fails, if it does."""
    try:
        with warnings.catch_warnings(record=True), contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(name)
    except Exception as error:
        sys.modules[name] = None  # type: ignore[assignment]  # from here on it counts as absent
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        return "not installed" if absent else f"cannot be imported ({summarise(error)})"
    return ""
