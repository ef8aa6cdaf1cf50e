"""A dataset whose solution wins, and norms that must be right whoever serves them."""

from fib_apply import builders
from tests.builders.solutions import NORM, solution
from tests.dispatch.counting import counted
from tests.evidence.measured import Dataset
from tests.ops import exact
from tests.tracing.calls import norm_inputs


def with_a_winner(root, source=NORM, **spec):
    """It wins from 2 to 11 rows, and has not been built."""
    dataset = Dataset(root)
    dataset.add(solution("winner", source.format(eps=1e-6), **spec))
    dataset.measure("winner", *range(2, 12))
    builders.forget()
    return dataset


def serve(*sizes):
    """Makes a call of each size, checks its result, and returns who served them."""
    import flashinfer

    with counted() as calls:
        for x, weight in map(norm_inputs, sizes):
            exact.assert_rounded(flashinfer.rmsnorm(x, weight), exact.rmsnorm(x, weight, 1e-6))
    return calls
