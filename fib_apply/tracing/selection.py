"""The one way from a traced call to the dataset: through its definition's policies to the queue."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fib_apply.data.journal import Note
from fib_apply.log import warn_once
from fib_apply.tracing.counters import Tallied
from fib_apply.tracing.notes import TracedCall
from fib_apply.tracing.policy import KeepAllPolicy, WorkloadEntry

if TYPE_CHECKING:
    from fib_apply.tracing.config import TracingConfig

MOST_BYTES_DUMPED = 1 << 30  # a KV cache may be 100 GB
_order = itertools.count()


@dataclass
class _Entry(WorkloadEntry):
    queue: Callable[[WorkloadEntry], None] = field(kw_only=True)


class Selection:
    """For one definition. Without a config, it keeps every call and saves no optional input."""

    def __init__(
        self, name: str, config: "TracingConfig | None", queue: Callable[[Note, Tallied], None]
    ) -> None:
        self.name, self.config, self._queue, self._lock = name, config, queue, threading.Lock()
        self._policy: Any = config.create_filter_policy() if config else KeepAllPolicy()
        # A user's policy may take calls and later drop them, so those wait until it is drained.
        self.is_built_in = type(self._policy).__module__ == KeepAllPolicy.__module__

    def has_room(self, axes: Mapping[str, int]) -> bool:
        """False if such a call would be dropped, so that nothing need be copied for it."""
        return not self.is_built_in or self._policy.has_room(axes)

    def chosen_inputs(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The tensors that the dump policy asks for."""
        asked = self.config.get_inputs_to_dump([*inputs], [*inputs.values()]) if self.config else {}
        tensors = {key: value for key, value in asked.items() if isinstance(value, torch.Tensor)}
        for key in [key for key, value in tensors.items() if value.nbytes > MOST_BYTES_DUMPED]:
            warn_once(f"{key} of {self.name} is larger than 1 GiB, so it is not saved.")
            del tensors[key]
        return tensors

    def submit(self, call: TracedCall, counter: Tallied) -> None:
        def queue(entry: WorkloadEntry) -> None:
            self._queue(call.note(entry.axes, entry.inputs_to_dump), counter)

        entry = _Entry(self.name, {**call.axes}, {**call.tensors}, next(_order), queue=queue)
        with self._lock:
            self._policy.submit(entry)
            taken = self._policy.take() if self.is_built_in else []
        for each in taken:
            queue(each)

    def drain(self) -> list[WorkloadEntry]:
        with self._lock:
            return list(self._policy.drain())


def keep(entry: WorkloadEntry) -> None:
    """Queue an entry that a policy has given back."""
    if not isinstance(entry, _Entry):
        raise TypeError("a filter policy must return entries that it was given")
    entry.queue(entry)
