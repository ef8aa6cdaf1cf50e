"""Decode and prefill calls that our kernels lack, or flashinfer rejects, stay flashinfer's."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.adapters.shared import UNPLANNED, expecting
from tests.attention import Problem, assert_output, int32
from tests.prefill import Batch
from tests.substitution import DEVICE, assert_declined, normal, substituting

pytestmark = pytest.mark.usefixtures("flashinfer")


# Each plans the same three requests, and returns the wrapper and the tensors of a run.
def decode(kind=None, tensor_cores=False, **plan):
    problem = Problem((40, 1, 5), heads=4)
    wrapper = problem.wrapper(kind=kind, use_tensor_cores=tensor_cores)
    return problem.planned(wrapper, **plan), (problem.q, problem.cache)


def tensor_core_decode(**plan):
    return decode(tensor_cores=True, **plan)


def paged(kind=None, form="paged", **plan):
    batch = Batch(form, ((1, 40), (1, 1), (1, 5)))
    return batch.planned(batch.wrapper(kind=kind), **plan), (batch.q, *batch.cache)


def ragged(**plan):
    return paged(form="ragged", **plan)


def assert_run_declined(make, reason, plan=None, change=lambda *same: same, method="run", **run):
    def scenario():
        wrapper, tensors = make(**plan or {})
        return getattr(wrapper, method)(*change(*tensors), **run)

    assert_declined(scenario, reason)


# The reason, then what is unusual about the plan and about the run.
UNUSUAL = {
    "fixed_split_size was given": ({"fixed_split_size": 64}, {}),
    "disable_split_kv was given": ({"disable_split_kv": True}, {}),
    "block_tables was given": ({"block_tables": torch.zeros(3, 40, dtype=torch.int32)}, {}),
    "seq_lens differs from the page table": ({"seq_lens": int32([39, 1, 5], "cpu")}, {}),
    "sinks was given": ({}, {"sinks": torch.zeros(4, device=DEVICE)}),
    "the window differs from the planned one": ({}, {"window_left": 5}),
    "a scale is not a number": ({}, {"v_scale": torch.tensor(0.5, device=DEVICE)}),
    "out has an unexpected dtype": ({}, {"out": torch.zeros(3, 4, 128, device=DEVICE)}),
    "lse has an unexpected shape": ({}, {"lse": torch.zeros(3, device=DEVICE), "return_lse": True}),
}


@pytest.mark.parametrize("make", [tensor_core_decode, paged])
@pytest.mark.parametrize("reason", UNUSUAL)
def test_an_unusual_argument(make, reason):
    plan, run = UNUSUAL[reason]
    assert_run_declined(make, reason, plan, **run)


def test_several_queries_for_a_decode():
    assert_run_declined(tensor_core_decode, "q_len_per_req was given", q_len_per_req=3)


UNPLANNED_OPTIONS = [
    ("positions are encoded inside attention", {"pos_encoding_mode": "ROPE_LLAMA"}),
    ("the window differs from the planned one", {"window_left": 5}),
    ("the soft cap was not planned", {"logits_soft_cap": 2.0}),
]
FOR_DECODE = [
    ("the position encoding differs from the planned one", {"pos_encoding_mode": "ALIBI"})
]
FOR_PREFILL = [
    ("the encoding differs from the planned one", {"pos_encoding_mode": "ALIBI"}),
    ("use_fp16_qk_reduction was given", {"use_fp16_qk_reduction": True}),
]


@pytest.mark.parametrize(
    ("make", "own"), [(decode, FOR_DECODE), (ragged, FOR_PREFILL), (paged, FOR_PREFILL)]
)
def test_forward_asks_for_what_was_not_planned(make, own):
    for reason, options in UNPLANNED_OPTIONS + own:
        assert_run_declined(make, reason, method="forward", **options)


@pytest.mark.parametrize(
    ("make", "reason", "change"),
    [
        (decode, "extra arguments were given", lambda q, kv: (q, kv, 1.0)),
        (decode, "q has an unexpected dtype", lambda q, kv: (q.half(), kv)),
        (decode, "the arguments are not understood", lambda q, kv: (q, (*kv, kv[1]))),
        (decode, "the cache has an unexpected shape", lambda q, kv: (q, kv[0][:, 0, 0])),
        (decode, "one tensor is passed twice", lambda q, kv: (q, (kv[0], kv[0]))),
        (decode, "an argument is not a plain tensor", lambda q, kv: (q, [*kv])),
        (
            decode,
            "keys and values differ in strides",
            lambda q, kv: (q, (kv[0], kv[1].repeat(1, 2, 1, 1)[:, :1])),
        ),
        (ragged, "extra arguments were given", lambda q, k, v: (q, k, v, 1.0)),
        (ragged, "q has an unexpected dtype", lambda q, k, v: (q.half(), k, v)),
        (ragged, "one tensor is passed twice", lambda q, k, v: (q, k, k)),
    ],
)
def test_unusual_tensors(make, reason, change):
    assert_run_declined(make, reason, change=change)


@pytest.mark.skipif(DEVICE == "cuda", reason="flashinfer's own kernel would fault")
def test_rows_that_are_not_aligned():
    q = normal(3, 4, 132)[..., :128]
    assert_run_declined(ragged, "q is unaligned", change=lambda _, k, v: (q, k, v))


@pytest.mark.skipif(DEVICE == "cuda", reason="flashinfer would compile for minutes")
def test_an_e5m2_cache():
    def narrowed(q, cache):
        return q, tuple(half.to(torch.float8_e5m2) for half in cache)

    plan = {"kv_data_type": torch.float8_e5m2}
    assert_run_declined(decode, "the cache is neither like q nor fp8 e4m3", plan, narrowed)


@pytest.mark.parametrize("make", [decode, paged])
def test_a_subclass_may_have_changed_the_maths(make):
    class Custom(type(make()[0])):
        pass

    assert_run_declined(make, "the wrapper is a subclass", {"kind": Custom})


@pytest.mark.parametrize(
    ("reason", "batch", "options"),
    [
        ("there are more causal queries than keys", {"requests": ((9, 4),)}, {}),
        ("the head size is not 64, 128, 256, 512, or 192 with 128", {"dim": 96}, {}),
        ("the cache is neither like q nor fp8 e4m3", {"kv_dtype": torch.float8_e5m2}, {}),
        (
            "ALiBi is combined with a soft cap",
            {},
            {"pos_encoding_mode": "ALIBI", "logits_soft_cap": 9.0},
        ),
        ("o_dtype was given", {}, {"o_dtype": torch.float16}),
        ("the back end is cudnn", {}, {"backend": "cudnn"}),
    ],
)
def test_an_unusual_single_request(reason, batch, options):
    assert_declined(lambda: Batch("single", **batch).run(**options), reason)


def test_heads_that_do_not_divide():
    def scenario():  # flashinfer leaves some heads unwritten
        return [each.shape for each in Batch("single", heads=3).run()]

    assert_declined(scenario, "query heads do not divide among KV heads")


def test_a_plan_made_before_switching_on():
    wrapper, tensors = paged()
    assert_declined(lambda: wrapper.run(*tensors), UNPLANNED)


@pytest.mark.parametrize("form", ["ragged", "paged"])
def test_a_planner_of_the_applications_own(form):
    def scenario():
        batch = Batch(form)
        wrapper = batch.planned()
        wrapper.plan = type(wrapper).plan.__wrapped__.__get__(wrapper)
        batch.resize(((5, 5), (9, 40), (1, 1)))
        return batch.planned(wrapper).run(batch.q, *batch.cache)

    assert_declined(scenario, UNPLANNED)


@pytest.mark.parametrize("name", ["q", "v", "out", "lse"])
def test_a_tensor_that_is_shorter_than_in_the_call_before(name):
    batch = Batch("ragged", kv_heads=1)
    tensors = dict(zip("qkv", (batch.q, *batch.cache), strict=True))
    tensors |= {"out": normal(15, 4, 128), "lse": normal(15, 4, dtype=torch.float32)}
    with expecting(hits=1, declined={f"{name} has an unexpected shape": 1}):
        wrapper = batch.planned()
        wrapper.run_return_lse(**tensors)
        # flashinfer is kept out of it: it checks only some of these, and would overrun the rest.
        wrapper._cached_module = mock.Mock()
        with contextlib.suppress(ValueError):
            wrapper.run_return_lse(**tensors | {name: tensors[name][:-1]})


def test_a_batch_invariant_wrapper():
    problem = Problem()
    with expecting(hits=0, declined={"the wrapper is batch-invariant": 1}):
        wrapper = problem.planned()
        # Only recent releases have one, and its kernels take minutes to compile.
        wrapper._batch_invariant = mock.MagicMock()
        problem.planned(wrapper).run(problem.q, problem.cache)


def test_a_wrapper_that_was_never_planned():
    problem, reason = Problem(), "the arguments are not understood"
    assert_declined(lambda: problem.wrapper().run(problem.q, problem.cache), reason)


def test_a_plan_made_while_switched_off_is_not_guessed_at():
    problem = Problem()
    with substituting():
        wrapper = problem.planned(problem.wrapper(use_tensor_cores=True))
    problem.planned(wrapper, disable_split_kv=True)
    with substituting() as tally:
        wrapper.run(problem.q, problem.cache)
    assert tally.declined == {UNPLANNED: 1}


def test_a_usual_plan_ends_a_refusal():
    problem = Problem()
    wrapper = problem.wrapper(use_tensor_cores=True)
    with expecting(hits=1, declined={"fixed_split_size was given": 1}):
        for options in ({"fixed_split_size": 64}, {}):
            output = problem.planned(wrapper, **options).run(problem.q, problem.cache)
            assert_output(output, problem.exact()[0])
