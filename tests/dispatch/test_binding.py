"""The binder, against signatures as flashinfer's releases have changed them."""

import functools

import pytest
import torch

from fib_apply.dispatch.binding import binder
from fib_apply.errors import Declined


def receiver(x, eps, window=-1):
    return x, eps, window


def installed(x, pdl=None, scale=1.0, eps=1e-6, *extra, mode="NONE", **more):
    raise AssertionError("binding must not call it")


bind = binder(installed, receiver, ["pdl"])


@pytest.mark.parametrize(
    ("arguments", "keywords", "eps"),
    [
        (["x"], {}, 1e-6),
        (["x", True, 1.0, 0.5], {}, 0.5),
        ([], {"eps": 0.5, "x": "x", "pdl": torch.ones(2)}, 0.5),
        (["x"], {"mode": "none".upper(), "scale": float("1")}, 1e-6),
    ],
)
def test_arguments_arrive_by_name_with_the_installed_defaults(arguments, keywords, eps):
    assert bind(*arguments, **keywords) == ("x", eps, -1)


@pytest.mark.parametrize(
    ("arguments", "keywords", "reason"),
    [
        ([None, 2.0], {}, "scale was given"),
        ([], {"scale": torch.ones(2)}, "scale was given"),
        ([], {"scale": None}, "scale was given"),
        ([], {"mode": "ALIBI"}, "mode was given"),
        ([None, 1.0, 0.5, "sinks"], {}, "extra arguments"),
        ([], {"window": 3}, "extra arguments"),
    ],
)
def test_anything_unknown_is_declined(arguments, keywords, reason):
    with pytest.raises(Declined, match=reason):
        bind("x", *arguments, **keywords)


@pytest.mark.parametrize(("arguments", "keywords"), [([], {}), ([1], {"x": 1}), ([1, 2, 3], {})])
def test_what_python_rejects_is_rejected(arguments, keywords):
    with pytest.raises(TypeError):
        binder(lambda x, eps=0, *, window=0: None, receiver, [])(*arguments, **keywords)


def test_the_installed_default_wins_and_needs_no_repr():
    default = object()
    assert binder(lambda x, /, eps, window=default: None, receiver, [])(1, 2) == (1, 2, default)


def test_a_new_required_parameter_declines_every_call():
    with pytest.raises(Declined, match="gate was given"):
        binder(lambda x, gate, eps=0: None, receiver, [])(1, None)


def test_a_missing_parameter_is_named():
    with pytest.raises(TypeError, match="'eps'"):
        binder(lambda x, epsilon: None, receiver, [])


def test_a_signature_is_found_behind_a_decorator_or_a_custom_op():
    def norm(x: torch.Tensor, eps: float = 0.25) -> torch.Tensor:
        return x + eps

    decorated = functools.wraps(norm)(lambda *arguments, **keywords: None)
    for function in (decorated, torch.library.custom_op("binding::norm", norm, mutates_args=())):
        assert binder(function, receiver, [])("x") == ("x", 0.25, -1)
