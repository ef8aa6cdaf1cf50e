"""One flashinfer call, ready to be made as stock or with a candidate substituted."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fib_apply import hardware
from fib_apply.adapters.base import Call, Form
from fib_apply.bench import timing
from fib_apply.dispatch import switchboard
from fib_apply.dispatch.candidate import Candidate, Choice
from fib_apply.dispatch.route import Route
from fib_apply.dispatch.site import Site
from fib_apply.errors import Declined
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case

Calls = Sequence[Callable[[], Any]]


class _StrictSite(Site):
    """The serving path, except that it never hides a failure behind flashinfer's result."""

    def recover(self, route: Route | None, error: Exception) -> None:
        raise error


class Stage:
    def __init__(
        self, op: Op, form: Form, case: Case, magnitude: float = 1.0, for_timing: bool = False
    ) -> None:
        """For timing, successive calls use different copies of the cache, as layers do."""
        self.op, self.device, self.for_timing = op, hardware.default_index(), for_timing
        self.site = _site_of(form)
        if not torch.version.hip:  # only AMD's binaries depend on it, and it takes 2 GiB a tensor
            layout = {name: {**facts, "large": False} for name, facts in case.layout.items()}
            case = dataclasses.replace(case, layout=layout)
        case = self.site.adapter.runnable(form, case)
        self.inputs = op.inputs(case, hardware.torch_device(self.device), magnitude)
        copies = functools.partial(timing.cold_copies, self.device) if for_timing else lambda _: 1
        self.scene = self.site.adapter.scene(op, form, case, self.inputs, copies)
        self.stock = self.calls_of(self.site.original)

    def calls_of(self, function: Callable[..., Any]) -> Calls:
        return [functools.partial(function, *args, **kwargs) for args, kwargs in self.scene.calls]

    def read(self) -> tuple[Call, Any, tuple[torch.Tensor, ...]]:
        """The call as the adapter sees it, with its context and tensors."""
        args, kwargs = self.scene.calls[0]
        key, context, tensors = self.site.read(*args, **kwargs)
        call = self.site.adapter.describe(key)
        self.site.adapter.check(call, tensors)
        return call, context, tensors

    def substituted(self, candidate: Candidate) -> Calls:
        """Raises whatever building the candidate raises. Make one call before capturing any."""
        candidate.prepare(self.site.adapter, *self.read())
        site = _StrictSite(self.site.adapter, self.site.original)
        site.configure(lambda call: Choice(candidate, candidate), None)
        return self.calls_of(site.wrapper)


def _site_of(form: Form) -> Site:
    for site in switchboard.sites:
        if site.adapter.name == form.adapter:
            return site
    raise Declined(f"this flashinfer has nothing for the {form.adapter} adapter")
