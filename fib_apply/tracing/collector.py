"""Counts the calls of `apply`, and describes the new ones as the adapters do theirs."""

import contextlib
import uuid
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
import torch

from fib_apply import hardware
from fib_apply.builders import inside_solution
from fib_apply.data import Definition
from fib_apply.data.caps import Caps
from fib_apply.data.definition import torch_dtype
from fib_apply.data.journal import Subject
from fib_apply.data.runnable import is_index
from fib_apply.data.workload import CALL_FIELD
from fib_apply.dispatch import arguments
from fib_apply.tracing.notes import TracedCall, on_host
from fib_apply.tracing.selection import Selection

MOST_EXACT = 64  # sizes of one definition; after those, one for each power of two
MOST_KEYS = 8192


@dataclass(slots=True)
class WorkloadCalls:
    """The calls that one workload stands for."""

    calls: int = 0
    replays: int = 0
    retired: bool = False


class Collector:
    """For one definition. Without a config it records a size once, and then only counts."""

    def __init__(self, definition: Definition, selection: Selection) -> None:
        self._definition, self._selection = definition, selection
        self._by_key: dict[Hashable, WorkloadCalls] = {}
        self._by_size: dict[bytes, WorkloadCalls] = {}
        self._subject = Subject(definition.model_dump_json(), "", Caps.read())
        self._submitted = self._submitted_bytes = 0

    def collect(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        definition = self._definition
        if inside_solution():
            return
        values = arguments.in_order(definition, args, kwargs)[: len(definition.inputs)]
        if self._selection.config:
            axes = definition.get_axes_values_from_inputs(values)
            if self._selection.has_room(axes):
                self._submit(values, axes, uuid.uuid4(), WorkloadCalls(1, retired=True))
            return
        key = arguments.key_of(values)
        if tally := self._by_key.get(key) or self._first_sight(key, values):
            tally.calls += 1

    def _first_sight(self, key: Hashable, values: tuple[Any, ...]) -> WorkloadCalls | None:
        axes = self._definition.get_axes_values_from_inputs(values)
        identity = exact = _identity(self._definition, values, axes)
        if exact not in self._by_size and len(self._by_size) >= MOST_EXACT:
            rough = {axis: -size.bit_length() for axis, size in axes.items()}
            identity = _identity(self._definition, values, rough)
        if identity not in self._by_size:
            # The same in every process, which is how a workload comes to be written once.
            name, tally = uuid.uuid5(uuid.NAMESPACE_OID, exact.decode()), WorkloadCalls()
            if not self._submit(values, axes, name, tally):
                return None
            self._by_size[identity] = tally
        if len(self._by_key) >= MOST_KEYS:
            self._by_key.clear()
        return self._by_key.setdefault(key, self._by_size[identity])

    def _submit(
        self,
        values: tuple[Any, ...],
        axes: Mapping[str, int],
        name: uuid.UUID,
        tally: WorkloadCalls,
    ) -> bool:
        """False if that must wait for a call outside graph capture, or would pass a cap."""
        selection, specs = self._selection, self._definition.inputs
        inputs = dict(zip(specs, values, strict=True))
        saved, scalars = selection.chosen_inputs(inputs), dict[str, float | None]()
        for key, value in inputs.items():
            if isinstance(value, int | float):
                scalars[key] = value
            elif isinstance(value, torch.Tensor):
                scalars[key] = None
                if is_index(key, specs[key]) or not specs[key].shape:
                    saved[key] = value
        if any(hardware.capturing(tensor.get_device()) for tensor in saved.values()):
            return False
        # A config may keep every call, and calls outrun the writer: queue none it would refuse.
        if selection.config and selection.is_built_in:
            caps, size = self._subject.caps, sum(tensor.nbytes for tensor in saved.values())
            if not caps.admit(selection.name, size, self._submitted, self._submitted_bytes):
                return False
            self._submitted += 1
            self._submitted_bytes += size
        differs = differences(self._definition, values)
        fields = {"uuid": str(name), CALL_FIELD: {"differs": differs}}
        selection.submit(TracedCall(self._subject, axes, scalars, on_host(saved), fields), tally)
        return True


def differences(definition: Definition, values: tuple[Any, ...]) -> dict[str, str | int]:
    """The constants in which a call is not what its definition says."""
    found: dict[str, str | int] = {}
    constants = definition.const_axes
    for spec, value in zip(definition.inputs.values(), values, strict=True):
        if isinstance(value, torch.Tensor) and spec.shape:
            with contextlib.suppress(ValueError):  # a dtype that torch lacks constrains nothing
                if value.dtype != torch_dtype(spec.dtype):
                    found.setdefault("dtype", str(value.dtype).removeprefix("torch."))
            for axis, size in zip(spec.shape, value.shape, strict=True):
                if constants.get(axis, size) != size:
                    found[axis] = size
    return found


def _identity(definition: Definition, values: tuple[Any, ...], axes: Mapping[str, int]) -> bytes:
    given = [value is not None for value in values]
    facts = [definition.name, axes, differences(definition, values), given]
    return orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)
