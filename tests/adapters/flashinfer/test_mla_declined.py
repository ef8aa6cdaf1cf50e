"""MLA calls that go to flashinfer, each with its reason."""

import functools

import pytest
import torch

from tests.adapters.flashinfer.test_replanning import replan_mla
from tests.adapters.shared import UNPLANNED
from tests.latent import Problem
from tests.substitution import DEVICE, assert_declined, normal, substituting

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("flashinfer"),
]
on_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="flashinfer's kernel would misread it")


def run(problem, plan=None, **options):
    return problem.planned(**plan or {}).run(*problem.operands, **options)


@pytest.mark.parametrize(
    ("reason", "queries", "options"),
    [
        ("a prefill is not causal", (3,), {"plan": {"causal": False}}),
        ("return_lse_base_on_e was given", (), {"return_lse": True, "return_lse_base_on_e": True}),
        ("out has an unexpected shape", (), {"out": normal(2, 16, 512)}),
    ],
)
def test_an_unusual_argument(reason, queries, options):
    assert_declined(lambda: run(Problem((9,), queries), **options), reason)


@on_cpu
def test_more_queries_than_keys():
    assert_declined(lambda: run(Problem((2,), (3,))), "a request has more queries than keys")


def test_lengths_that_leave_pages_unused(flashinfer):
    if hasattr(flashinfer.mla, "MLAPlanMetadata"):
        pytest.skip("this flashinfer refuses such a plan")

    def scenario():
        problem = Problem((40,), page_size=16)
        problem.table[3].fill_(7)
        return run(problem)

    assert_declined(scenario, "kv_len_arr differs from the page table")


def test_a_subclass(flashinfer):
    class Own(flashinfer.mla.BatchMLAPagedAttentionWrapper):
        pass

    def scenario():
        problem = Problem((9,))
        return problem.planned(problem.wrapper(kind=Own)).run(*problem.operands)

    assert_declined(scenario, "the wrapper is a subclass")


def test_a_planner_that_leaves_the_length_buffers_stale(trusted_plans):
    """SGLang's works like this: it rebuilds the schedule, and writes no buffer."""

    def scenario():
        problem = Problem((9, 30))
        wrapper = problem.planned(problem.wrapper(graph=True))
        wrapper.plan = functools.partial(replan_mla, wrapper, problem)
        wrapper.plan((7, 28))
        out = wrapper.run(*problem.operands)
        problem.assert_solved(out)
        return out

    assert_declined(scenario, "the wrapper has a planner of its own")


def test_a_plan_made_while_apply_was_off():
    problem = Problem((9, 30))
    with substituting():
        wrapper = problem.planned()
    problem.change((20, 4))
    problem.planned(wrapper)
    with substituting() as tally:
        problem.assert_solved(wrapper.run(*problem.operands))
    assert tally.declined == {UNPLANNED: 1}


def test_a_run_before_any_plan():
    problem = Problem((9,))
    assert_declined(lambda: problem.wrapper().run(*problem.operands), UNPLANNED)


@on_cpu
@pytest.mark.parametrize(
    ("place", "change", "reason"),
    [
        (0, lambda x: x.float(), "q_nope has an unexpected dtype"),
        (1, lambda x: x[:, :8], "q_pe has an unexpected shape"),
        (2, lambda x: normal(len(x), 1, 516)[..., :512], "ckv_cache is unaligned"),
        (3, lambda x: x[:, 0], "kpe_cache has an unexpected shape"),
    ],
)
def test_an_odd_operand(place, change, reason):
    def scenario():
        problem = Problem((9,))
        problem.operands[place] = change(problem.operands[place])
        return run(problem)

    assert_declined(scenario, reason)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda p: {"return_lse": True}, "the LSE mode differs from the planned one"),
        (lambda p: {"q_nope": p.operands[0]}, "an operand is given twice"),
        (
            lambda p: {"query": tuple(p.operands[:2])},
            "a packed tensor was planned, and two were given",
        ),
        (lambda p: {"kv_cache": p.cache[:2]}, "a page lies beyond the cache"),
        (lambda p: {"ckv_scale": 2.0}, "the cache is not fp8, and has a scale"),
    ],
)
def test_what_recent_releases_refuse(flashinfer, call, reason):
    if not hasattr(flashinfer.mla, "MLAPlanMetadata"):
        pytest.skip("this flashinfer holds no run to its plan")

    def scenario():
        problem = Problem((9,))
        wrapper = problem.wrapper()
        wrapper.plan(metadata=flashinfer.mla.MLAPlanMetadata.csr(*problem.table), **problem.options)
        return wrapper.run(**{"query": problem.query, "kv_cache": problem.cache} | call(problem))

    with pytest.raises((ValueError, TypeError)):
        scenario()
    assert_declined(scenario, reason)


def test_gradients():
    def scenario():
        problem = Problem((9,))
        problem.operands[0].requires_grad_()
        with torch.enable_grad():
            return run(problem).detach()

    assert_declined(scenario, "gradients are needed")
