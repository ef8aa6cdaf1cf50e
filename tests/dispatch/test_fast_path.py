"""Repeating a call makes it cheaper, and changes nothing else, for it or for the next call."""

import contextlib
import cProfile
import gc
import weakref

import pytest
import torch

from fib_apply.candidates.candidate import Choice
from tests.attention import int32
from tests.builders.solutions import returning, solution
from tests.ops import exact
from tests.substitution import DEVICE, always, normal, shipped, substituting


def outcome(call, function):
    try:
        return call(function)
    except Exception as error:
        return torch.tensor([*repr(error).encode()])


def test_each_repeat_is_served_on_its_own_tensors_and_counted(flashinfer):
    with substituting() as tally:
        for x, weight in zip(normal(5, 2, 64), normal(5, 64), strict=True):
            exact.assert_rounded(flashinfer.rmsnorm(x, weight, 0.5), exact.rmsnorm(x, weight, 0.5))
    assert (tally.hits, tally.misses) == (5, 0)


def test_a_call_that_is_repeated_costs_less_than_calls_that_take_turns(flashinfer):
    x, weight, values = normal(1, 8), normal(8), (0.5, 0.25, 0.125)

    def cost(eps):
        """In function calls, which a busy machine does not change."""
        with cProfile.Profile() as profile:
            flashinfer.rmsnorm(x, weight, eps)
        return sum(each.callcount for each in profile.getstats())

    with substituting(always(returning("copies", "x.clone()"))):
        in_turns = [cost(eps) for eps in values * 10][-3:]
        repeated = [min(cost(eps) for _ in range(1000)) for eps in values]
    assert len(set(repeated)) == 1 and repeated[0] < max(in_turns)


def norm_calls(x, weight):
    """Calls that are easy to confuse: all have a first argument of one size."""
    wide = torch.cat([x, x], 1)
    return {
        "usual": lambda f: f(x, weight, eps=0.5),
        "another eps": lambda f: f(x, weight, eps=8.0),
        "no eps": lambda f: f(x, weight),
        "eps by position": lambda f: f(x, weight, 2.0),
        "keywords": lambda f: f(input=x, weight=weight, eps=3.0),
        "out": lambda f: f(x, weight, out=torch.empty_like(x)),
        "in place": lambda f: (f(y := x.clone(), weight, out=y), y),
        "another out": lambda f: (f(y := x.clone(), weight, out=x.clone()), y),
        "strided": lambda f: f(wide[:, 32:96], weight, eps=0.5),
        "another shape": lambda f: f(x.view(4, 32), weight[:32], eps=0.5),
        "another dtype": lambda f: f(x.half(), weight.half(), eps=0.5),
        "a short weight": lambda f: f(x, weight[:8], eps=0.5),
        "no weight": lambda f: f(x, None, eps=0.5),
        "nested": lambda f: f(torch.nested.nested_tensor([*x]), weight, eps=0.5),
        "an unknown keyword": lambda f: f(x, weight, epsilon=0.5),
    }


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("first", ["usual", "keywords", "out", "in place", "strided"])
def test_no_call_depends_on_the_calls_before_it(flashinfer, first):
    calls = norm_calls(normal(2, 64), normal(64))
    for name, call in calls.items():
        with substituting():
            expected = outcome(call, flashinfer.rmsnorm)
        with substituting():
            for _ in range(3):
                calls[first](flashinfer.rmsnorm)
            got = outcome(call, flashinfer.rmsnorm)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=name)


def test_a_repeated_append_follows_its_table_and_its_cache(flashinfer):
    def append(cache, page):
        new, table = normal(2, 1, 1, 64), (int32([3, page]), int32([0, 2]), int32([1]))
        flashinfer.append_paged_kv_cache(*new, int32([0]), int32([1]), cache, *table)
        assert all(half[page].equal(row) for half, row in zip(cache, new, strict=True))

    with substituting() as tally:
        for page in (0, 1, 2, 0):
            append((normal(4, 1, 1, 64), normal(4, 1, 1, 64)), page)
        with contextlib.suppress(Exception):  # flashinfer's own
            append([normal(4, 1, 1, 64), normal(4, 1, 1, 64)], 0)
    assert (tally.hits, tally.declined) == (4, {"the arguments are not understood": 1})


FAILS_ONCE = """
calls = []

def run(x, weight):
    calls.append(1)
    return x.clone() if len(calls) != 4 else 1 / 0
"""


def test_a_solution_that_fails_on_a_repeat_is_switched_off(flashinfer, caplog):
    x, weight = normal(2, 64), normal(64)
    expected = [x] * 3 + [flashinfer.rmsnorm(x, weight)] * 4
    with substituting(always(solution("failing", FAILS_ONCE))) as tally:
        results = [flashinfer.rmsnorm(x, weight) for _ in range(7)]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert (tally.hits, tally.declined) == (3, {"the solution failed": 1})
    assert "solution failing failed" in caplog.text


def test_a_sparse_tensor_switches_no_solution_off(flashinfer, caplog):
    x, weight = normal(2, 64), normal(64)
    with substituting() as tally:
        for given in (x, x.to_sparse(), x):
            outcome(lambda f, given=given: f(given, weight), flashinfer.rmsnorm)
    assert tally.hits == 2 and "switched off" not in caplog.text


def test_a_repeat_ends_with_its_choice_and_keeps_no_tensor_alive(flashinfer):
    x, weight = normal(2, 64), normal(64)
    with substituting(shipped()) as outer:
        for _ in range(3):
            flashinfer.rmsnorm(x, weight)
        with substituting(lambda call: Choice()) as inner:
            flashinfer.rmsnorm(x, weight)
        for _ in range(3):
            flashinfer.rmsnorm(x, weight)
        references = weakref.ref(x), weakref.ref(weight)
        del x, weight
        gc.collect()
        assert [each() for each in references] == [None, None]
    assert (outer.hits, inner.hits, inner.misses) == (6, 0, 1)


def test_repeated_draws_follow_their_generator_and_their_threshold(flashinfer):
    probs = normal(2, 64, dtype=torch.float32).softmax(-1)

    def draws(around_each):
        first, second = (torch.Generator(DEVICE).manual_seed(seed) for seed in (1, 2))
        for generator, p in [(first, 0.9)] * 4 + [(second, 0.9), (first, 0.85), (first, 0.9)]:
            with around_each():
                yield flashinfer.top_p_sampling_from_probs(probs, p, generator=generator).tolist()

    with substituting() as tally:
        assert [*draws(substituting)] == [*draws(contextlib.nullcontext)]
    assert tally.hits == 14


def test_a_call_by_another_sampler_is_no_repeat(flashinfer):
    def filters_only(call):
        return Choice() if call.op.draws else shipped()(call)

    probs = normal(2, 64, dtype=torch.float32).softmax(-1)
    with substituting(filters_only) as tally:
        for _ in range(3):
            flashinfer.top_k_renorm_probs(probs, 5)
        flashinfer.top_k_top_p_sampling_from_probs(probs, 5, 0.9)
    assert tally.hits == 3
    assert tally.declined == {"called by another of flashinfer's samplers": 2}
