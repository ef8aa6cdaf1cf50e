"""What only a real device shows: very large caches, streams, memory and capture."""

import pytest
import torch

import fib_apply
from tests.attention import Problem, assert_output
from tests.substitution import normal, substituting

pytestmark = pytest.mark.usefixtures("flashinfer")


@pytest.mark.parametrize("stacked", [False, True], ids=["pair", "stacked"])
def test_a_cache_past_two_billion_elements(stacked):
    problem = Problem((3000, 17, 1), heads=32, kv_heads=8, page=16)
    exact, unused = problem.exact()[0], 2**31 // problem.k[0].numel() + 5
    shape = [unused + len(problem.k), *problem.k.shape[1:]]
    if stacked:
        cache = problem.k.new_empty(shape[0], 2, *shape[1:])
    else:
        cache = tuple(problem.k.new_empty(shape) for _ in "kv")
    keys, values = cache.unbind(1) if stacked else cache
    keys[unused:], values[unused:] = problem.k, problem.v
    problem.indices += unused
    with substituting() as tally:
        assert_output(problem.planned().run(problem.q, cache), exact)
    assert tally.hits == 1


def test_a_request_of_128k_tokens_among_hundreds_of_short_ones():
    problem = Problem((9,) * 150 + (131072,) + (40,) * 150, heads=8, kv_heads=1)
    with substituting() as tally:
        output = problem.planned().run(problem.q, problem.cache)
    assert tally.hits == 1
    assert_output(output, problem.exact()[0])


def test_the_current_stream_is_used(flashinfer):
    x, weight, side = normal(4, 4096), normal(4096), torch.cuda.Stream()
    with substituting() as tally:
        expected, late = flashinfer.rmsnorm(x, weight), torch.zeros_like(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)  # a launch on any other stream would see the zeros
            got = flashinfer.rmsnorm(late.copy_(x), weight)
    torch.cuda.synchronize()
    assert tally.hits == 2 and got.equal(expected)


def test_no_call_waits_for_the_device(flashinfer):
    problem, x, weight = Problem(), normal(4, 4096), normal(4096)
    with substituting() as tally, fib_apply.enable_tracing():
        wrapper = problem.planned()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(2):
                wrapper.run(problem.q, problem.cache)
                flashinfer.rmsnorm(x, weight)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert tally.hits == 4


def test_a_call_first_seen_under_capture_is_flashinfers(flashinfer):
    x, weight, graph = normal(7, 512), normal(512), torch.cuda.CUDAGraph()
    expected = flashinfer.rmsnorm(x, weight)
    with substituting() as tally, fib_apply.enable_tracing(), torch.cuda.graph(graph):
        got = flashinfer.rmsnorm(x, weight)
    graph.replay()
    assert got.equal(expected)
    assert tally.declined == {"first seen under graph capture": 1}


def test_nothing_of_the_applications_is_kept_alive():
    def serve():
        problem = Problem((4000, 4000))
        problem.planned().run(problem.q, problem.cache)

    serve()
    before = torch.cuda.memory_allocated()
    with substituting() as tally:
        serve()
        assert torch.cuda.memory_allocated() - before < 1 << 20
    assert tally.hits == 1
