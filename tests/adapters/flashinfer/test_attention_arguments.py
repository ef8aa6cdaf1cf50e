"""Odd arguments of any attention call reach flashinfer, and are not kept."""

import contextlib
import gc
import weakref

import pytest
import torch

from fib_apply import ops
from fib_apply.ops.naming import op_named
from tests import attention, latent
from tests.adapters.flashinfer.test_block_sparse import Sparse
from tests.adapters.shared import expecting
from tests.prefill import Batch
from tests.substitution import DEVICE, assert_declined, normal, substituting

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors"),
    pytest.mark.usefixtures("flashinfer"),
]


# Each takes options of the maths, and gives a function with its tensors by name.
def batch_decode(**options):
    problem = attention.Problem((5,), heads=4, kv_heads=1)
    wrapper, (k, v) = problem.planned(**options), problem.cache
    tensors = {"q": problem.q, "k": k, "v": v, **written(problem.q)}
    return lambda q, k, v, **rest: wrapper.run(q, (k, v), **rest), tensors


def single_decode(**options):
    from flashinfer import single_decode_with_kv_cache as call

    tensors = {"q": normal(4, 128), "k": normal(5, 1, 128), "v": normal(5, 1, 128)}
    return lambda **given: call(**given, **options), tensors


def single_prefill(**options):
    from flashinfer import single_prefill_with_kv_cache as call

    tensors = {"q": normal(2, 4, 128), "k": normal(5, 1, 128), "v": normal(5, 1, 128)}
    tensors["custom_mask"] = torch.ones(2, 5, dtype=torch.bool, device=DEVICE)
    return lambda **given: call(**given, **options), tensors


def ragged_prefill(**options):
    batch = Batch("ragged", ((2, 5),), kv_heads=1)
    tensors = dict(zip("qkv", (batch.q, *batch.cache), strict=True))
    return batch.planned(**options).run, tensors | written(batch.q)


def paged_prefill(**options):
    batch = Batch("paged", ((2, 5),), kv_heads=1, stacked=True)
    tensors = {"q": batch.q, "paged_kv_cache": batch.cache[0], **written(batch.q)}
    return batch.planned(**options).run, tensors


def block_sparse(**options):
    problem = Sparse(4, (4, 4), (4, 1), 2, options=options)
    tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **written(problem.q)}
    return problem.wrapper.run, tensors


def mla(**options):
    problem = latent.Problem((5,))
    tensors = dict(zip(("q_nope", "q_pe", "ckv_cache", "kpe_cache"), problem.operands, strict=True))
    return problem.planned(**options).run, tensors | written(problem.operands[0])


def merge():
    from flashinfer import merge_state

    states = [x for _ in "ab" for x in (normal(2, 4, 128), normal(2, 4, dtype=torch.float32))]
    return merge_state, dict(zip(("v_a", "s_a", "v_b", "s_b"), states, strict=True))


def written(q):
    return {"out": q.new_empty(q.shape), "lse": q.new_empty(q.shape[:2], dtype=torch.float32)}


CAPPED = [batch_decode, single_decode, single_prefill, ragged_prefill, paged_prefill, block_sparse]


@pytest.mark.parametrize("make", [*CAPPED, mla, merge])
def test_a_nested_tensor_in_any_place_after_a_hit(make):
    with substituting() as tally:
        call, tensors = make()
        call(**tensors)
        for name, tensor in tensors.items():
            with pytest.raises((RuntimeError, ValueError, TypeError, BufferError)):
                call(**tensors | {name: torch.nested.as_nested_tensor([*tensor])})
    assert (tally.hits, sum(tally.declined.values())) == (1, len(tensors))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *((make, "sm_scale") for make in CAPPED),
        *((make, "k_scale") for make in (batch_decode, single_decode, paged_prefill)),
        *((make, "return_lse") for make in (single_prefill, ragged_prefill, block_sparse, mla)),
    ],
)
def test_a_tensor_given_for_a_scalar_is_not_kept(make, name):
    def use(scalar):
        planned = name == "sm_scale"
        call, tensors = make(**{name: scalar} if planned else {})
        with contextlib.suppress(TypeError):  # not every release takes it
            call(**tensors, **{} if planned else {name: scalar})
        return weakref.ref(scalar)

    with substituting() as tally:
        scalar = use(torch.tensor(0.5))
        if scalar() is not None:
            gc.collect()
        assert scalar() is None
    assert (tally.hits, sum(tally.declined.values())) == (0, 1)


@pytest.mark.skipif(DEVICE == "cuda", reason="each would need another build of flashinfer")
@pytest.mark.parametrize("make", CAPPED)
@pytest.mark.parametrize("cap", [1e9, 1025.0, 1e-30])
def test_a_soft_cap_that_the_kernels_cannot_compute(make, cap):
    def scenario():
        call, tensors = make(logits_soft_cap=cap)
        return call(**tensors)

    assert_declined(scenario, "the soft cap is not between 1/1024 and 1024")


def test_neither_a_name_nor_older_evidence_leads_to_such_a_cap():
    op = op_named("gqa_single_decode_h4_kv1_d128_cap1024.0")
    assert op.soft_cap == 1024
    assert op_named("gqa_single_decode_h4_kv1_d128_cap1000000000.0") is None
    with pytest.raises(ValueError, match="soft cap"):
        ops.from_constants(op.constants | {"soft_cap": 1e9})


@pytest.mark.parametrize("cap", [2.0**-10, 1024.0])
def test_the_extreme_soft_caps_are_as_accurate_as_none(flashinfer, cap):
    q, k, v = (normal(*shape, 128, dtype=torch.float16) for shape in [(4,), (50, 1), (50, 1)])
    with expecting(hits=1):
        got = flashinfer.single_decode_with_kv_cache(q, k, v, logits_soft_cap=cap)
    attention.assert_output(got, attention.attend(q, k, v, cap=cap)[0])
