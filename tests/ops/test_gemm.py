"""What the dense product's op means."""

import pytest
import torch

from fib_apply.bench.harness.references import bound_op
from fib_apply.data import Definition, load_json_file
from fib_apply.ops.fp8 import PERIOD
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.sizes import Case, Size
from fib_apply.tracing.workloads import same_interface
from tests.ops.exact_gemm import assert_product

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def public(corpus):
    files = (corpus / "public" / "definitions" / "gemm").glob("*.json")
    return {path.stem: load_json_file(Definition, path) for path in files}


def test_every_public_definition_has_the_name_and_interface_of_an_op(public):
    for name, theirs in public.items():
        op = Gemm("float16", theirs.const_axes["N"], theirs.const_axes["K"])
        assert op.name == name
        assert same_interface(theirs, Definition.model_validate(op.definition()))
    assert len({each.reference for each in public.values()}) == 1  # so one binds as all do
    assert bound_op(public["gemm_n128_k2048"], []) == Gemm("float16", 128, 2048)


def test_other_maths_under_a_public_name_is_not_bound(public):
    theirs = public["gemm_n128_k2048"]
    scaled = theirs.model_copy(update={"reference": theirs.reference + " * 1.02"})
    assert bound_op(scaled, []) is None


def test_names_tell_the_variants_apart():
    ops = [Gemm("bfloat16", 8, 16), Gemm("float16", 8, 16, True), Gemm("bfloat16", 8, 16, True)]
    assert [op.name.removeprefix("gemm_n8_k16") for op in ops] == ["_bf16", "_bias", "_bias_bf16"]


@pytest.mark.parametrize(("op", "case"), Gemm.samples())
def test_the_reference_is_the_product(op, case):
    inputs = op.inputs(case, CPU)
    assert_product(*op.reference(inputs), *inputs.values())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_tolerance_admits_rounded_partial_sums_but_no_missing_term(dtype):
    op = Gemm(dtype, 256, 8192)
    a, b = op.inputs(Case(16), CPU).values()
    exact = (a.double() @ b.double().T).to(a.dtype)
    parts = [x.double() @ w.double().T for x, w in zip(a.chunk(8, 1), b.chunk(8, 1), strict=True)]
    rounded = sum(part.to(a.dtype).float() for part in parts).to(a.dtype)
    assert not op.mismatches("C", rounded, exact).any()
    assert op.mismatches("C", a[:, 1:].float() @ b[:, 1:].float().T, exact).any()


def test_no_two_rows_of_large_weights_are_alike():
    weights = Gemm("float16", 2 * PERIOD // 4096 + 2, 4096).inputs(Case(1), CPU)["B"]
    assert len(weights[:, :8].unique(dim=0)) == len(weights)


@pytest.mark.parametrize(
    ("traced", "rungs"),
    [([1], [1, 2]), ([20, 32], [16, 24, 32, 48]), ([100, 9000], [64, 128, 256]), ([9000], [256])],
)
def test_the_ladder_surrounds_what_was_traced_up_to_256_rows(traced, rungs):
    ladder = Gemm("float16", 8, 8).ladder([*map(Size, traced)], small=False)
    assert [case.rows for case in ladder] == rungs
