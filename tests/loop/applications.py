"""Small applications. Each checks its own results against exact ones, or returns them."""

import functools
import re

import torch

from fib_apply import apply
from tests.adapters.flashinfer.test_block_sparse import Sparse
from tests.adapters.flashinfer.test_merge import assert_merged, pair, states
from tests.conftest import CHECKOUT
from tests.latent import Problem
from tests.ops import exact_experts
from tests.prefill import FORMS, Batch, assert_attention
from tests.substitution import DEVICE, normal

QUICKLY = ["--num-trials", "1", "--iterations", "1", "--warmup-runs", "0"]
# The definitions that `sampling` is traced into.
DRAW = "top_k_top_p_sampling_from_probs_v200_top_k_first_rows_top_k_seeded"
MASK = "top_k_mask_logits_v200"


def layer():
    import flashinfer

    torch.manual_seed(0)
    (x, residual), weight, cache = normal(2, 2, 256), normal(256), normal(3, 2, 1, 4, 64)
    q, k, v = x.view(2, 4, 64).split([2, 1, 1], 1)
    requests, positions, offsets = torch.tensor([[0, 1], [3, 1], [70, 5]], dtype=torch.int32)
    pages, indptr = torch.tensor([[2, 0, 1], [0, 1, 2]], dtype=torch.int32)
    flashinfer.gemma_fused_add_rmsnorm(x, residual, weight)
    flashinfer.rmsnorm(q, weight[:64], out=q)
    cos_sin = torch.randn(4, 32)
    flashinfer.apply_rope_with_cos_sin_cache_inplace(
        positions.long(), q.flatten(1), k.flatten(1), 64, cos_sin
    )
    turned = flashinfer.apply_llama31_rope(q, k, indptr, offsets)
    flashinfer.append_paged_kv_cache(
        k, v, requests, positions, cache, pages, indptr, positions + 1, "HND"
    )
    x = flashinfer.norm.layernorm(x, *torch.randn(2, 256))
    return flashinfer.gelu_tanh_and_mul(x[None], out=normal(1, 2, 128)), residual, cache, *turned


def sampling():
    import flashinfer

    logits = torch.randn(1, 200, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1)
    masked = flashinfer.top_k_mask_logits(logits, 100)
    token = flashinfer.top_k_top_p_sampling_from_probs(
        masked.softmax(-1), torch.tensor([4]), 0.75, generator=generator
    )
    assert token.item() in logits.topk(3).indices
    return masked, generator.get_state()


def grouped(*indptr):
    import flashinfer

    wrapper = flashinfer.SegmentGEMMWrapper(torch.empty(16, dtype=torch.uint8), "sm90")
    x, weights = normal(indptr[-1], 64), normal(3, 32, 64, scale=1 / 8)
    expected, starts = exact_experts.grouped(x, weights.mT, indptr), torch.tensor(indptr)
    for given in ({"seg_indptr": starts}, {"seg_lens": starts.diff(), "out": normal(len(x), 32)}):
        exact_experts.assert_rounded_once(wrapper.run(x, weights, 3, True, **given), expected)


def prefill():
    for batch in [Batch(form, ((3, 9), (1, 1)), 2, 1) for form in FORMS]:
        assert_attention(batch.run(), batch.exact())


def mla_decode():
    problem = Problem((3, 9), page_size=4, packed=True, head_major=True)
    problem.assert_solved(*problem.planned().run(*problem.operands, return_lse=True))


def mla_prefill():
    problem = Problem((9,), (3,), page_size=4)
    problem.assert_solved(problem.planned().run(*problem.operands))


def merges():
    import flashinfer

    v, s, exact = states(2, tokens=2)
    assert_merged(flashinfer.merge_states(v, s), exact)
    assert_merged(flashinfer.merge_state(*pair(v, s)), exact)
    flashinfer.merge_state_in_place(*(operands := pair(v, s)))
    assert_merged(operands[:2], exact)


def sparse():
    torch.manual_seed(0)
    problem = Sparse(6, (16, 8), heads=(2, 1))
    problem.assert_solved(problem.run())


def mla_by_name():
    problem = Problem((9,))
    op, inputs = problem.op, problem.inputs
    result = apply(op.name, [*inputs.values()], fallback=lambda *_: op.reference(inputs))
    problem.assert_solved(*result)


@functools.cache
def expert_model():
    """The one in docs/apply.md."""
    scope, page = {}, (CHECKOUT / "docs" / "apply.md").read_text(encoding="utf-8")
    exec(re.search(r"## The expert layer.*?```python\n(.*?)```", page, re.DOTALL)[1], scope)
    torch.manual_seed(0)
    router = torch.nn.Linear(64, 3, device=DEVICE, dtype=torch.bfloat16)
    gate_up, down = normal(3, 64, 64, scale=64**-0.5), normal(3, 64, 32, scale=32**-0.5)
    return scope["MixtureOfExperts"](router, gate_up, down, top_k=2)


def experts():
    """At a size that is not traced."""
    model, x = expert_model(), normal(3, 64)
    with torch.inference_mode():
        shares, ids = model.router(x).float().softmax(-1).topk(2)
        expected = exact_experts.layer(x, ids, shares, model.gate_up, model.down)
        exact_experts.assert_layer(model(x[:, None])[:, 0], expected)
