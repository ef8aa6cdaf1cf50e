"""`flashinfer.mm_bf16`, which came with 0.6."""

import functools

import pytest
import torch

import fib_apply
from fib_apply.cli import main
from fib_apply.data import TraceSet
from tests.dispatch.counting import counted
from tests.ops.exact_gemm import assert_product
from tests.substitution import assert_declined, normal

N, K = 48, 64


@pytest.fixture
def mm(flashinfer):
    if not hasattr(flashinfer, "mm_bf16"):
        pytest.skip("this flashinfer has no mm_bf16")
    return functools.partial(flashinfer.mm_bf16, backend="cublaslt")


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_the_product_is_returned_in_any_given_tensor(mm, one_call, biased, given):
    a, weight, bias = normal(3, K), normal(N, K), normal(N) if biased else None
    out = normal(3, N) if given else None
    result = mm(a, weight.T, bias, out=out)
    assert result is out or not given
    assert_product(result, a, weight, bias)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (
            lambda mm, a, b: mm(a, b, out_dtype=torch.float32),
            "the input or the output is not bfloat16",
        ),
        (lambda mm, a, b: mm(a.half(), b.half()), "the input or the output is not bfloat16"),
        (lambda mm, a, b: mm(a, b.contiguous()), "B is not contiguous"),
        (lambda mm, a, b: mm(a, b, out=normal(3, 2 * N)[:, :N].T), "C is not contiguous"),
        (lambda mm, a, b: mm(a, b, out=normal(4, N)), "C has an unexpected shape"),
        (lambda mm, a, b: mm(a, b, normal(N).float()), "bias has an unexpected dtype"),
        (lambda mm, a, b: mm(a, b, tactic=1), "tactic was given"),
        (lambda mm, a, b: mm(a, b, batch_invariant=True), "batch_invariant was given"),
    ],
)
def test_any_other_call_gets_flashinfers_own_result_or_error(mm, call, reason):
    assert_declined(lambda: call(mm, normal(3, K), normal(N, K).T), reason)


def test_evidence_serves_the_form_that_was_traced_and_no_other(mm, dataset_path, monkeypatch):
    a, weight, out = normal(2, K), normal(N, K), normal(2, N)
    with fib_apply.enable_tracing():
        mm(a, weight.T, out=out)
    assert main(["run", "--definitions", "gemm_n48_k64_bf16"]) == 0
    traces = TraceSet.from_path(dataset_path).traces["gemm_n48_k64_bf16"]
    forms = [each.evaluation.fib_apply["form"] for each in traces]
    assert forms and all(form == ["mm_bf16", ["out"], "cublaslt"] for form in forms)
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    with fib_apply.enable_apply(), counted() as counts:
        assert_product(mm(a, weight.T, out=out.fill_(torch.nan)), a, weight)
        with pytest.raises(ValueError, match="PDL"):
            mm(a, weight.T, pdl=True, out=out)
    assert counts == {"hits": 1, "misses": 1}
