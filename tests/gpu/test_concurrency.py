"""Each shipped kernel and adapter: side by side, under old graphs, and for a long time."""

import pytest
import torch

from fib_apply.adapters.base import Form, adapters
from fib_apply.bench.harness.through_adapter import site_of
from fib_apply.errors import Declined
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.selftest import concurrency, problems
from tests.attention import Problem, assert_output
from tests.substitution import substituting

pytestmark = pytest.mark.usefixtures("flashinfer")
NAMES = [*adapters(), *kernels()]


def problems_of(name):
    if name in kernels():
        if problems.is_adapted(kernels()[name]):
            pytest.skip("it is checked through its adapters")
        return problems.by_name(kernels()[name])[:1]
    try:
        site_of(Form(name, (), ""))
    except Declined as reason:
        pytest.skip(str(reason))
    return concurrency.problems_of(adapters()[name])


@pytest.mark.parametrize("check", [concurrency.in_threads, concurrency.after_its_route])
@pytest.mark.parametrize("name", NAMES)
def test_side_by_side_and_under_an_old_graph(name, check):
    found = problems_of(name)
    assert found
    for problem in found:
        check(problem)


def test_a_graph_outlives_its_wrappers_larger_plans():
    """Only a wrapper that is not in graph mode can grow. Its page table is the application's."""
    torch.cuda.empty_cache()
    small, large, graph = Problem((3000, 17)), Problem((5,) * 300), torch.cuda.CUDAGraph()
    with substituting() as tally:
        wrapper = small.planned()
        wrapper.run(small.q, small.cache)
        with torch.cuda.graph(graph):
            output = wrapper.run(small.q, small.cache)
        large.planned(wrapper).run(large.q, large.cache)
    taken = concurrency.take_free_memory()
    graph.replay()
    assert tally.hits == 3
    assert_output(output, small.exact()[0])
    concurrency.require_untouched(taken)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", kernels())
def test_replays_and_calls_with_changing_sizes_match_the_host(kernel):
    def served():
        for name in NAMES:
            try:
                yield from (each for each in problems_of(name) if each.kernel == kernel)
            except pytest.skip.Exception:
                continue

    concurrency.at_length(next(served()), 100_000)
