"""Serves the calls of `apply` for one definition. Only a new kind of call consults the evidence."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply import builders, hardware, settings, usage
from fib_apply.adapters.base import Serve, require
from fib_apply.admission import EVER_NEW, Admission
from fib_apply.apply.outcomes import HIT, MISS, outcomes
from fib_apply.apply.trial import Trial, build_ahead, draws, serve_of
from fib_apply.builders.calling import device_of
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition
from fib_apply.dispatch import arguments
from fib_apply.dispatch.probation import FAILED, Due, Values
from fib_apply.dispatch.safeguards import Safeguards
from fib_apply.dispatch.site import MOST_ROUTES
from fib_apply.errors import Declined
from fib_apply.evidence import absence
from fib_apply.evidence.config import ApplyConfig, ApplyConfigRegistry
from fib_apply.evidence.definitions import find_definition
from fib_apply.evidence.entry import Entry
from fib_apply.evidence.failures import fallback_baseline, switch_off
from fib_apply.evidence.ranking import Barred, Ranking
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.log import summarise, warn_once

_UNFIT = "the arguments are not the definition's"
Fallback = Callable[..., Any]


@dataclass(slots=True)
class ShapeRoute:
    entries: tuple[Entry | None, Entry | None] = (None, None)  # eager, and captured
    serves: tuple[Serve | None, Serve | None] = (None, None)
    trial: Trial | None = None  # until it has given those
    otherwise: str = MISS  # or why such calls are declined
    device: int = hardware.CPU_INDEX
    requires_grad: bool = False


_EVER_NEW = ShapeRoute(otherwise=EVER_NEW)


class Dispatcher:
    def __init__(
        self,
        name: str,
        reader: EvidenceReader,
        configs: ApplyConfigRegistry | None,
        safeguards: Safeguards | None,
    ) -> None:
        usage.note_call()
        self._name, self._reader, self._margin = name, reader, settings.min_speedup()
        self._config = ApplyConfig() if configs is None else configs.get(name)
        self._safeguards = safeguards
        self._rankings: dict[str, Ranking] = {}
        self._routes: dict[Hashable, ShapeRoute] = {}
        self._baselines: dict[Hashable, str] = {}
        self._calls = 0
        self._admission = Admission(lambda: self._calls)
        self._definition: Definition | None = None
        with contextlib.suppress(OSError):
            self._definition = find_definition(reader, name)
        self._inputs = len(self._definition.inputs) if self._definition else 0
        if self._config and not self._definition:
            where = reader.root or "the TraceSet"
            why = f": {why}" if (why := absence.why_unmounted(reader.root)) else ""
            warn_once(f"{where} has no definition named {name!r}, so its calls run unchanged{why}.")

    def call(
        self, args: Values, kwargs: Mapping[str, Any], fallback: Fallback | None, identity: object
    ) -> Any:
        entry, cause, trial = None, None, None
        try:
            values = args if len(args) == self._inputs and not kwargs else self._bind(args, kwargs)
            baseline = "" if fallback is None else self._baseline(fallback, identity)
            key = (arguments.key_of(values), baseline)
            route = self._routes.get(key) or self._open(key, values, baseline)
            self._calls += route is not _EVER_NEW
            outcome, (eager, captured) = route.otherwise, route.entries
            if eager or captured:
                _require_usual_modes(route)
                matters = route.trial is not None or eager is not captured
                capturing = matters and hardware.capturing(route.device)
                entry, serve = route.entries[capturing], route.serves[capturing]
                if pending := route.trial:
                    serve = pending.serving(values, capturing)
                    if serves := pending.settled():
                        route.serves, route.trial = serves, None
                if serve:
                    result = serve(*values)
                    outcomes[HIT] += 1
                    return result
        except Due:
            trial = pending
        except Declined as reason:
            outcome, cause = str(reason), reason.__cause__
        except Exception as error:
            outcome, cause = self._recover(entry.candidate if entry else None, error), error
        # Outside the handlers, so that the fallback's errors carry no trace of ours.
        if trial and fallback is not None:
            stock = functools.partial(fallback, *args, **kwargs)
            result, verdict = trial.check(values, stock, functools.partial(trial.written, values))
            outcomes[MISS if verdict is None else verdict or HIT] += 1
            return result
        outcomes[outcome] += 1
        if fallback is not None:
            return fallback(*args, **kwargs)
        if outcome == _UNFIT and cause:
            raise cause
        why = "no current evidence covers the call" if outcome is MISS else outcome
        raise RuntimeError(f"{self._name} has no fallback, and {why}") from cause

    def _baseline(self, fallback: Fallback, identity: Any) -> str:
        """A fallback that is not decorated may be a new object in every call."""
        if identity is None:
            function = getattr(fallback, "func", fallback)
            identity = getattr(function, "__code__", None) or (
                type(function),
                getattr(function, "__name__", ""),
            )
        if (baseline := self._baselines.get(identity)) is None:
            if len(self._baselines) >= MOST_ROUTES:
                self._baselines.clear()
            baseline = self._baselines[identity] = fallback_baseline(self._name, fallback)
        return baseline

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if not (self._definition and self._config):
            return ()
        try:
            return arguments.in_order(self._definition, args, kwargs)
        except (TypeError, ValueError) as error:
            warn_once(f"{error}, so such calls run unchanged.", cause=f"arguments {self._name}")
            raise Declined(_UNFIT) from error

    def _open(self, key: Hashable, values: Values, baseline: str) -> ShapeRoute:
        """Without a fallback there is no `baseline`."""
        if baseline and not self._admission.admits(key):
            return _EVER_NEW
        if len(self._routes) >= MOST_ROUTES:
            self._routes.clear()
        definition, config = self._definition, self._config
        try:
            require(config, "the definition has no ApplyConfig")
            require(definition, "the definition is not in the dataset")
            assert definition and config
            axes = arguments.check(definition, values)
        except Declined as reason:
            return self._routes.setdefault(key, ShapeRoute(otherwise=str(reason)))
        device = device_of(values)
        index = device.index if device.type == "cuda" else hardware.CPU_INDEX
        require(not hardware.capturing(index), "first seen under graph capture")
        require(not builders.inside_solution(), "called from inside a solution")
        ranking = self._ranking(definition, config, index, values)
        # With nothing to fall back on, a correct solution need not be a faster one.
        margin = self._margin if baseline else 0
        barred = self._barred(ranking, baseline)

        def choose(captured: bool) -> Entry | None:
            return ranking.choose(axes, captured and index != hardware.CPU_INDEX, margin, barred)

        route = ShapeRoute((choose(False), choose(True)), device=index)
        route.requires_grad = any(getattr(value, "requires_grad", False) for value in values)
        exempt = any(each and draws(definition, each) for each in route.entries)
        if (safeguards := self._safeguards) and baseline and any(route.entries) and not exempt:
            checks = safeguards.checks_for((baseline, index, len(values)))
            route.trial = Trial(
                definition, route.entries, index, checks, safeguards, baseline, self._routes.clear
            )
            return self._routes.setdefault(key, route)
        try:
            eager = self._built(functools.partial(choose, False), values)
            same = choose(True) is eager[0]
            captured = eager if same else self._built(functools.partial(choose, True), values, True)
        except Declined as reason:
            return self._routes.setdefault(key, ShapeRoute(otherwise=str(reason)))
        route.entries, route.serves = (eager[0], captured[0]), (eager[1], captured[1])
        return self._routes.setdefault(key, route)

    def _built(
        self, choose: Callable[[], Entry | None], values: Values, run_once: bool = False
    ) -> tuple[Entry | None, Serve | None]:
        """The best that can be built, for a call that waits for it and is not checked."""
        while entry := choose():
            try:
                serve = serve_of(entry, values, wait=True)
                if run_once and entry.candidate.solution:
                    # Its first launch may compile and tune, which a capture would not allow.
                    with torch.no_grad(), torch.cuda.device(device_of(values)):
                        serve(*values[: self._inputs])
                return entry, serve
            except Declined:
                raise
            except Exception as error:
                self._recover(entry.candidate, error)
        return None, None

    def _barred(self, ranking: Ranking, baseline: str) -> Barred:
        if not self._safeguards:
            return frozenset()
        failures = self._safeguards.failures
        digests = frozenset(each.digest for each in failures if each.baseline == baseline)
        for each in ranking.entries if digests else ():
            failures.remind(each.candidate, baseline)
        return digests

    def _ranking(
        self, definition: Definition, config: ApplyConfig, device: int, values: Values
    ) -> Ranking:
        gpu = hardware.identify(device)
        if gpu.model not in self._rankings:
            readers = self._reader.with_shipped()
            ranking = Ranking(definition, self._reader, gpu.model, config, *readers[1:])
            self._rankings[gpu.model] = ranking
            for entry in ranking.entries:
                self._reader.bans.remind(entry.candidate.name)
            if not ranking.entries:
                absence.warn(readers, gpu, self._name, self._name, None)
            winners = config.ahead(ranking.winners(self._margin))
            build_ahead(winners, values[: self._inputs], device)
        return self._rankings[gpu.model]

    def _recover(self, culprit: Candidate | None, error: Exception) -> str:
        """Returns the reason under which the call is counted."""
        if culprit is None:
            warn_once(
                f"apply failed on {self._name} ({summarise(error)}), so such calls run unchanged.",
                cause=f"apply {self._name} {type(error).__name__}",
            )
            return "apply failed"
        switch_off(culprit, error)
        self._routes.clear()
        return FAILED


def _require_usual_modes(route: ShapeRoute) -> None:
    """What no key covers: the modes that the calling thread is in."""
    if route.requires_grad and torch.is_grad_enabled():
        raise Declined("gradients are needed")
    if torch.is_autocast_enabled("cpu" if route.device < 0 else "cuda"):
        raise Declined("autocast is on")
    if route.device >= 0 and route.device != torch.cuda.current_device():
        raise Declined("the tensors are not on the current device")
