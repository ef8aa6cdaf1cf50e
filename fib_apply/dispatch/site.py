"""One patched flashinfer function: its wrapper, which is the hot path, and its counters."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from fib_apply import settings, usage
from fib_apply.adapters.base import Adapter, Call, Observer, Tensors
from fib_apply.dispatch import custom_ops, switchboard
from fib_apply.dispatch.binding import binder, parameters_of, with_defaults_of
from fib_apply.dispatch.candidate import Choice
from fib_apply.dispatch.repeats import UNLIKE, Repeats
from fib_apply.dispatch.route import MISSED, Record, Route, switched_off
from fib_apply.dispatch.verifying import Due, Sampler, report, verify
from fib_apply.errors import Declined, DrawFailed
from fib_apply.log import summarise, warn_once

MOST_ROUTES = 8192
# A route's second call gets it a repeat. If another has taken its place, it asks again this often.
REPEAT_PERIOD = 256
Choose = Callable[[Call], Choice]
_is_capturing = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)


class Site:
    serving = True  # the application's calls, and not a benchmark's

    def __init__(self, adapter: Adapter, original: Callable[..., Any]) -> None:
        self.adapter, self.original = adapter, original
        self.read = binder(original, adapter.read, adapter.ignored)
        self.idle = True
        self.choose: Choose | None = None
        self.record: Record | None = None
        self._sampler: Sampler | None = None
        self.routes: dict[Hashable, Route] = {}
        self.repeats = Repeats(_is_capturing, self.recover, adapter.fallback(original))
        self._hits = self._misses = 0
        self._declines: Counter[str] = Counter()
        self.wrapper = self._wrap()
        self.compiled = original
        if self.serving:
            self.compiled = custom_ops.for_compiler(adapter, original, self.wrapper)

    def configure(self, choose: Choose | None, record: Record | None) -> None:
        self.retire_routes()
        self.choose, self.record = choose, record
        self.idle = not (choose or record)
        period = settings.verify_period() if choose and self.serving else 0
        self._sampler = Sampler(period) if period else None
        if self.idle:
            self.adapter.forget()

    def counts(self) -> tuple[int, int, Counter[str]]:
        """Hits, misses, and declined calls by reason."""
        hits, misses, declines = self._hits, self._misses, self._declines.copy()
        for route in list(self.routes.values()):
            declined = Counter({route.refusal: route.calls} if route.refusal else route.declines)
            hits += route.hits
            misses += route.calls - route.hits - declined.total() if self.choose else 0
            declines += declined
        return hits, misses, declines

    def retire_routes(self) -> None:
        self._hits, self._misses, self._declines = self.counts()
        for route in list(self.routes.values()):
            route.retired = True
        self.routes.clear()
        self.repeats.by_size.clear()

    def _wrap(self) -> Callable[..., Any]:
        original, find = self.original, self.routes.get
        fallback = self.adapter.fallback(original)
        read = with_defaults_of(original, self.adapter.read) or self.read
        # Other tracers, such as torch.export's, pass fake tensors, and those are declined.
        is_compiling = torch.compiler.is_dynamo_compiling
        is_capturing, stateless = _is_capturing, self.adapter.stateless
        repeats, expect = self.repeats.by_size, self.repeats.expect

        # A plain closure: wrapt's FunctionWrapper breaks torch.compile on flashinfer's ROCm port.
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal read
            if self.idle:
                return original(*args, **kwargs)
            if is_compiling():
                return self.compiled(*args, **kwargs)
            if repeats:
                try:
                    repeat = repeats.get((args[0] if args else next(iter(kwargs.values()))).nbytes)
                except Exception:
                    repeat = None
                if repeat and (result := repeat(args, kwargs)) is not UNLIKE:
                    return result
            route = None
            try:
                try:
                    key, context, tensors = read(*args, **kwargs)
                except TypeError:
                    read = self.read  # this application passes more than the adapter reads
                    key, context, tensors = read(*args, **kwargs)
                route = find(key) or self._open(key)
                route.calls += 1
                if route.live:
                    if stateless and route.calls % REPEAT_PERIOD == 2:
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
                assert route is not None
                result = self._verify(route, due, context, tensors, args, kwargs)
                if result is not MISSED:
                    return result
            except Exception as error:
                self.recover(route, error)
            # Outside the handler, so that flashinfer's own errors carry no trace of ours.
            return fallback(*args, **kwargs)

        return wrapper

    def observing(self, observer: Observer, original: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapper for the function that `observer` listens to."""
        observe = binder(original, observer.observe, observer.ignored)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.idle or torch.compiler.is_compiling():
                return original(*args, **kwargs)
            result = original(*args, **kwargs)
            try:
                for key, context in observe(*args, **kwargs):
                    route = self.routes.get(key) or self._open(key)
                    route.replays += 1
                    route.trace(context, ())
            except Exception as error:
                observer.refuse(args[0] if args else kwargs["self"], self._reason(error))
            return result

        return wrapper

    def _open(self, key: Hashable) -> Route:
        usage.note_call()
        if len(self.routes) >= MOST_ROUTES:
            self.retire_routes()
        try:
            call = self.adapter.describe(key)
            choice = self.choose(call) if self.choose else Choice()
            route = Route(self.adapter, call, choice, self.record, self._sampler)
        except Exception as error:
            route = Route(self.adapter, self._reason(error), Choice(), None)
        return self.routes.setdefault(key, route)

    def _verify(
        self,
        route: Route,
        due: Due,
        context: Any,
        tensors: Tensors,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Serve a call, and hold it to flashinfer's. Returns its result, or MISSED."""
        call, adapter = route.call, self.adapter
        assert call is not None
        stock = functools.partial(adapter.fallback(self.original), *args, **kwargs)
        signature = inspect.Signature([*parameters_of(self.original).values()])
        try:
            result, fault = verify(
                call.op,
                lambda: adapter.written(call, signature.bind(*args, **kwargs).arguments),
                stock,
                lambda: due.serve(context, *tensors),
            )
        except Exception as error:
            self.recover(route, error)
            return MISSED
        if not fault:
            route.hits += 1
            return result
        route.decline("the result was not flashinfer's")
        switched_off.add(due.candidate.digest)
        save = getattr(self.choose, "save_suspect", None)
        root = save and save(Route(adapter, call, Choice(), None), context, tensors)
        report(
            due.candidate, f"{call.op.name} with {call.size.rows} rows", fault, "flashinfer", root
        )
        switchboard.refresh()
        return result

    def recover(self, route: Route | None, error: Exception) -> None:
        """Account for a call that flashinfer is about to serve after all."""
        if isinstance(error, DrawFailed):
            raise error
        if route is None:
            # Not logged: flashinfer is about to raise its own error for such arguments.
            known = isinstance(error, Declined)
            self._declines[str(error) if known else "the arguments are not understood"] += 1
            usage.note_call()
        elif not isinstance(error, Declined) and route.fail(error):
            route.decline("the solution failed")
            switchboard.refresh()
        else:
            route.decline(self._reason(error))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, Declined):
            return str(error)
        warn_once(
            f"the {self.adapter.name} adapter failed ({summarise(error)}), so flashinfer serves "
            "such calls. Please report this.",
            cause=f"{self.adapter.name} {type(error).__name__}",
        )
        return "the adapter failed"
