"""Streams of ever-new values, tensors that no guard can read, and the caller's modes."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from fib_apply.admission import EVER_NEW, WINDOW, WORTH
from fib_apply.candidates.candidate import Choice
from tests.attention import int32
from tests.builders.solutions import returning
from tests.substitution import DEVICE, always, normal, substituting


def test_ever_new_values_soon_cost_no_decision_and_one_that_recurs_gets_it(flashinfer):
    x, weight, choose = normal(1, 8), normal(8), mock.Mock(return_value=Choice())
    with substituting(lambda call: choose()) as tally:
        for n in range(3 * WINDOW):
            flashinfer.rmsnorm(x, weight, 1e-6 + n * 1e-9)
        assert choose.call_count == WINDOW
        for _ in range(2 * WORTH):
            flashinfer.rmsnorm(x, weight, 0.5)
    assert choose.call_count == WINDOW + 1
    assert tally.declined == {EVER_NEW: 2 * WINDOW + WORTH - 1}


def test_new_shapes_that_each_serve_a_models_layers_are_never_put_off(flashinfer):
    x, weight = normal(WINDOW + 9, 8), normal(8)
    with substituting(lambda _: Choice()) as tally:
        for rows in range(1, len(x)):
            for _ in range(WORTH + 1):
                flashinfer.rmsnorm(x[:rows], weight)
    assert tally.declined == {}


def test_scales_share_one_decision_and_a_tensor_given_for_one_is_not_kept(flashinfer):
    q, kv, choose = normal(2, 64), normal(3, 1, 64), mock.Mock(return_value=Choice())
    with substituting(lambda call: choose()):
        for scale in (0.5, 0.6, 0.7):
            flashinfer.single_decode_with_kv_cache(q, kv, kv, k_scale=scale)
        flashinfer.rmsnorm(q, normal(64), eps := torch.tensor(0.25))
        kept = weakref.ref(eps)
        del eps
        gc.collect()
        assert (choose.call_count, kept()) == (1, None)


def _nested(like):
    return torch.nested.nested_tensor([like, like])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("spoil", [_nested, torch.Tensor.to_sparse], ids=["nested", "sparse"])
@pytest.mark.parametrize("hits_before", [0, 1, 5])
def test_an_odd_tensor_in_any_place_reaches_flashinfer(flashinfer, monkeypatch, spoil, hits_before):
    new, table = normal(2, 1, 1, 64), (int32([1]), int32([0, 1]), int32([4]))
    calls = {
        "fused_add_rmsnorm": (normal(1, 64), normal(1, 64), normal(64)),
        "append_paged_kv_cache": (*new, int32([0]), int32([2]), normal(2, 2, 4, 1, 64), *table),
    }
    for name, arguments in calls.items():
        with substituting() as tally:
            for _ in range(hits_before):
                getattr(flashinfer, name)(*arguments)
            for at, tensor in enumerate(arguments):
                with pytest.raises(Exception) as raised:
                    getattr(flashinfer, name)(*arguments[:at], spoil(tensor), *arguments[at + 1 :])
                    raise LookupError("flashinfer took it")
                assert "fib_apply/dispatch/route" not in str(raised.traceback[-1].path)
        assert tally.hits == hits_before


THROUGH_A_PRODUCT = "(x.float() @ torch.eye(128, device=x.device) * 1.001 - x).bfloat16()"


def test_a_solution_computes_the_same_under_autocast(flashinfer):
    x, weight = normal(2, 128), normal(128)
    product = returning("product", THROUGH_A_PRODUCT)
    with substituting(always(product)) as tally, torch.autocast(DEVICE):
        got = flashinfer.rmsnorm(x, weight)
        assert torch.is_autocast_enabled(DEVICE)
    assert tally.hits == 1
    torch.testing.assert_close(got, x * 0.001)


def test_and_under_a_default_device(flashinfer):
    x, weight = normal(2, 128), normal(128)
    on_host = returning("on_host", "x * torch.ones(2).sum().item()")
    with substituting(always(on_host)), torch.device("meta"):
        assert flashinfer.rmsnorm(x, weight).equal(x * 2)


@pytest.mark.parametrize(
    ("change", "usual", "other"),
    [
        (torch.set_default_dtype, torch.float32, torch.bfloat16),
        (torch.set_float32_matmul_precision, "highest", "medium"),
    ],
)
def test_a_mode_of_the_whole_process_sends_the_call_to_flashinfer(flashinfer, change, usual, other):
    x, weight = normal(2, 128), normal(128)
    with substituting(always(returning("product", THROUGH_A_PRODUCT))) as tally:
        flashinfer.rmsnorm(x, weight)
        change(other)
        try:
            flashinfer.rmsnorm(x, weight)
        finally:
            change(usual)
    assert (tally.hits, sum(tally.declined.values())) == (1, 1)
