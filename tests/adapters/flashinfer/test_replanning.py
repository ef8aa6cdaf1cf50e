"""Applications that change lengths behind `wrapper.plan` get what flashinfer's kernel computes."""

import weakref

import pytest
import torch

from fib_apply import hardware
from fib_apply.adapters.flashinfer.schedules import CHANGED, IN_A_GRAPH
from tests import attention, latent
from tests.adapters.flashinfer.test_block_sparse import Sparse
from tests.adapters.shared import UNPLANNED, expecting
from tests.attention import assert_output
from tests.prefill import Batch, assert_attention
from tests.substitution import DEVICE, substituting

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("flashinfer"),
]


def replan_mla(wrapper, problem, lengths):
    """As SGLang does: by the compiled module, which writes none of the wrapper's buffers."""
    problem.lengths, problem.table[3] = lengths, attention.int32(lengths)
    workspaces = ("_float", "_int", "_pin_memory_int")
    wrapper._cached_module.plan(
        *(getattr(wrapper, f"{each}_workspace_buffer") for each in workspaces),
        *(problem.table[at].cpu() for at in (0, 1, 3)),
        *(problem.heads, latent.CKV, bool(problem.queries)),
    )


@pytest.fixture
def paged_fa3(flashinfer):
    if hasattr(flashinfer.page, "block_sparse_indices_to_vector_sparse_offsets"):
        pytest.skip("this flashinfer has no fa3 decode, and converts page tables for fa3")


@pytest.mark.parametrize("inference", [False, True])
def test_mla_replanned_by_the_compiled_module(inference):
    with expecting(hits=2, declined={CHANGED: 1}), torch.inference_mode(inference):
        problem = latent.Problem((9, 30))
        wrapper = problem.planned()
        problem.assert_solved(wrapper.run(*problem.operands))
        replan_mla(wrapper, problem, (3, 21))
        problem.assert_solved(wrapper.run(*problem.operands))
        problem.change((20, 4))
        problem.assert_solved(problem.planned(wrapper).run(*problem.operands))


@pytest.mark.parametrize("kept", [False, True], ids=["by torch", "through a view that is kept"])
def test_an_mla_schedule_that_is_edited_in_place(kept):
    problem = latent.Problem((30,))
    with substituting() as tally:
        wrapper = problem.planned()
        schedule = wrapper._int_workspace_buffer.view(torch.int32)
        if kept:
            schedule = schedule.data  # whose writes, like a kernel's, torch does not count
        # On a GPU, entry 14 of the plan says where the ends of the work items are.
        schedule[wrapper._plan_info[14] // 4 if DEVICE == "cuda" else 3] = 11
        if not kept:
            del schedule
        problem.lengths = (11,)
        problem.assert_solved(wrapper.run(*problem.operands))
    assert tally.declined == {CHANGED: 1}


def test_fa3_prefill_replanned_by_the_compiled_module():
    batch = Batch("ragged", ((9, 40), (5, 6)), kv_heads=1)
    with substituting() as tally, torch.inference_mode():
        wrapper = batch.planned(batch.wrapper(backend="fa3"))
        batch.resize(((9, 16), (5, 30)))
        # Another wrapper's plan, into the same workspace, is such a planner too.
        other = batch.wrapper(backend="fa3")
        other._int_workspace_buffer = wrapper._int_workspace_buffer
        batch.planned(other)
        assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), batch.exact())
    assert tally.declined == {CHANGED: 1}


def test_fa3_paged_prefill_keeps_the_planned_lengths(paged_fa3, one_call):
    assert_planned_lengths("paged")


def test_fa3_ragged_prefill_keeps_the_planned_lengths(one_call):
    assert_planned_lengths("ragged")


def assert_planned_lengths(form):
    batch = Batch(form, ((9, 40), (5, 6)), kv_heads=1, page=4)
    wrapper, exact = batch.planned(batch.wrapper(backend="fa3")), batch.exact()
    batch.qo_indptr[1], batch.kv_indptr[1], batch.last[1] = 10, 8, 1
    assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), exact)


def test_fa3_decode_keeps_the_planned_lengths(paged_fa3, one_call):
    problem = attention.Problem((37, 10), page=4)
    wrapper = problem.planned(problem.wrapper(use_tensor_cores=True, backend="fa3"))
    exact, _ = problem.exact()
    problem.indptr[1], problem.last[1] = 8, 1
    assert_output(wrapper.run(problem.q, problem.cache), exact)


def test_fa3_block_sparse_keeps_the_planned_lengths(paged_fa3, one_call):
    problem = Sparse(8, (4, 4), backend="fa3")
    problem.wrapper._paged_kv_indptr_buf[1] -= 1
    problem.assert_solved(problem.run())


@pytest.mark.parametrize("form", ["ragged", "paged"])
def test_fa2_prefill_follows_its_buffers(one_call, form):
    batch = Batch(form, ((9, 40), (5, 6)), kv_heads=1)
    wrapper = batch.planned()
    batch.kv_indptr[1], batch.requests = 16, ((9, 16), (5, 30))
    assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), batch.exact())


def test_a_buffer_that_is_replaced_after_the_plan():
    batch = Batch(kv_heads=1)
    with substituting() as tally:
        wrapper = batch.planned()
        wrapper._paged_kv_indices_buf = batch.indices = batch.indices.flip(0)
        assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), batch.exact())
        sparse = Sparse(4, (4, 4))
        sparse.wrapper._paged_kv_indices_buf = 5 - sparse.wrapper._paged_kv_indices_buf
        sparse.seen = sparse.seen.flip(1)
        sparse.assert_solved(sparse.run())
    assert tally.declined == {UNPLANNED: 2}


def test_graph_mode_wrappers_stay_flashinfers_where_it_reads_a_schedule():
    problem, batch = latent.Problem((9, 30)), Batch("ragged", kv_heads=1)
    with substituting() as tally:
        problem.assert_solved(problem.planned(problem.wrapper(graph=True)).run(*problem.operands))
        wrapper = batch.planned(batch.wrapper(graph=True, backend="fa3"))
        assert_attention(wrapper.run_return_lse(batch.q, *batch.cache), batch.exact())
    assert tally.declined == {IN_A_GRAPH: 2}


def test_so_does_a_plain_wrapper_under_capture(monkeypatch):
    problem = latent.Problem((9, 30))
    with expecting(hits=1, declined={IN_A_GRAPH: 1}):
        wrapper = problem.planned()
        wrapper.run(*problem.operands)
        monkeypatch.setattr(hardware, "capturing", lambda device: True)  # a stand-in for capture
        problem.assert_solved(wrapper.run(*problem.operands))


def test_what_a_graph_may_point_at_lives_as_long_as_the_wrapper():
    """Through a larger plan, a refused one, and a pause."""

    def storages(wrapper, *places):
        operands = wrapper._fib_apply_plan.operands
        return [weakref.ref(operands[at].untyped_storage()) for at in places]

    mla = latent.Problem((9, 30))
    with substituting():
        decoder, attender = attention.Problem((5,)).planned(), mla.planned()
        kept = storages(decoder, -1) + storages(attender, 0, -1)  # counters, and copied lengths
        attention.Problem((5,) * 300).planned(decoder)
        assert storages(decoder, -1)[0]() is not kept[0]()
        latent.Problem((9,), (3,)).planned(attender, causal=False)
    with substituting():
        latent.Problem((4, 5, 6)).planned(attender)
    assert all(storage() is not None for storage in kept)
