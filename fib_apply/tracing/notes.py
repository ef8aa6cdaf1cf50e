"""Describes a call as a workload, in any thread, without touching the dataset or a GPU."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch.overrides import TorchFunctionMode

from fib_apply.adapters.base import Call, Snapshot
from fib_apply.data.caps import Caps
from fib_apply.data.journal import MOST_BLOB_BYTES, Note, Subject
from fib_apply.ops.base import Op
from fib_apply.torch_internals import DisableTorchFunction
from fib_apply.tracing.workloads import Origin

Named = Mapping[str, torch.Tensor]
_DRAWS = (torch.rand, torch.randn, torch.randint, torch.randperm)


class Apart(TorchFunctionMode):
    """Keeps an op's own use of torch from the application's default device and random numbers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DRAWS:
            kwargs = {**(kwargs or {}), "generator": torch.Generator().manual_seed(0)}
        with DisableTorchFunction():
            return func(*args, **(kwargs or {}))


@dataclass
class TracedCall:
    """A call of an adapter or of `apply`. Its tensors are on the host."""

    subject: Subject
    axes: Mapping[str, int]
    scalars: Mapping[str, float | None]  # for each input; None for a tensor
    tensors: Named  # as a filter policy sees them
    fields: Mapping[str, Any]  # the rest of the workload
    to_store: Callable[[Named], Named] = dict

    def note(self, axes: Mapping[str, int], kept: Named) -> Note:
        inputs = {
            name: {"type": "random"} if value is None else {"type": "scalar", "value": value}
            for name, value in self.scalars.items()
        }
        workload, tensors = {"axes": axes, "inputs": inputs, **self.fields}, self.to_store(kept)
        size, blob = sum(x.nbytes for x in tensors.values()), functools.partial(_blob, tensors)
        if size > MOST_BLOB_BYTES:
            return Note(self.subject, workload, [*tensors], size, blob)
        return Note(self.subject, workload, [*tensors], size, blob() if tensors else b"")


def adapted(call: Call, snapshot: Snapshot, saved: Named, caps: Caps) -> TracedCall:
    """The snapshot's index tensors must have reached the host."""
    op, (text, other_name, names) = call.op, _definition(call.op)
    case = op.case(snapshot.axes, {**snapshot.indices, **snapshot.scalars})
    origin = Origin(
        op=op.constants, form=call.form, capacity=call.size.capacity, layout={**snapshot.layout}
    )
    axes, scalars = {**op.axes(case), **snapshot.axes}, {**dict.fromkeys(names), **snapshot.scalars}
    # The uuid stands for these axes, so a filter policy may not change them.
    fields = {"uuid": origin.uuid(*op.size(case)), "axes": axes, "fib_apply": origin.field()}

    def to_store(kept: Named) -> Named:
        others = {name: x for name, x in kept.items() if name not in snapshot.indices}
        return others | op.index_tensors(case)

    subject = Subject(text, other_name, caps)
    return TracedCall(subject, axes, scalars, {**snapshot.indices, **saved}, fields, to_store)


def on_host(tensors: Named) -> Named:
    """Copies, for which the caller waits."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _blob(tensors: Named) -> bytes:
    # Copies, because safetensors refuses strided tensors and those that share storage.
    return safetensors.torch.save({key: x.contiguous().clone() for key, x in tensors.items()})


@functools.cache
def _definition(op: Op) -> tuple[str, str, list[str]]:
    """As JSON, a name for when its own is taken, and its inputs."""
    fields, suffix = op.definition(), hashlib.sha256(repr(op).encode()).hexdigest()[:8]
    return json.dumps(fields), f"{op.name}_{suffix}", [*fields["inputs"]]
