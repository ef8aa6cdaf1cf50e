"""What a decode call may ask for, and gets: the same from flashinfer as from our kernel."""

import functools
from unittest import mock

import pytest
import torch

from fib_apply.adapters.flashinfer import decode_plan, plans
from tests import attention
from tests.adapters.shared import UNPLANNED, expecting
from tests.attention import assert_output, int32
from tests.substitution import DEVICE, normal, substituting

# One KV head is half the programs to interpret, for the tests that are not about heads.
Problem = functools.partial(attention.Problem, heads=4, kv_heads=1)
both_back_ends = pytest.mark.parametrize("tensor_cores", [False, True], ids=["plain", "tensor"])


def assert_lse(got, exact):
    assert got.dtype == torch.float32
    # flashinfer's tensor-core kernel sums probabilities that it has rounded to bf16.
    torch.testing.assert_close(got.double(), exact, rtol=0, atol=2**-7)


@both_back_ends
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page", [1, 5, 16])
@pytest.mark.parametrize("stacked", [False, True], ids=["pair", "stacked"])
def test_caches(all_hit, tensor_cores, layout, page, stacked):
    problem = Problem((33, 16), kv_heads=2, page=page, layout=layout)
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores))
    cache = torch.stack(problem.cache, 1) if stacked else problem.cache
    assert_output(wrapper.run(problem.q, cache), problem.exact()[0])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("stacked", [False, True], ids=["pair", "stacked"])
def test_a_cache_without_its_page_axis(all_hit, layout, stacked):
    problem = Problem((37, 1), kv_heads=2, layout=layout)
    halves = (problem.k.squeeze(1), problem.v.squeeze(1))
    cache = torch.stack(halves, 1) if stacked else halves
    assert_output(problem.planned().run(problem.q, cache), problem.exact()[0])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tensor_cores"),
    [(2, 2, False), (8, 1, False), (7, 1, True), (40, 2, True)],
)
def test_groups(all_hit, heads, kv_heads, tensor_cores):
    """Dtypes and head sizes are drawn in test_decode_draws.py."""
    problem = Problem(heads=heads, kv_heads=kv_heads)
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores))
    assert_output(wrapper.run(problem.q, problem.cache), problem.exact()[0])


def test_queries_that_are_a_view_of_a_fused_projection(all_hit):
    problem = Problem()
    problem.q = normal(3, problem.heads + 4, problem.dim)[:, : problem.heads]
    output = problem.planned().run(problem.q, problem.cache)
    assert output.is_contiguous()
    assert_output(output, problem.exact()[0])


@both_back_ends
@pytest.mark.parametrize("method", ["run", "run_return_lse", "forward_return_lse"])
def test_lse(all_hit, tensor_cores, method):
    problem = Problem()
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores))
    asked = {"return_lse": True} if method == "run" else {}
    output, lse = getattr(wrapper, method)(problem.q, problem.cache, **asked)
    assert_output(output, problem.exact()[0])
    assert_lse(lse, problem.exact()[1])


def test_out_and_lse_are_filled_and_returned(all_hit):
    problem = Problem()
    out, lse = torch.zeros_like(problem.q), normal(3, problem.heads, dtype=torch.float32)
    wrapper = problem.planned()
    assert wrapper.run(problem.q, problem.cache, out=out) is out
    assert_output(out, problem.exact()[0])
    returned = wrapper.run(problem.q, problem.cache, out=out.zero_(), lse=lse, return_lse=True)
    assert returned[0] is out and returned[1] is lse
    assert_output(out, problem.exact()[0])
    assert_lse(lse, problem.exact()[1])


@both_back_ends
def test_scales(all_hit, tensor_cores):
    problem = Problem()
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores), sm_scale=0.05)
    output, lse = wrapper.run_return_lse(
        problem.q, problem.cache, q_scale=0.5, k_scale=3.0, v_scale=0.25
    )
    exact, exact_lse = problem.exact(scale=0.05 * 0.5 * 3.0)
    assert_output(output, exact * 0.25)
    assert_lse(lse, exact_lse)


@both_back_ends
@pytest.mark.parametrize("window", [0, 20, 500])
def test_window_and_soft_cap(all_hit, tensor_cores, window):
    problem = Problem(page=4)
    wrapper = problem.wrapper(use_tensor_cores=tensor_cores)
    problem.planned(wrapper, window_left=window, logits_soft_cap=1.5)
    assert_output(wrapper.run(problem.q, problem.cache), problem.exact(window=window, cap=1.5)[0])


def test_forward_overwrites_the_scale_and_resets_it(all_hit):
    problem = Problem()
    wrapper = problem.wrapper()
    wrapper.begin_forward(*problem.arguments, q_data_type=problem.dtype, sm_scale=0.3)
    for method, asked, scale in [
        (wrapper.run, {}, 0.3),
        (wrapper.forward, {"sm_scale": 0.02}, 0.02),
        (wrapper.run, {}, 0.02),
        (wrapper.forward, {}, None),
    ]:
        assert_output(method(problem.q, problem.cache, **asked), problem.exact(scale=scale)[0])


def test_forward_overwrites_the_soft_cap(all_hit):
    problem = Problem()
    wrapper = problem.planned(window_left=9, logits_soft_cap=50.0)
    output = wrapper.forward(problem.q, problem.cache, window_left=9, logits_soft_cap=1.0)
    assert_output(output, problem.exact(window=9, cap=1.0)[0])


