"""Each release's parameter lists, the ROCm port's included, bind to the adapters by name."""

import inspect
import json
from inspect import Parameter

import pytest

from fib_apply.adapters.base import adapters
from fib_apply.dispatch.binding import binder
from fib_apply.errors import Declined
from tests.conftest import CORPUS

SIGNATURES = CORPUS.with_name("flashinfer-signatures.json")
RELEASES = ["rocm-0.2.5", "rocm-0.5.3", "0.5.3", "0.6.18", "0.7.8"]
KINDS = {
    "pk": Parameter.POSITIONAL_OR_KEYWORD,
    "ko": Parameter.KEYWORD_ONLY,
    "va": Parameter.VAR_POSITIONAL,
    "vk": Parameter.VAR_KEYWORD,
}


@pytest.fixture(params=RELEASES)
def hooks(request):
    """By target that the release has: its signature, our receiver, and what that ignores."""
    if not SIGNATURES.exists():
        pytest.skip("flashinfer's signatures are not beside this checkout")
    release, found = json.loads(SIGNATURES.read_text())[request.param], {}
    for adapter in (each for each in adapters().values() if not each.parts):
        wanted = [([adapter.target], adapter.read, adapter.ignored)]
        wanted += [(each.targets, each.observe, each.ignored) for each in adapter.observers()]
        for targets, receiver, ignored in wanted:
            keys = [target.removeprefix("flashinfer.").replace(":", ".") for target in targets]
            if key := next((key for key in keys if key in release), None):
                takes_self = "self" in inspect.signature(receiver).parameters
                rows = [["self", "pk"]] * takes_self + release[key]
                found[key] = (inspect.Signature(map(parameter, rows)), receiver, ignored)
    return found


def parameter(row):
    """A default is its source text, which is as good an object as any."""
    name, kind, *default = row
    return Parameter(name, KINDS[kind], default=default[0] if default else Parameter.empty)


def with_signature(signature):
    def function(*arguments):
        return dict(zip(signature.parameters, arguments, strict=True))

    function.__signature__ = signature
    return function


def call(signature, receiver, ignored, **given):
    """What the receiver gets, when all that can be passed by position is."""
    bind = binder(with_signature(signature), with_signature(inspect.signature(receiver)), ignored)
    required = [
        name
        for name, each in signature.parameters.items()
        if each.default is Parameter.empty and each.kind is Parameter.POSITIONAL_OR_KEYWORD
    ]
    bound = signature.bind(**{name: f"the {name}" for name in required} | given)
    bound.apply_defaults()
    return bind(*bound.args, **bound.kwargs)


def test_every_release_has_the_norms_and_decode(hooks):
    wrapper = "decode.BatchDecodeWithPagedKVCacheWrapper"
    assert hooks.keys() >= {"norm.rmsnorm", "norm.fused_add_rmsnorm", f"{wrapper}.run"}
    assert hooks.keys() & {f"{wrapper}.plan", f"{wrapper}._plan_impl"}


def test_each_argument_reaches_the_parameter_of_its_name(hooks):
    for signature, receiver, ignored in hooks.values():
        ours = inspect.signature(receiver).parameters
        named = [n for n, x in signature.parameters.items() if x.kind != Parameter.VAR_POSITIONAL]
        given = {name: f"the {name}" for name in ours if name in named}
        absent = {name: each.default for name, each in ours.items() if name not in given}
        assert call(signature, receiver, ignored, **given) == given | absent


def test_any_other_argument_is_declined_unless_it_cannot_change_the_result(hooks):
    for signature, receiver, ignored in hooks.values():
        for name, each in signature.parameters.items():
            if name in inspect.signature(receiver).parameters or each.default is Parameter.empty:
                continue
            if name in ignored:
                usual = call(signature, receiver, ignored)
                assert call(signature, receiver, ignored, **{name: "unusual"}) == usual
            else:
                with pytest.raises(Declined, match=f"^{name} was given"):
                    call(signature, receiver, ignored, **{name: "unusual"})
