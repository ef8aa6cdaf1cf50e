"""Prefill's references, its public names, and when it splits a request."""

import dataclasses

import pytest
import torch

from fib_apply.bench.harness.references import bound_op, reference_of
from fib_apply.data import Definition
from fib_apply.ops.prefill import OPS, PagedPrefill, RaggedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from tests.prefill import assert_attention, exact_outputs

SAMPLES = [sample for kind in OPS for sample in kind.samples()]
SAMPLES += [
    (RaggedPrefill("bfloat16", 6, 3, 64, layout="HND", masked=True), batch_of((3, 7), (5, 2))),
    (PagedPrefill("float16", 2, 1, 64, 4, kv_dtype="float8_e4m3fnuz"), batch_of((2, 0), (3, 9))),
]
PAGED = PagedPrefill("bfloat16", 32, 8, 128, 1)


@pytest.mark.parametrize(("op", "case"), SAMPLES, ids=[op.name for op, _ in SAMPLES])
def test_a_definitions_own_source_matches_float64(op, case):
    definition = Definition.model_validate(op.definition())
    inputs = op.inputs(case, torch.device("cpu"))
    assert_attention(reference_of(definition)(inputs), exact_outputs(op, case, inputs))
    shapes = [list(x.shape) if torch.is_tensor(x) else None for x in inputs.values()]
    assert definition.get_input_shapes(op.axes(case)) == shapes
    assert op.case(op.axes(case), inputs) == case


@pytest.mark.parametrize(
    "op",
    [
        PAGED,
        dataclasses.replace(PAGED, page_size=64),
        RaggedPrefill("bfloat16", 32, 8, 128),
        RaggedPrefill("bfloat16", 16, 16, 192),
    ],
    ids=lambda op: op.name,
)
def test_the_public_definition_of_that_name_is_the_same_maths(corpus, op):
    (path,) = corpus.glob(f"public/definitions/*/{op.name}.json")
    assert bound_op(Definition.model_validate_json(path.read_text()), []) == op


@pytest.mark.parametrize(
    ("requests", "split"),
    [([(16, 32768)], True), ([(4096, 4096)], False), ([(1, 2048)] * 512, False)],
)
def test_only_a_request_that_would_outlast_the_rest_is_split(requests, split):
    assert PAGED.worth_splitting(*zip(*requests, strict=True), units=132) == split