def test_each_plan_replaces_the_last(all_hit):
    problem = Problem((90, 2, 30))
    wrapper = problem.wrapper()
    for lengths in [(90, 2, 30), (1, 1, 1), (2, 90, 30)]:
        problem.resize(lengths)
        assert_output(problem.planned(wrapper).run(problem.q, problem.cache), problem.exact()[0])


def test_seq_lens_that_repeat_the_page_table(all_hit):
    problem = Problem(page=16)
    wrapper = problem.wrapper(use_tensor_cores=True)
    problem.planned(wrapper, seq_lens=int32(problem.lengths, "cpu"))
    assert_output(wrapper.run(problem.q, problem.cache), problem.exact()[0])


@pytest.fixture
def fast_plan(flashinfer, monkeypatch):
    if DEVICE == "cpu":  # it enters the wrapper's device
        monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    return flashinfer.decode.fast_decode_plan


@both_back_ends
@pytest.mark.parametrize("seen", [True, False], ids=["flashinfer's", "the application's"])
def test_a_fast_planner_bound_to_the_instance(all_hit, fast_plan, tensor_cores, seen):
    problem = Problem((50, 9, 30))
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores))
    wrapper.run(problem.q, problem.cache)
    wrapper.plan = functools.partial(fast_plan if seen else fast_plan.__wrapped__, wrapper)
    for lengths in [(3, 80, 4), (1, 2, 3)]:
        problem.resize(lengths)
        assert_output(problem.planned(wrapper).run(problem.q, problem.cache), problem.exact()[0])


def replayed(problem, **options):
    """A graph-mode wrapper that has run once, and was then only planned."""
    wrapper = problem.planned(problem.wrapper(graph=True, **options))
    wrapper.run(problem.q, problem.cache)
    return problem.planned(problem.planned(wrapper))


def test_plans_that_no_run_follows_are_not_read(fast_plan):
    with substituting() as tally:
        wrapper = replayed(problem := Problem((50, 9, 30)))
        fast_plan(wrapper, *problem.arguments)
        with mock.patch.object(decode_plan, "_note", wraps=decode_plan._note) as reading:
            for plan in [functools.partial(fast_plan, wrapper)] * 2 + [wrapper.plan] * 2:
                plan(*problem.arguments, q_data_type=problem.dtype)
            assert reading.call_count == 0
            for _ in range(2):
                assert_output(wrapper.run(problem.q, problem.cache), problem.exact()[0])
    assert (reading.call_count, tally.hits) == (1, 3)


@pytest.mark.parametrize("then", ["nothing", "a fast plan", "an unseen plan"])
def test_a_plan_that_is_read_late_keeps_its_options(all_hit, fast_plan, then):
    wrapper = replayed(problem := Problem((50, 9, 30)), use_tensor_cores=True)
    problem.resize((3, 80, 4))
    problem.planned(wrapper, window_left=9)
    if then != "nothing":
        planner = fast_plan if then == "a fast plan" else fast_plan.__wrapped__
        planner(wrapper, *problem.arguments, window_left=9)
    assert_output(wrapper.run(problem.q, problem.cache), problem.exact(window=9)[0])


def test_the_plans_of_a_wrapper_that_never_runs_go_unheeded_until_it_does(flashinfer, monkeypatch):
    monkeypatch.setattr(plans, "MOST_UNREAD", 2)
    with expecting(hits=2, declined={plans.ONLY_REPLAYED: 1}):
        problem = Problem((50, 9, 30))
        wrapper = problem.planned(problem.planned(replayed(problem)))
        last = wrapper._fib_apply_plan
        problem.resize((3, 80, 4))
        problem.planned(wrapper, window_left=9)
        assert wrapper._fib_apply_plan is last
        assert_output(wrapper.run(problem.q, problem.cache), problem.exact(window=9)[0])
        assert_output(problem.planned(wrapper).run(problem.q, problem.cache), problem.exact()[0])


def test_a_plan_that_is_read_late_is_judged_by_the_lengths_that_it_was_given(flashinfer):
    with expecting(hits=1, declined={"seq_lens differs from the page table": 1}):
        wrapper = replayed(problem := Problem((50, 9, 30)))
        problem.planned(wrapper, seq_lens=(lengths := int32((50, 9, 29), "cpu")))
        lengths[2] = 30
        wrapper.run(problem.q, problem.cache)


def test_an_unread_plan_is_void_after_one_made_while_apply_was_off(flashinfer):
    with substituting():
        wrapper = replayed(problem := Problem((50, 9, 30)))
    problem.planned(wrapper, window_left=9)
    with substituting() as tally:
        assert_output(wrapper.run(problem.q, problem.cache), problem.exact(window=9)[0])
    assert tally.declined == {UNPLANNED: 1}


@both_back_ends
def test_an_empty_request_gets_what_flashinfer_gives_it(flashinfer, tensor_cores):
    problem = Problem((5, 0, 9), page=4)

    def decode():
        wrapper = problem.planned(problem.wrapper(use_tensor_cores=tensor_cores))
        return wrapper.run_return_lse(problem.q, problem.cache)

    stock, stock_lse = decode()
    with expecting(hits=1):
        output, lse = decode()
    assert_output(output, problem.exact()[0])
    assert output[1].equal(stock[1])
    # Where -50000 stands for minus infinity, flashinfer adds the log of a small count to it.
    torch.testing.assert_close(lse[1], stock_lse[1], rtol=0, atol=8)
