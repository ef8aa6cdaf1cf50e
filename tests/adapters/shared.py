"""Small things that the tests of several adapters need."""

import contextlib

from tests.builders.solutions import solution
from tests.substitution import always, substituting

UNPLANNED = "the wrapper was not planned while fib_apply was on"


@contextlib.contextmanager
def expecting(hits, declined=None, choose=None, checked=False):
    """`substituting`, for a block that must have so many hits, and declines for each reason."""
    with substituting(choose, checked) as tally:
        yield
    assert (tally.hits, tally.declined) == (hits, declined or {}), tally


def from_source(source, definition, name="own"):
    """Chooses a solution with that source, for `substituting`."""
    return always(solution(name, source, definition))


def reference_as_solution(call):
    return from_source(call.op.definition()["reference"], call.op.name, "reference")(call)
