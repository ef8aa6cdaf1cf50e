"""When torch's linear is overridden: only while that is allowed, and pays."""

import contextlib
import threading
import warnings

import pytest
import torch
from torch.nn import functional as F

import fib_apply
from fib_apply.candidates.candidate import Choice
from fib_apply.errors import BUILDING, Declined
from tests.ops.exact_gemm import assert_product
from tests.substitution import DEVICE, normal, shipped, substituting

N, K, ALLOWANCE, MANY_ROWS = 40, 64, 16, 100


@pytest.fixture(autouse=True)
def _allowed(flashinfer, monkeypatch):
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    monkeypatch.setattr("fib_apply.patching.linear.ALLOWANCE", ALLOWANCE)


def overridden():
    return "BackendSelect" in torch._C._dispatch_dump("aten::linear")


def small_products(call):
    return shipped()(call) if call.op.kind == "gemm" and call.size.rows < MANY_ROWS else Choice()


def multiply(rows, times=1):
    x, weight = normal(rows, K), normal(N, K)
    for _ in range(times):
        assert_product(F.linear(x, weight), x, weight)


def test_torch_is_touched_only_while_that_is_allowed_and_of_use(monkeypatch):
    assert not overridden()
    with substituting():
        assert overridden()
        fib_apply.uninstall()
        assert not overridden()
        fib_apply.install()
        assert overridden()
    assert not overridden()
    monkeypatch.delenv("FIB_PATCH_TORCH")
    with substituting() as tally:
        assert not overridden()
        F.linear(normal(3, K), normal(N, K))
    assert (tally.hits, tally.misses, tally.declined) == (0, 0, {})


def test_another_librarys_override_is_left_alone(caplog):
    x, weight = normal(3, K), normal(N, K)
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        warnings.catch_warnings(record=True),
    ):
        library.impl("linear", lambda x, weight, bias=None: -x, f"Autograd{DEVICE.upper()}")
        with substituting():
            assert F.linear(x, weight).equal(-x)
    assert "another library has overridden it" in caplog.text


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_is_lifted_once_the_misses_have_used_their_allowance(mode):
    with mode(), substituting(small_products) as tally:
        multiply(MANY_ROWS, ALLOWANCE)
        assert overridden()
        multiply(MANY_ROWS, 5)
        assert not overridden()
    assert (tally.hits, tally.misses) == (0, ALLOWANCE + 1)


def test_each_hit_pays_for_a_miss():
    with substituting(small_products):
        for _ in range(ALLOWANCE):
            multiply(1, 2)
            multiply(MANY_ROWS, 2)
        assert overridden()
        multiply(MANY_ROWS, ALLOWANCE + 1)
        assert not overridden()


def test_calls_that_wait_for_a_build_are_no_misses(monkeypatch):
    def building(*_):
        raise Declined(BUILDING)

    monkeypatch.setattr("fib_apply.candidates.candidate.Candidate.prepare", building)
    with substituting():
        multiply(1, 3 * ALLOWANCE)
        assert overridden()


def test_it_is_back_for_a_capture():
    with substituting(small_products):
        multiply(MANY_ROWS, 2 * ALLOWANCE)
        assert not overridden()
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):  # it needs no graph
            torch.cuda.CUDAGraph.capture_begin(object())
        assert overridden()


def test_the_hits_before_a_capture_pay_for_no_miss_after_it():
    with substituting(small_products):
        multiply(1, 3 * ALLOWANCE)
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            torch.cuda.CUDAGraph.capture_begin(object())
        multiply(MANY_ROWS, ALLOWANCE + 1)
        assert not overridden()


def test_it_is_back_when_a_norm_meets_a_new_small_batch(flashinfer):
    with substituting(small_products, checked=True) as tally:
        multiply(MANY_ROWS, 2 * ALLOWANCE)
        flashinfer.rmsnorm(normal(MANY_ROWS, K), normal(K))
        assert not overridden()
        flashinfer.rmsnorm(normal(3, K), normal(K))
        for _ in range(3):
            multiply(3)
            fib_apply.wait_for_builds()
    assert tally.hits


def test_it_stays_if_another_thread_may_be_in_a_call():
    with substituting(small_products):
        (thread := threading.Thread(target=multiply, args=[MANY_ROWS])).start()
        thread.join()
        multiply(MANY_ROWS, 3 * ALLOWANCE)
        assert overridden()


def test_it_stays_while_tracing(tmp_path):
    with fib_apply.enable_tracing(tmp_path):
        multiply(MANY_ROWS, 3 * ALLOWANCE)
        assert overridden()
