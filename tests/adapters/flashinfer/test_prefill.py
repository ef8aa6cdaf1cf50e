"""What a prefill call may ask for, and gets: the same from flashinfer as from our kernel."""

from unittest import mock

import pytest
import torch

from fib_apply.kernels.launch import launcher
from tests.adapters.shared import expecting
from tests.attention import assert_output, int32
from tests.prefill import FORMS, Batch, assert_attention
from tests.substitution import DEVICE, normal, substituting

wrappers = pytest.mark.parametrize("form", FORMS[1:])


@wrappers
@pytest.mark.parametrize("method", ["run", "forward", "run_return_lse", "forward_return_lse"])
def test_every_method(one_call, form, method):
    batch = Batch(form, kv_heads=1)
    asked = {"causal": True} if method.startswith("forward") else {}
    got = getattr(batch.planned(), method)(batch.q, *batch.cache, **asked)
    if method.endswith("lse"):
        assert_attention(got, batch.exact())
    else:
        assert got.is_contiguous()
        assert_output(got, batch.exact()[0])


@wrappers
def test_forward_resets_causality_and_overwrites_the_scale(one_call, form):
    batch = Batch(form, kv_heads=1)
    got = batch.planned(sm_scale=0.3).forward_return_lse(batch.q, *batch.cache, sm_scale=0.02)
    assert_attention(got, batch.exact(causal=False, scale=0.02))


@wrappers
def test_out_and_lse_are_filled_and_returned(one_call, form):
    batch = Batch(form, kv_heads=1)
    out, lse = normal(*batch.q.shape), normal(*batch.q.shape[:2], dtype=torch.float32)
    got = batch.planned().run(batch.q, *batch.cache, out=out, lse=lse, return_lse=True)
    assert got[0] is out and got[1] is lse
    assert_attention(got, batch.exact())


def test_a_single_request_without_its_lse(flashinfer, one_call):
    batch = Batch("single")
    output = flashinfer.single_prefill_with_kv_cache(batch.q, *batch.cache, backend="fa2")
    assert_output(output, batch.exact(causal=False)[0])


def test_a_single_request_with_a_packed_mask(flashinfer, one_call):
    batch = Batch("single", ((7, 45),), masked=True)
    packed = flashinfer.packbits(batch.masks[0].flatten(), bitorder="little")
    assert_attention(batch.run(custom_mask=None, packed_custom_mask=packed), batch.exact())


def test_values_that_are_a_view_beside_narrower_keys(one_call):
    """As MLA's prefill has them."""
    batch = Batch("ragged", heads=2, dim=192)
    batch.v = normal(len(batch.k), 1, 2, 256)[..., 128:]
    assert_attention(batch.run(), batch.exact())


@pytest.mark.parametrize("stacked", [False, True], ids=["pair", "stacked"])
def test_a_cache_without_its_page_axis(one_call, stacked):
    batch = Batch(kv_heads=1, stacked=stacked)
    halves = (batch.k.squeeze(1), batch.v.squeeze(1))
    got = batch.planned().run_return_lse(batch.q, torch.stack(halves, 1) if stacked else halves)
    assert_attention(got, batch.exact())


def test_seq_lens_that_repeat_the_page_table(one_call):
    batch = Batch(kv_heads=1, page=16)
    assert_attention(batch.run(seq_lens=int32([40, 1, 5], "cpu")), batch.exact())


@wrappers
def test_queries_with_no_prefix_to_attend(one_call, form):
    """As when a server attends the cached part apart, and merges."""
    batch = Batch(form, ((3, 0), (4, 20)), kv_heads=1)
    assert_attention(batch.run(causal=False), batch.exact(causal=False))


@wrappers
@pytest.mark.parametrize("backend", ["fa2", "fa3"])
def test_causal_queries_that_outnumber_their_keys(one_call, form, backend, request):
    if (form, backend, DEVICE) == ("paged", "fa3", "cpu"):
        backend = "fa2"  # 0.5.3 first runs a kernel that the CPU back end lacks
    if (form, backend, request.node.callspec.params["all_hit"]) == ("paged", "fa3", "stock"):
        pytest.skip("flashinfer's own kernel gets this wrong")
    batch = Batch(form, ((70, 3), (4, 20), (2, 0)), kv_heads=1)
    assert_attention(batch.run(backend=backend), batch.exact())


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_few_queries_over_a_long_prefix(one_call, form):
    batch = Batch(form, ((2, 1100), (3, 3)), kv_heads=1, page=16)
    assert_attention(batch.run(), batch.exact())


@wrappers
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_each_plan_replaces_the_last(flashinfer, form, graph):
    batch = Batch(form, ((9, 60), (1, 1), (5, 5)), kv_heads=1)
    wrapper = batch.wrapper(graph)
    with expecting(hits=2):
        for requests in [batch.requests, ((1, 1), (0, 7), (14, 50))]:
            batch.resize(requests)
            got = batch.planned(wrapper).run_return_lse(batch.q, *batch.cache)
            assert_attention(got, batch.exact())


def test_a_ragged_wrapper_keeps_its_mask_through_a_plan_without_one(one_call):
    batch = Batch("ragged", kv_heads=1, masked=True)
    wrapper = batch.planned(batch.planned(), custom_mask=None)
    assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), batch.exact())


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in FORMS),
        ("ragged", {"layout": "HND", "kv_heads": 2}),
        ("single", {"layout": "HND", "kv_heads": 2, "masked": True}),
    ],
)
def test_calls_of_about_one_size_share_a_binding(flashinfer, monkeypatch, form, options):
    """Binding costs as much as a hundred calls, and hardly two steps have the same shape."""
    bind = mock.Mock(wraps=launcher.bind)
    monkeypatch.setattr(launcher, "bind", bind)
    with substituting() as tally:
        for requests in [((33, 36),), ((38, 39), (1, 1)), ((35, 35), (0, 0), (2, 2))]:
            spare = 40 - sum(keys for _, keys in requests)  # a paged cache keeps its size
            usual = {"kv_heads": 1, "spare_keys": spare * (form == "paged")}
            batch = Batch(form, requests, **usual | options)
            assert_attention(batch.run(), batch.exact())
    assert (tally.hits, bind.call_count) == (3, 1)


def test_rows_that_a_replay_would_not_reach_are_zero(flashinfer):
    batch = Batch(kv_heads=1)
    wrapper = batch.wrapper(graph=True)
    with expecting(hits=1):
        batch.planned(wrapper)
        wrapper._qo_indptr_buf[-1] -= 2  # as a later plan would, under a captured call
        output = wrapper.run(batch.q, *batch.cache)
    assert output[:-2].ne(0).any(-1).all() and not output[-2:].any()
