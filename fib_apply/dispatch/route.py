"""What happens to the calls that share one key."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fib_apply import hardware, settings
from fib_apply.adapters.base import Adapter, Call, Serve, Tensors, require
from fib_apply.dispatch import switchboard
from fib_apply.dispatch.candidate import Candidate, Choice
from fib_apply.dispatch.verifying import Sampler
from fib_apply.errors import Declined, DrawFailed
from fib_apply.log import summarise, warn_once

MISSED = object()
MOST_VARIANTS = 16
# A guard over the tensors, then how to serve them eagerly and under capture.
Variant = tuple[Callable[..., bool], Serve, Serve]
Record = Callable[["Route", Any, Tensors], bool]

switched_off: set[str] = set()  # digests of the solutions that have failed in this process
_recording = threading.RLock()  # one thread at a time hands the tracer a new workload
if hasattr(os, "register_at_fork"):  # or a child could inherit it from a thread that it lacks
    os.register_at_fork(
        before=_recording.acquire,
        after_in_parent=_recording.release,
        after_in_child=_recording.release,
    )


class Route:
    __slots__ = (
        *("adapter", "call", "calls", "choice", "declines", "hits", "live", "record", "refusal"),
        *("remembering", "replays", "retired", "sampler", "variants"),
    )

    def __init__(
        self,
        adapter: Adapter,
        call: Call | str,
        choice: Choice,
        record: Record | None,
        sampler: Sampler | None = None,
    ):
        """`call` may instead be the reason why this key is declined."""
        self.adapter, self.choice, self.sampler = adapter, choice, sampler
        self.call = None if isinstance(call, str) else call
        self.refusal = call if isinstance(call, str) else ""
        self.record = record  # until the workload has been taken
        self.remembering = bool(record and self.call and self.call.size.capacity)
        self.live = bool(record or any(choice))  # if not, counting a call is all there is to do
        self.variants: list[Variant] = []
        self.calls = self.hits = self.replays = 0
        self.declines: Counter[str] | None = None
        self.retired = False

    def take(self, context: Any, tensors: Tensors) -> Any:
        """Trace and serve a call that no variant has matched. Returns its result, or MISSED."""
        call = self.call
        assert call is not None
        if self.record:
            self._check(call, tensors)
            self.trace(context, tensors)
        if self.remembering:
            self.adapter.remember(call, context, tensors)
        if not any(self.choice):
            return MISSED
        capturing = hardware.capturing(call.device)
        variant = self._variant(tensors)
        if variant is None:
            require(not capturing, "first seen under graph capture")
            variant = self._prepare(call, context, tensors)
        return variant[1 + capturing](context, *tensors)

    def settled(self, tensors: Tensors) -> Variant | None:
        """The variant for these tensors, if nothing is left to do but count and serve them."""
        if self.record or self.remembering or self.sampler:
            return None
        return self._variant(tensors)

    def trace(self, context: Any, tensors: Tensors) -> None:
        if self.record is None:
            return
        with _recording:
            record: Record | None = self.record  # another thread may have been first
            if record is not None and record(self, context, tensors):
                self.record = None
                self.live = self.remembering or any(self.choice)

    def decline(self, reason: str) -> None:
        if self.declines is None:
            self.declines = Counter()
        self.declines[reason] += 1

    def fail(self, error: Exception) -> bool:
        """Switch off the solution that raised `error`. False if none can have."""
        candidate = self.call and self.choice[hardware.capturing(self.call.device)]
        if not (self.call and candidate):
            return False
        _switch_off(self.call, candidate, error)
        return True

    def _variant(self, tensors: Tensors) -> Variant | None:
        return next((each for each in self.variants if each[0](*tensors)), None)

    def _check(self, call: Call, tensors: Tensors) -> None:
        _require_plain(tensors)
        require(len(set(map(id, tensors))) == len(tensors), "one tensor is passed twice")
        self.adapter.check(call, tensors)

    def _prepare(self, call: Call, context: Any, tensors: Tensors) -> Variant:
        """Build for both modes now: under capture it would be too late."""
        _require_plain(tensors)  # no guard can be made for anything else
        try:
            self._check(call, tensors)
        except Declined as reason:
            eager = captured = _declining(str(reason))
        else:
            serves = {each: self._serve(each, call, context, tensors) for each in {*self.choice}}
            eager, captured = (serves[each] for each in self.choice)
            if self.sampler and self.choice.eager and eager is not _missing and not call.op.draws:
                eager = self.sampler.wrap((call.op, call.form), self.choice.eager, eager)
        if call.device == hardware.CPU_INDEX:
            captured = eager
        variant = (_guard(tensors, self.adapter.free_axes(call)), eager, captured)
        self.variants = [variant, *self.variants[: MOST_VARIANTS - 1]]
        return variant

    def _serve(
        self, candidate: Candidate | None, call: Call, context: Any, tensors: Tensors
    ) -> Serve:
        if candidate is None or candidate.digest in switched_off:
            return _missing
        try:
            serve = candidate.prepare(self.adapter, call, context, tensors)
        except Declined:
            raise  # it may depend on an address or a workspace, which no guard covers
        except Exception as error:
            _switch_off(call, candidate, error)
            switchboard.refresh()  # the next best takes over from the next call
            raise Declined("the solution failed") from error
        return _without_gradients(serve) if any(t.requires_grad for t in tensors) else serve


def _require_plain(tensors: Tensors) -> None:
    plain = (torch.Tensor, torch.nn.Parameter)
    require(all(type(each) in plain for each in tensors), "an argument is not a plain tensor")


def _guard(tensors: Tensors, free_axes: Mapping[int, int]) -> Callable[..., bool]:
    """Compares types, dtypes, devices, shapes, strides and requires_grad, in C."""
    sizes: list[list[int | None]] = [[*each.shape] for each in tensors]
    strides: list[list[int | None]] = [[*each.stride()] for each in tensors]
    for at, axis in free_axes.items():
        if axis < len(sizes[at]):
            sizes[at][axis] = None
            strides[at][:axis] = [None] * axis
    guards: Any = torch._C._dynamo.guards
    check: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
    return check


def _switch_off(call: Call, candidate: Candidate, error: Exception) -> None:
    if call.op.draws:
        raise DrawFailed(
            f"solution {candidate.name} failed ({summarise(error)}). flashinfer does not take "
            f"over, since all ranks must draw alike. Unset {settings.SAMPLING} on all of them."
        ) from error
    switched_off.add(candidate.digest)
    warn_once(
        f"solution {candidate.name} failed ({summarise(error)}), so it is switched off and "
        "flashinfer serves its calls. `fib-apply run` checks it again.",
        cause=candidate.digest,
    )


def _missing(*_: Any) -> Any:
    return MISSED


def _declining(reason: str) -> Serve:
    def serve(*_: Any) -> Any:
        raise Declined(reason)

    return serve


def _without_gradients(serve: Serve) -> Serve:
    def guarded(*arguments: Any) -> Any:
        require(not torch.is_grad_enabled(), "gradients are needed")
        return serve(*arguments)

    return guarded
