"""Small things that the tests of several adapters need."""

import contextlib

import torch

from fib_apply.candidates.candidate import Candidate, Choice
from tests.builders.solutions import solution
from tests.substitution import DEVICE, substituting

UNPLANNED = "the wrapper was not planned while fib_apply was on"


@contextlib.contextmanager
def expecting(hits, declined=None, choose=None, checked=False):
    """`substituting`, for a block that must have so many hits, and declines for each reason."""
    with substituting(choose, checked) as tally:
        yield
    assert (tally.hits, tally.declined) == (hits, declined or {}), tally


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def always(source, definition, name="own"):
    """Chooses a solution with that source, for `substituting`."""
    own = solution(name, source, definition)
    candidate = Candidate(own.name, own.digest, {}, own)
    return lambda call: Choice(candidate, candidate)


def reference_as_solution(call):
    return always(call.op.definition()["reference"], call.op.name, "reference")(call)
