"""The harness whose baseline is a host's own function, with candidates served as apply would."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import Call, Form, adapters
from fib_apply.adapters.hosts import hosts
from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.base import Harness, NotRunnable, Tensors
from fib_apply.bench.harness.inputs import randomise
from fib_apply.bench.harness.timing import Calls
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.dispatch import active
from fib_apply.dispatch.route import Route
from fib_apply.dispatch.site import Site
from fib_apply.errors import Declined
from fib_apply.log import summarise
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case
from fib_apply.patching import linear


class _StrictSite(Site):
    """The serving path, except that it never hides a failure behind the host's result."""

    serving = False

    def recover(self, route: Route | None, error: Exception) -> None:
        raise error


def _serving(like: Site, candidate: Candidate) -> Callable[..., Any]:
    site = _StrictSite(like.adapter, like.original)
    site.configure(lambda call: Choice(candidate, candidate), None)
    return site.wrapper


class AdapterHarness(Harness):
    _refilled = False  # if so, the calls no longer have `values` as their inputs

    def __init__(
        self, op: Op, form: Form, case: Case, magnitude: float = 1.0, for_timing: bool = False
    ) -> None:
        self.op, self.case, self.magnitude = op, case, magnitude
        self.site, device = site_of(form), hardware.default_index()
        self.baseline = self.site.adapter.host.name
        if not torch.version.hip:  # only AMD's binaries depend on it, and it takes 2 GiB a tensor
            layout = {name: {**facts, "large": False} for name, facts in case.layout.items()}
            case = dataclasses.replace(case, layout=layout)
        case = self.site.adapter.runnable(form, case)
        self.values = op.inputs(case, hardware.torch_device(device), magnitude)
        copies = functools.partial(timing.cold_copies, device) if for_timing else lambda _: 1
        self.setup = self.site.adapter.setup(op, form, case, self.values, copies)
        for name in op.looked_up:  # a cache may take gigabytes, beside a server that has the rest
            ours, copy = self.values[name], self.setup.inputs.get(name)
            if copy is not None and _alike(copy, ours):
                self.values[name] = ours if name in op.overwrites else copy
        self.stock, self.destinations = self.calls_of(self.site.original), self.setup.destinations
        if for_timing and self.site.adapter.parts and device != hardware.CPU_INDEX:
            from fib_apply.bench.harness import separate_calls

            parts = [site_of(Form(name, (), "")) for name in self.site.adapter.parts]
            fastest = separate_calls.fastest(self.site.adapter, parts, self.setup.calls, _serving)
            self.stock = self.calls_of(fastest)

    def calls_of(self, function: Callable[..., Any]) -> Calls:
        function = self.site.adapter.as_called(function)
        return [functools.partial(function, *args, **kwargs) for args, kwargs in self.setup.calls]

    def read(self) -> tuple[Call, Any, tuple[Tensor, ...]]:
        """The call as the adapter sees it, with its context and tensors."""
        args, kwargs = self.setup.calls[0]
        key, context, tensors = self.site.read(*args, **kwargs)
        call = self.site.adapter.describe(key)
        self.site.adapter.check(call, tensors)
        return call, context, tensors

    def substituted(self, candidate: Candidate) -> Calls:
        """Raises whatever building the candidate raises. Make one call before capturing any."""
        candidate.prepare(self.site.adapter, *self.read())
        return self.calls_of(_serving(self.site, candidate))

    def launches(self, candidate: Candidate) -> list[Any]:
        """Those that a shipped kernel would make. Nothing is built."""
        launches: list[Any] = []
        candidate.with_launches(launches.extend, self.site.adapter, *self.read())
        return launches

    def form(self) -> Form:
        """Its back end may be another than was asked for."""
        return self.read()[0].form

    def inputs(self) -> Tensors:
        first = self.setup.calls[0][0][0]
        held = getattr(first, "__dict__", {})  # a wrapper's page table
        indices = (n for n, t in held.items() if isinstance(t, Tensor) and t.dtype == torch.int32)
        return {**self.setup.inputs, **{name.lstrip("_"): held[name] for name in indices}}

    def results(self, returned: Any) -> Tensors:
        return self.setup.results(returned)

    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        wrong = {name: self.op.mismatches(name, got[name], e) for name, e in expected.items()}
        try:
            judge.rule(got, expected, wrong, self.baseline, 1, self.magnitude, self.primary)
        except Mismatch as mismatch:
            if self._host_is_wrong(got, expected, wrong):
                raise NotRunnable(
                    f"{self.baseline} itself is wrong here, and the solution agrees with the "
                    f"reference: {mismatch}"
                ) from None
            raise

    def _host_is_wrong(self, got: Tensors, expected: Tensors, wrong: Tensors) -> bool:
        """Whether ours agrees with the reference, and is the nearer wherever the two differ.

        False wherever the call is not plainly the definition's, as it is not with a scale.
        """
        outputs, names = self.op.definition()["outputs"], [n for n in wrong if wrong[n].any()]
        if self.op.draws or not names or not outputs.keys() >= {*names}:
            return False
        values = dict(self.values)
        for name, now in self.setup.inputs.items() if self._refilled else ():
            if name in values and _alike(now, values[name]):
                values[name] = now
        exact = dict(zip(outputs, self.op.reference(values), strict=True))

        def is_nearer(name: str) -> bool:
            if got[name].shape != exact[name].shape:
                return False
            ours, theirs = ((x[name].float() - exact[name].float()).abs() for x in (got, expected))
            further = wrong[name] & (ours > theirs)
            return not (further | self.op.mismatches(name, got[name], exact[name])).any()

        return all(map(is_nearer, names))

    def refill(self, seed: int) -> None:
        tensors, self._refilled = self.setup.inputs.values(), True
        generator = torch.Generator(next(iter(tensors)).device).manual_seed(seed)
        for tensor in tensors:
            randomise(tensor, generator)
        self.setup.settle()

    def shorten(self, case: Case | None = None) -> None:
        if self.setup.replan:
            self.setup.replan(case or self.op.between(self.case))

    def facts(self) -> dict[str, Any]:
        call, _, tensors = self.read()
        return {"strided_cache": self.site.adapter.strided_cache(call, tensors)}


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def site_of(form: Form) -> Site:
    linear.patch()  # which no import does
    if (adapter := adapters().get(form.adapter)) and adapter.host.lazy:
        try:
            importlib.import_module(adapter.module)
        except Exception as error:
            raise Declined(f"{adapter.module} cannot be imported ({summarise(error)})") from None
    sites: list[Site] = active.sites
    for site in sites:
        if site.adapter.name == form.adapter:
            return site
    raise Declined(f"no installed library has a function for the {form.adapter} adapter")


@functools.cache
def load_host(name: str) -> str | None:
    """Import a host, if one is named, with its adapters listening. Returns why that fails."""
    if not name:
        return None
    try:
        with warnings.catch_warnings(record=True):  # or every process would repeat them
            importlib.import_module(name)
    except Exception as error:
        advice = "" if hosts()[name].lazy else " Without a GPU, install the `cpu` extra."
        return f"{name} cannot be imported ({summarise(error)}).{advice}"
    # Chooses nothing, but has the adapters observe plans.
    active.choosers.append(lambda call: Choice())
    active.refresh()
    return None
