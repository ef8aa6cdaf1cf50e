"""Kernels are compiled elsewhere: Triton's real compiler and AMD driver, on a stand-in HIP."""

import pytest

from fib_apply.kernels.launch import precompile
from tests.kernels.launch import background_scenarios as scenarios


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    with precompile.pool(1) as pool:
        pool.submit(scenarios.start, tmp_path_factory.mktemp("hip")).result()
        yield lambda scenario, *arguments: pool.submit(scenario, *arguments).result()


def test_a_kernel_is_built_elsewhere_and_then_only_loaded(observe):
    assert observe(scenarios.shipped, 64) == (1, False)


@pytest.mark.slow
def test_ranks_take_a_later_binary_on_the_same_call_whatever_their_caches_hold(observe):
    assert observe(scenarios.among_ranks, 320) == ([50, 50], False)


@pytest.mark.slow
def test_what_was_built_ahead_is_ready_for_its_first_call(observe):
    assert observe(scenarios.foreseen, 128) == (0, False)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_datasets_triton_kernel_is_built_elsewhere_in_one_round(observe, tuned):
    assert observe(scenarios.foreign, tuned) == (1, False, 1)


def test_ranks_wait_for_a_datasets_kernel_only_in_the_first_call(observe):
    assert observe(scenarios.foreign_among_ranks) == ([0, 50], False)


def test_a_compiler_that_crashes_fails_only_its_own_job(observe):
    assert observe(scenarios.crash, "compiler") == "the compiler crashed"
    assert observe(scenarios.shipped, 192) == (1, False)


@pytest.mark.slow
def test_a_server_that_dies_fails_its_jobs_and_is_replaced(observe):
    assert observe(scenarios.crash, "server") == "the compiler's process ended with status -9"
    assert observe(scenarios.shipped, 256) == (1, False)


@pytest.mark.exhaustive
def test_with_a_full_cache_no_call_is_put_off_and_no_server_starts(observe):
    observe(scenarios.shipped, 64)
    assert observe(scenarios.after_a_restart, 64) == ((0, False), None)
