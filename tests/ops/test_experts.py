"""The meaning of the grouped product and the expert layer, and the sizes that they are timed on."""

import random

import pytest
import torch

from fib_apply.ops import fp8, sizes
from fib_apply.ops.expert_layer import ExpertLayer
from fib_apply.ops.fused_experts import FusedExperts
from fib_apply.ops.grouped_gemm import GroupedGemm, spread
from fib_apply.ops.sizes import Case, Size
from tests.ops import exact_experts as exact
from tests.servers.stand_ins.server_maths import experts

CPU = torch.device("cpu")
GROUPED = GroupedGemm("bfloat16", 64, 32)


@pytest.mark.parametrize(("op", "case"), GroupedGemm.samples())
def test_the_grouped_reference(op, case):
    inputs = op.inputs(case, CPU)
    x, weights, *indices = inputs.values()
    expected = exact.grouped(x, weights.mT if op.column_major else weights, *indices)
    exact.assert_rounded_once(*op.reference(inputs), expected.nan_to_num(0))


@pytest.mark.parametrize(("op", "case"), ExpertLayer.samples())
def test_the_layers_reference(op, case):
    inputs = op.inputs(case, CPU)
    exact.assert_layer(*op.reference(inputs), exact.layer(**inputs, activation=op.activation))


def test_the_tolerances_notice_one_dropped_term_or_choice():
    for op, case, name in (
        (GroupedGemm("bfloat16", 64, 2048), Case(2, (1, 1)), "x"),
        (ExpertLayer("bfloat16", 16, 8, 256, 64), Case(2), "topk_weights"),
    ):
        inputs = op.inputs(case, CPU)
        (expected,) = op.reference(inputs)
        inputs[name][0, -1] = 0
        wrong = op.mismatches("output", op.reference(inputs)[0], expected)
        assert wrong.any(1).tolist() == [True, False]


def test_every_measured_size_has_its_rows_spread_evenly_and_all_in_one_segment():
    draw = random.Random(0)
    for _ in range(30):
        count = draw.randint(1, 6)
        traced = [Size(draw.randint(1, 200), 1 << draw.randint(0, 14)) for _ in range(count)]
        longest = {}
        for case in GROUPED.ladder(traced, small=False):
            assert len(case.lengths) == case.rows
            longest.setdefault(GROUPED.size(case), set()).add(max(case.lengths))
        assert set(traced) <= set(longest)
        for size, found in longest.items():
            assert {-(-size.length // size.rows), size.length} <= found


def test_a_spread_keeps_every_row():
    assert spread(7, 6, 3).lengths == (2, 2, 3, 0, 0, 0)
    assert GROUPED.size(spread(700, 6, 6)) == Size(6, sizes.bucket(700))


def test_a_recorded_call_is_rebuilt_with_its_sharing_of_matrices():
    op = GroupedGemm("float16", 8, 8, indexed=True)
    stored = {"seg_lens": torch.tensor([2, 0, 1]), "weight_indices": torch.tensor([70, 9, 70])}
    inputs = op.inputs(op.case({"num_rows": 5}, stored), CPU)
    assert inputs["seg_indptr"].tolist() == [0, 2, 2, 3] and len(inputs["x"]) == 5
    assert (inputs["weight_indices"].tolist(), len(inputs["weights"])) == ([1, 0, 1], 2)


@pytest.mark.parametrize("indptr", [[0, 3, 2], [0, 6], [0]])
def test_segments_that_do_not_fit_are_refused(indptr):
    with pytest.raises(ValueError, match="do not fit"):
        GROUPED.case({"num_rows": 5}, {"seg_indptr": torch.tensor(indptr)})


def test_the_layer_is_timed_with_tokens_that_choose_freely_and_alike():
    op = ExpertLayer("bfloat16", 128, 8, 64, 64)
    ladder = op.ladder([Size(1), Size(64)], small=False)
    routings = [op.index_tensors(case)["topk_ids"] for case in ladder if case.rows == 64]
    assert [len(ids.unique()) > 100 for ids in routings] == [True, False]
    assert all(len(choices.unique()) == 8 for ids in routings for choices in ids)


def test_successive_timed_calls_find_their_experts_cold():
    op = ExpertLayer("bfloat16", 10, 2, 8, 8)
    inputs = op.inputs(Case(2, pages=torch.tensor([[7, 2], [2, -1]])), CPU)
    routings = [each["topk_ids"].tolist() for each in op.rotations(inputs)]
    assert routings == [[[b, a], [a, -1]] for a, b in ((0, 1), (3, 4), (5, 6), (8, 9))]


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="activation"):
        ExpertLayer("bfloat16", 8, 2, 64, 64, "relu")


def in_fp8(rows):
    op = FusedExperts("bfloat16", 4, 4, 256, 768, fp8_dtype=fp8.E4M3FN)
    inputs = op.inputs(Case(rows), CPU)
    return op, inputs, op.reference(inputs)[0]


def test_in_fp8_a_servers_other_roundings_pass():
    op, inputs, expected = in_fp8(32)
    x, ids, shares, w1, w2, *scales = map(fp8.as_stored, inputs.values())
    theirs = experts(x, w1, w2, shares, ids, x.dtype, scales=scales)
    assert not theirs.equal(expected)
    assert not op.mismatches("output", theirs, expected).any()
    assert not op.disagrees("output", expected, theirs)


@pytest.mark.parametrize("fault", ["3% too large", "one element", "one row", "a NaN", "unrounded"])
def test_in_fp8_an_error_of_less_than_a_step_is_noticed(fault):
    op, inputs, expected = in_fp8(32)
    got = expected.clone()
    if fault == "3% too large":
        got *= 1.03
    elif fault == "one element":
        got[3, got[3].abs().argmin()] += 0.05 * got[3].std()
    elif fault == "one row":
        got[3] *= 1.06
    elif fault == "a NaN":
        got[3, 5] = torch.nan
    else:
        function, arguments = op._reference()
        got = function(**inputs, **arguments | {"rounding": None})
    assert op.mismatches("output", got, expected).any()


def test_in_fp8_no_element_may_be_off_by_more_than_a_step():
    """Even if the rest of its row is off just enough to make that look evenly spread."""
    op, _, expected = in_fp8(32)
    got, typical = expected.float(), expected[3].float().square().mean().sqrt()
    at = expected[3].abs().argmin()
    got[3] += 0.03 * typical
    got[3, at] += 0.13 * typical
    assert op.mismatches("output", got, expected).nonzero().tolist() == [[3, at]]
    assert op.disagrees("output", got, expected)
