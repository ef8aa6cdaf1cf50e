"""Substitutes a shipped kernel whatever the evidence says, and holds a scenario against stock."""

import torch

from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.selftest.forcing import Forced, choosing, shipped

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def substituting(choose=None, checked=False):
    """Unless `checked`, even the first call gets the solution's own result."""
    choose = choose or shipped()
    return choosing(Forced(choose) if checked else choose)


def always(solution):
    return lambda _: Choice(*[Candidate(solution.name, solution.digest, {}, solution)] * 2)


def assert_declined(scenario, reason, choose=None):
    """The scenario's one call gets flashinfer's very result, or its very error."""
    expected = _outcome(scenario)
    with substituting(choose) as tally:
        got = _outcome(scenario)
    assert (tally.hits, tally.declined) == (0, {reason: 1})
    if isinstance(expected, Exception):
        assert (type(got), got.__context__ is None) == (type(expected), not expected.__context__)
    else:
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def _outcome(scenario):
    torch.manual_seed(0)
    try:
        return scenario()
    except Exception as error:
        return error


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)
