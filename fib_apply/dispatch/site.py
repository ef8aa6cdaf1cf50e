"""One patched function of a host: its wrapper, which is the hot path, and its counters."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fib_apply import hardware, settings, torch_internals, usage
from fib_apply.adapters.base import Adapter, Call, Observer
from fib_apply.admission import EVER_NEW, Admission
from fib_apply.candidates.candidate import Choice
from fib_apply.candidates.codegen import tensors_in
from fib_apply.dispatch import active, custom_ops
from fib_apply.dispatch.binding import binder, parameters_of, with_defaults_of
from fib_apply.dispatch.fast_path import UNLIKE, FastPath
from fib_apply.dispatch.probation import FAILED, Due, Probation
from fib_apply.dispatch.route import MISSED, Record, Route, is_thorough
from fib_apply.dispatch.safeguards import Safeguards
from fib_apply.dispatch.spans import Spans
from fib_apply.errors import Declined, DrawFailed, FailedInPlace
from fib_apply.log import summarise, warn_once

MOST_ROUTES = 8192
# A route asks for a repeat on these calls of each period: its solution may not yet have been
# checked, or another route may have taken its place.
REPEAT_PERIOD, REPEAT_CALLS = 256, (2, 4)
Choose = Callable[[Call], Choice]


class Site:
    serving = True  # the application's calls, and not a benchmark's

    def __init__(self, adapter: Adapter, original: Callable[..., Any]) -> None:
        self.adapter, self.original = adapter, original
        self._declared = adapter.declared(original)
        self.read = binder(self._declared, adapter.read, adapter.ignored)
        self.idle = True
        self.choose: Choose | None = None
        self.record: Record | None = None
        self._safeguards: Safeguards | None = None
        self.routes: dict[Hashable, Route] = {}  # several keys may share one
        self._spans: Spans | None = None
        self.fast_path = FastPath(self.recover, self.fallback())
        self._choices: dict[Hashable, Choice] = {}  # keys that differ in a scale share one
        self._hits = self._misses = self._retired_calls = 0
        self._declines: Counter[str] = Counter()
        self._admission = Admission(self._calls)
        self._ever_new = Route(adapter, EVER_NEW, Choice(), None)
        self._draws = self._has_drawn = False
        self.wrapper = self._wrap()
        self.compiled = original
        if self.serving:
            self.compiled = custom_ops.for_compiler(adapter, original, self.wrapper)

    def configure(self, choose: Choose | None, record: Record | None) -> None:
        self.retire_routes()
        self.choose, self.record = choose, record
        self.idle = not (choose or record)
        self._safeguards = getattr(choose, "safeguards", None)
        rows_alike = None if is_thorough(record) else getattr(choose, "rows_alike", None)
        self._spans = rows_alike and Spans(self.adapter, rows_alike)
        self._admission, self._retired_calls = Admission(self._calls), 0
        # A draw is never put off, or a seed's tokens would depend on the calls before it.
        self._draws = self.adapter.op_class.draws and settings.toggle(settings.SAMPLING)
        if self._safeguards:
            self._safeguards.builder.start_up(self.adapter)
        if self.idle:
            self.adapter.forget()

    def fallback(self) -> Callable[..., Any]:
        """What serves the calls that are not substituted."""
        return self.adapter.fallback(self.original)

    def hear_of(self, call: Call) -> None:
        """Some site has met a new shape."""

    def counts(self) -> tuple[int, int, Counter[str]]:
        """Hits, misses, and declined calls by reason. Each capture asks, so it must be quick."""
        hits, misses, declines = self._hits, self._misses, self._declines.copy()
        for route in {*self.routes.values(), self._ever_new}:
            missed = route.calls - route.hits
            declined = {route.refusal: route.calls} if route.refusal else route.declines or {}
            for reason, count in [*declined.items()]:
                declines[reason] += count
                missed -= count
            hits += route.hits
            misses += missed if self.choose else 0
        return hits, misses, +declines

    def retire_routes(self) -> None:
        self._hits, self._misses, self._declines = self.counts()
        for route in {*self.routes.values()}:
            route.retired = True
            self._retired_calls += route.calls
        self.routes.clear()
        self._choices.clear()
        if self._spans:
            self._spans.clear()
        self._ever_new.calls = 0
        self.fast_path.by_size.clear()

    def _calls(self) -> int:
        return self._retired_calls + sum(route.calls for route in {*self.routes.values()})

    def _wrap(self) -> Callable[..., Any]:
        original, fallback, find = self.original, self.fallback(), self.routes.get
        read = with_defaults_of(self._declared, self.adapter.read) or self.read
        # Other tracers, such as torch.export's, pass fake tensors, and those are declined.
        is_compiling = torch.compiler.is_dynamo_compiling
        is_capturing, stateless = torch_internals.is_capturing, self.adapter.stateless
        fast_calls, expect = self.fast_path.by_size, self.fast_path.expect

        # A plain closure: wrapt's FunctionWrapper breaks torch.compile on flashinfer's ROCm port.
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal read
            if self.idle:
                return original(*args, **kwargs)
            if is_compiling():
                return self.compiled(*args, **kwargs)
            if fast_calls:
                try:
                    repeat = fast_calls.get(
                        (args[0] if args else next(iter(kwargs.values()))).nbytes
                    )
                except Exception:
                    repeat = None
                if repeat and (result := repeat(args, kwargs)) is not UNLIKE:
                    return result
            route = probation = None
            try:
                try:
                    key, context, tensors = read(*args, **kwargs)
                except TypeError:
                    read = self.read  # this application passes more than the adapter reads
                    key, context, tensors = read(*args, **kwargs)
                route = find(key) or self._open(key, args, kwargs)
                route.calls += 1
                if route.live:
                    if stateless and route.calls % REPEAT_PERIOD in REPEAT_CALLS:
                        expect(route, args, kwargs, (key, context, tensors))
                    for guard, eager, captured in () if route.remembering else route.variants:
                        if guard(*tensors):
                            serve = eager if eager is captured or not is_capturing() else captured
                            result = serve(context, *tensors)
                            break
                    else:
                        result = route.take(context, tensors)
                    if result is not MISSED:
                        route.hits += 1
                        return result
            except Due as due:
                probation = due.probation
            except Exception as error:
                self.recover(route, error)
            # Outside the handler, so that the host's own errors carry no trace of ours.
            if route and probation:
                return self._check(route, probation, (context, *tensors), args, kwargs)
            return fallback(*args, **kwargs)

        return wrapper

    def observing(self, observer: Observer, original: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapper for the function that `observer` listens to."""
        observe = binder(original, observer.observe, observer.ignored)
        unheeded = observer.unheeded

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.idle or (args and unheeded(args[0])) or torch.compiler.is_compiling():
                return original(*args, **kwargs)
            result = original(*args, **kwargs)
            try:
                for key, context in observe(*args, **kwargs):
                    route = self.route(key)
                    route.replays += 1
                    route.trace(context, ())
            except Exception as error:
                observer.refuse(args[0] if args else kwargs["self"], self._reason(error))
            return result

        return wrapper

    def route(self, key: Hashable) -> Route:
        return self.routes.get(key) or self._open(key)

    def _open(
        self, key: Hashable, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Route:
        shared = self._spans and self._spans.find(key)
        if shared and len(self.routes) < MOST_ROUTES:
            return self.routes.setdefault(key, shared)
        if not (self.record or self._draws or self._admission.admits(key)):
            return self._ever_new
        usage.note_call()
        if len(self.routes) >= MOST_ROUTES:
            self.retire_routes()
        try:
            call = self.adapter.describe(key)
            choice = self._choice(call)
            route = Route(self.adapter, call, choice, self.record, self._safeguards)
        except Exception as error:
            route = Route(self.adapter, self._reason(error), Choice(), None)
        if any(True for _ in tensors_in(key)):  # given for a number, and a key would keep it alive
            raise Declined(route.refusal or "a tensor was given for a number")
        if self._safeguards and route.call:
            self._safeguards.builder.first_seen(call)
            for site in active.sites:
                site.hear_of(call)
            if call.op.draws and any(choice) and not self._has_drawn:
                self._warm_up_sampler(call, args, kwargs or {})
        if self._spans:
            self._spans.add(key, route)
        return self.routes.setdefault(key, route)

    def _choice(self, call: Call) -> Choice:
        key = (call.op, call.form, call.size, call.device)
        if (choice := self._choices.get(key)) is None:
            choice = self._choices[key] = self.choose(call) if self.choose else Choice()
        return choice

    def _warm_up_sampler(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Its result cannot be the caller's, or a seed would not always give the same tokens."""
        if call.device != hardware.CPU_INDEX and not hardware.capturing(call.device):
            self._has_drawn = True
            with contextlib.suppress(Exception):  # the call itself is about to meet it
                bound = self._bound(args, kwargs)
                bound.arguments["generator"] = torch.Generator(hardware.torch_device(call.device))
                self.fallback()(*bound.args, **bound.kwargs)

    def _check(
        self,
        route: Route,
        probation: Probation,
        values: tuple[Any, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The original serves the call, and any solution that is due is held to its result."""
        call, adapter = route.call, self.adapter
        assert call is not None
        returned = []

        def stock() -> Any:
            returned.append(self.fallback()(*args, **kwargs))
            return None if adapter.returns_scratch else returned[0]

        _, outcome = probation.check(
            values,
            stock,
            lambda: adapter.written(call, self._bound(args, kwargs).arguments),
        )
        if outcome is not None:
            self._count(route, outcome)
        return returned[0]

    def _count(self, route: Route, reason: str) -> None:
        """As declined, or without a reason as a hit."""
        if route.retired:  # during this call, which was then counted as a miss
            self._misses -= 1
            self._hits += not reason
            self._declines.update([reason] if reason else [])
        elif reason:
            route.decline(reason)
        else:
            route.hits += 1

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        return inspect.Signature([*parameters_of(self._declared).values()]).bind(*args, **kwargs)

    def recover(self, route: Route | None, error: Exception) -> None:
        """Account for a call that the host is about to serve after all."""
        if isinstance(error, DrawFailed):
            raise error
        if route is None:
            # Not logged: the host is about to raise its own error for such arguments.
            known = isinstance(error, Declined)
            self._declines[str(error) if known else "the arguments are not understood"] += 1
            usage.note_call()
        elif not isinstance(error, Declined) and route.fail(error):
            route.decline(FAILED)
            active.refresh()
            if isinstance(error, FailedInPlace):
                raise error
        else:
            self._count(route, self._reason(error))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, Declined):
            return str(error)
        warn_once(
            f"the {self.adapter.name} adapter failed ({summarise(error)}), so the original serves "
            "such calls. Please report this.",
            cause=f"{self.adapter.name} {type(error).__name__}",
        )
        return "the adapter failed"
