"""Switching tracing on and off. Part of `import fib_apply`, so it imports nothing heavy."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fib_apply.dispatch import switchboard
from fib_apply.dispatch.switch import Switch

if TYPE_CHECKING:
    from fib_apply.data import TraceSet
    from fib_apply.tracing.config import TracingConfig, TracingConfigRegistry
    from fib_apply.tracing.tracer import Tracer

    Configs = TracingConfig | TracingConfigRegistry | Mapping[str, TracingConfig]


class TracingRuntime(Switch):
    """Records calls in a `TraceSet`'s folder, or in the dataset at a path."""

    _stack: ClassVar[list[Any]] = switchboard.recorders

    def __init__(
        self,
        trace_set: TraceSet | str | os.PathLike[str] | None = None,
        tracing_config: Configs | None = None,
    ) -> None:
        super().__init__(trace_set)
        if not isinstance(self._dataset, Path) and self._dataset.root is None:
            raise ValueError("tracing writes files, so it needs a TraceSet that has a root")
        self._configs = None
        self._tracers: dict[int, Tracer] = {}  # by process: a forked child has no writer thread
        if tracing_config is not None:
            from fib_apply.tracing.config import TracingConfigRegistry

            self._configs = configs = TracingConfigRegistry.of(tracing_config)
            for config in filter(None, [configs.default, *configs.per_definition.values()]):
                config.create_filter_policy()  # wrong arguments are raised now, not logged later

    def __call__(self, *sighting: Any) -> bool:
        """For the adapters."""
        return self._tracer().record(*sighting)

    def collect(self, def_name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """What `apply` does with a call."""
        self._tracer().collect(def_name, args, kwargs)

    def flush(self) -> None:
        """Drain the filter policies, and write all that has been recorded."""
        if tracer := self._tracers.get(os.getpid()):
            tracer.flush()

    def stop(self) -> None:
        super().stop()
        if tracer := self._tracers.pop(os.getpid(), None):
            tracer.close()

    def _tracer(self) -> Tracer:
        pid = os.getpid()
        if pid not in self._tracers:
            from fib_apply.tracing.tracer import Tracer

            tracer = Tracer(self._dataset, self._configs)
            if self._tracers.setdefault(pid, tracer) is not tracer:  # another thread was first
                tracer.close()
        return self._tracers[pid]


def enable_tracing(
    dataset_path: str | os.PathLike[str] | None = None, tracing_config: Configs | None = None
) -> TracingRuntime:
    """Record calls in a dataset, by default FIB_DATASET_PATH. Calls nest."""
    return TracingRuntime(dataset_path, tracing_config).__enter__()


def disable_tracing() -> None:
    """Undo the latest `enable_tracing`, and finish writing what it recorded."""
    if runtime := TracingRuntime.get_instance():
        runtime.stop()
