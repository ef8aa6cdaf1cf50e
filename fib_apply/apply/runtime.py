"""Switching apply on and off. Part of `import fib_apply`, so it imports nothing heavy."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fib_apply import settings
from fib_apply.dispatch import active
from fib_apply.dispatch.switch import Switch
from fib_apply.tracing.runtime import save_with

if TYPE_CHECKING:
    from fib_apply.adapters.base import Call
    from fib_apply.apply.dispatcher import Dispatcher
    from fib_apply.candidates.candidate import Choice
    from fib_apply.data import TraceSet
    from fib_apply.dispatch.safeguards import Safeguards
    from fib_apply.evidence.config import ApplyConfig, ApplyConfigRegistry
    from fib_apply.evidence.reader import EvidenceReader
    from fib_apply.evidence.table import Table

    Configs = ApplyConfig | ApplyConfigRegistry | Mapping[str, ApplyConfig]


class ApplyRuntime(Switch):
    """Substitutes by the evidence in a `TraceSet`, or in the dataset at a path."""

    _stack: ClassVar[list[Any]] = active.choosers

    def __init__(
        self,
        trace_set: TraceSet | str | os.PathLike[str] | None = None,
        apply_config: Configs | None = None,
    ) -> None:
        super().__init__(trace_set)
        self._configs = None
        self._dispatchers: dict[str, Dispatcher] = {}
        if apply_config is not None:
            from fib_apply.evidence.config import ApplyConfigRegistry

            self._configs = ApplyConfigRegistry.of(apply_config)

    def start(self) -> None:
        super().start()
        # An engine may import flashinfer only just before it captures.
        active.once_a_gpu_is_used(self._start_compiler)

    def _start_compiler(self) -> None:
        if self.get_instance() is self and self.safeguards:
            self.safeguards.builder.foresee(lambda _: False)

    def __call__(self, call: Call) -> Choice:
        """For the adapters."""
        return self._table.choose(call)

    def rows_alike(self, call: Call) -> range:
        return self._table.rows_alike(call)

    def lacks(self, call: Call) -> bool:
        return self._table.lacks(call)

    def reload(self) -> None:
        """Choose afresh, by the evidence that the dataset holds now."""
        for name in ("_reader", "_table", "safeguards"):
            self.__dict__.pop(name, None)
        self._dispatchers.clear()
        active.refresh()

    @functools.cached_property
    def safeguards(self) -> Safeguards | None:
        from fib_apply.dispatch.safeguards import Safeguards

        return Safeguards(self._table, functools.partial(save_with, self._reader.root))

    def dispatch(
        self,
        def_name: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        fallback: Callable[..., Any] | None,
        identity: object = None,
    ) -> Any:
        """What `apply` does with a call. `identity` tells apart fallbacks that share their code."""
        dispatcher = self._dispatchers.get(def_name)
        if dispatcher is None:
            from fib_apply.apply.dispatcher import Dispatcher

            dispatcher = self._dispatchers[def_name] = Dispatcher(
                def_name, self._reader, self._configs, self.safeguards
            )
        return dispatcher.call(args, kwargs, fallback, identity)

    @functools.cached_property
    def _table(self) -> Table:
        from fib_apply.evidence.table import Table

        return Table(self._reader, settings.min_speedup(), self._configs)

    @functools.cached_property
    def _reader(self) -> EvidenceReader:
        from fib_apply.data.patterns import warn_of_idle_patterns
        from fib_apply.evidence.reader import EvidenceReader
        from fib_apply.kernels.launch import prebuilt

        warn_of_idle_patterns(self._dataset)
        reader = EvidenceReader.of(self._dataset)
        prebuilt.offer(reader.root)
        return reader


def enable_apply(
    dataset_path: str | os.PathLike[str] | None = None, apply_config: Configs | None = None
) -> ApplyRuntime:
    """Substitute by the evidence in a dataset, by default FIB_DATASET_PATH. Calls nest."""
    return ApplyRuntime(dataset_path, apply_config).__enter__()


def disable_apply() -> None:
    """Undo the latest `enable_apply`."""
    if runtime := ApplyRuntime.get_instance():
        runtime.stop()
