"""What happens to the calls that share one key."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from fib_apply import hardware, settings
from fib_apply.adapters.base import Adapter, Call, Serve, Tensors, require
from fib_apply.adapters.layouts import guard_of
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.dispatch import active, fusion, verifying
from fib_apply.dispatch.probation import FAILED, Probation, Values
from fib_apply.dispatch.safeguards import Safeguards
from fib_apply.errors import Declined, DrawFailed
from fib_apply.evidence.failures import switch_off, switched_off
from fib_apply.log import summarise

MISSED = object()
MOST_VARIANTS = 16
# A guard over the tensors, then how to serve them eagerly and under capture.
Variant = tuple[Callable[..., bool], Serve, Serve]
Record = Callable[["Route", Any, Tensors], bool]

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
        *("remembering", "replays", "retired", "safeguards", "span", "trials", "variants"),
    )

    def __init__(
        self,
        adapter: Adapter,
        call: Call | str,
        choice: Choice,
        record: Record | None,
        safeguards: Safeguards | None = None,
    ):
        """`call` may instead be the reason why this key is declined."""
        self.adapter, self.choice, self.safeguards = adapter, choice, safeguards
        self.call = None if isinstance(call, str) else call
        self.refusal = call if isinstance(call, str) else ""
        self.record = record  # until the workload has been taken
        self.remembering = bool(record and self.call and _remembers(record, adapter, self.call))
        self.live = bool(record or any(choice))  # if not, counting a call is all there is to do
        self.variants: list[Variant] = []
        self.trials: list[_Trial] = []  # variants whose solutions are not yet built and checked
        self.calls = self.hits = self.replays = 0
        self.declines: Counter[str] | None = None
        self.retired = False
        self.span: range | None = None  # the numbers of rows, if several share it

    def take(self, context: Any, tensors: Tensors) -> Any:
        """Trace and serve a call that no variant has matched. Returns its result, or MISSED."""
        call = self.call
        assert call is not None
        if self.record:
            self._check(call, tensors)
            self.trace(context, tensors)
        if self.remembering and call.size.capacity:
            self.adapter.remember(call, context, tensors)
        elif self.remembering:
            self._follow(call, tensors)
        if not any(self.choice):
            return MISSED
        capturing = hardware.capturing(call.device)
        if variant := self._variant(tensors):
            return variant[1 + capturing](context, *tensors)
        trial = next((each for each in self.trials if each.guard(*tensors)), None)
        if trial is None:
            require(not capturing, "first seen under graph capture")
            if (trial := self._admit(call, context, tensors)) is None:
                return self.variants[0][1](context, *tensors)
        serve = trial.serving((context, *tensors), capturing) or _missing
        if capturing and serve is not _missing:
            serve = self._merging(call, serve)
        if serves := trial.settled():
            self._settle(call, trial.guard, *serves)
            self.trials = [each for each in self.trials if each is not trial]
        return serve(context, *tensors)

    def settled(self, tensors: Tensors) -> Variant | None:
        """The variant for these tensors, if nothing is left to do but count and serve them."""
        return None if self.record or self.remembering else self._variant(tensors)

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

    def _follow(self, call: Call, tensors: Tensors) -> None:
        most = 0
        with contextlib.suppress(Declined):
            self._check(call, tensors)
            if len(tensors[0]) <= fusion.FOLLOWED_ROWS:
                most = fusion.FOLLOWED_WHILE_SERVING if self.safeguards else fusion.FOLLOWED_CALLS
                fusion.trace(self.adapter, call, tensors)
        if self.calls >= most and not self.record:
            self.remembering, self.live = False, any(self.choice)

    def _merging(self, call: Call, serve: Serve) -> Serve:
        """Only where some chain has evidence, since watching a capture costs time."""
        shipped = self.choice.captured and not self.choice.captured.solution
        if not (shipped and self.safeguards and fusion.follows(self.adapter, call)):
            return serve
        measured = self.safeguards.builder.measured_kinds(call.device)
        wanted = any(each.op_class.kind in measured for each in fusion.chains_of(self.adapter))
        return fusion.merging(self.adapter, call, serve) if wanted else serve

    def _variant(self, tensors: Tensors) -> Variant | None:
        return next((each for each in self.variants if each[0](*tensors)), None)

    def _check(self, call: Call, tensors: Tensors) -> None:
        _require_plain(tensors)
        require(len(set(map(id, tensors))) == len(tensors), "one tensor is passed twice")
        self.adapter.check(call, tensors)

    def _admit(self, call: Call, context: Any, tensors: Tensors) -> "_Trial | None":
        """Adds a trial for tensors like these, or else a variant."""
        _require_plain(tensors)  # no guard can be made for anything else
        guard = guard_of(tensors, self.adapter.free_axes(call))
        try:
            self._check(call, tensors)
        except Declined as reason:
            refuse = _declining(str(reason))
            self._keep((guard, refuse, refuse))
            return None
        if self.safeguards and not call.op.draws:
            trial = _Trial(self, call, guard, self.safeguards)
            self.trials = [trial, *self.trials[: MOST_VARIANTS - 1]]
            return trial
        if self.safeguards:
            self.safeguards.builder.before_use(self.adapter, call, self.choice, context, tensors)
        serves = {}
        # For both modes now: under capture it would be too late.
        for candidate in {each for each in self.choice if each and each.digest not in switched_off}:
            try:
                serves[candidate] = _prepare(candidate, self.adapter, call, (context, *tensors))
            except Declined:
                raise  # it may depend on an address or a workspace, which no guard covers
            except Exception as error:
                _switch_off(call, candidate, error)
                active.refresh()  # the next best takes over from the next call
                raise Declined(FAILED) from error
        self._settle(call, guard, *(serves.get(each) if each else None for each in self.choice))
        return None

    def _settle(
        self, call: Call, guard: Callable[..., bool], eager: Serve | None, captured: Serve | None
    ) -> None:
        captured = eager if call.device == hardware.CPU_INDEX else captured
        captured = captured and self._merging(call, captured)
        self._keep((guard, eager or _missing, captured or _missing))

    def _keep(self, variant: Variant) -> None:
        self.variants = [variant, *self.variants[: MOST_VARIANTS - 1]]


class _Trial(Probation):
    def __init__(
        self, route: Route, call: Call, guard: Callable[..., bool], safeguards: Safeguards
    ) -> None:
        self.guard, self._adapter, self._call = guard, route.adapter, call
        self._safeguards = safeguards
        checks = safeguards.checks_for((call.op, call.form, call.device))
        super().__init__(call.op.name, route.choice, call.device, checks, safeguards.period)

    def prepare(self, candidate: Candidate, values: Values) -> Serve:
        require(candidate.digest not in switched_off, FAILED)
        builder, (context, *tensors) = self._safeguards.builder, values
        builder.before_use(self._adapter, self._call, self._choice, context, (*tensors,))
        return _prepare(candidate, self._adapter, self._call, values, wait=False)

    def judge(self, candidate: Candidate) -> verifying.Judge:
        return verifying.by_op(self._call.op)

    def raised(self, candidate: Candidate, error: Exception) -> None:
        switch_off(candidate, error)
        active.refresh()

    def differed(self, candidate: Candidate, fault: str, values: Values) -> None:
        call, suspect = self._call, Route(self._adapter, self._call, Choice(), None)
        suspect.calls = 1
        baseline = self._safeguards.failures.baseline(call.form)
        self._safeguards.bar(
            candidate, baseline, call.op.name, fault, lambda to: to(suspect, values[0], values[1:])
        )
        active.refresh()


def is_thorough(record: Record | None) -> bool:
    """Whether it wants to hear of every batch size, and of every replay."""
    return bool(record) and getattr(record, "thorough", True)


def _remembers(record: Record, adapter: Adapter, call: Call) -> bool:
    """Whether tracing needs more than the first call: to count replays, or to find chains."""
    if call.size.capacity:
        return is_thorough(record)
    return fusion.follows(adapter, call)


def _prepare(
    candidate: Candidate, adapter: Adapter, call: Call, values: Values, wait: bool = True
) -> Serve:
    context, tensors = values[0], values[1:]
    serve = candidate.prepare(adapter, call, context, tensors, wait)
    return _without_gradients(serve) if any(t.requires_grad for t in tensors) else serve


def _require_plain(tensors: Tensors) -> None:
    plain = (torch.Tensor, torch.nn.Parameter)
    is_plain = all(type(each) in plain and not each.is_nested for each in tensors)
    require(is_plain, "an argument is not a plain tensor")


def _switch_off(call: Call, candidate: Candidate, error: Exception) -> None:
    if call.op.draws:
        raise DrawFailed(
            f"solution {candidate.name} failed ({summarise(error)}). The original does not take "
            f"over, since all ranks must draw alike. Unset {settings.SAMPLING} on all of them."
        ) from error
    switch_off(candidate, error)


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
