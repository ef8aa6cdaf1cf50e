"""Rows that are no distribution. The expected results are flashinfer 0.7.8's on an H100.

Each test holds three to them: stock (without a GPU, its stand-in), our kernel and the reference.
"""

from math import inf, nan

import pytest
import torch

from fib_apply.adapters.flashinfer.sampling_base import release
from tests.adapters.shared import expecting
from tests.kernels.sampling_problems import BOTH, BOTH_LOGITS, MIN_P, TOP_K, TOP_P
from tests.substitution import DEVICE, shipped

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIZE, LEAST = 300, torch.finfo().min


def rows(*descriptions, size=SIZE):
    """Each is a value for all tokens, and the exceptions."""
    x = torch.empty(len(descriptions), size)
    for row, (usual, others) in zip(x, descriptions, strict=True):
        row[:], row[[*others]] = usual, torch.tensor([*others.values()], dtype=x.dtype)
    return x.to(DEVICE)


def assert_all_give(expected, function, x, *thresholds, **keywords):
    ops = []
    with expecting(hits=1, choose=lambda call: ops.append(call.op) or shipped()(call)):
        results = {"ours": function(x, *thresholds, **keywords)}
    (op,) = ops
    inputs = {op.source: x, **dict(zip(op.thresholds, thresholds, strict=True))}
    results["reference"] = op.reference(inputs | ({"seed": 1, "offset": 0} if op.draws else {}))[0]
    results["stock"] = function(x, *thresholds, **keywords)
    wanted = dict.fromkeys(results, torch.as_tensor(expected).to(results["stock"]))
    torch.testing.assert_close(results, wanted, rtol=1e-5, atol=0, equal_nan=True)


def test_a_draw_from_logits(flashinfer):
    x = rows(
        (1, {77: inf}),
        (1, {77: inf, 78: inf, 290: inf}),
        (1, {77: 1e30, 290: 1e30}),
        (LEAST, {}),
        (-inf, {77: LEAST}),
        (-inf, {}),
        (-inf, {7: nan, 9: 1}),
    )
    assert_all_give([77, 290, 290, 299, 77, 0, 9], flashinfer.sampling_from_logits, x)


@pytest.mark.parametrize(
    ("name", "arguments", "infinite", "empty"),
    [
        ("sampling_from_probs", (), 77, 0),
        (TOP_K, (50,), 77, 0),
        (TOP_P, (0.9,), 77, 0),
        (MIN_P, (0.1,), 290, 299),
        (BOTH, (50, 0.9, "joint"), 77, 0),
        (BOTH, (50, 0.9, "top_k_first"), 0, 0),
    ],
)
def test_a_draw_from_probabilities(flashinfer, name, arguments, infinite, empty):
    x = rows((0, {77: inf, 290: inf}), (0, {}), (nan, {}), (0, {5: -1, 7: nan, 9: 1}))
    order = {"filter_apply_order": arguments[2]} if name == BOTH else {}
    assert_all_give([infinite, empty, 0, 9], getattr(flashinfer, name), x, *arguments[:2], **order)


@pytest.mark.parametrize(("order", "beside_nan"), [("joint", 0), ("top_k_first", 9)])
def test_a_filtered_draw_from_logits(flashinfer, order, beside_nan):
    """flashinfer takes a softmax first, which +inf turns into NaN."""
    x = rows((1, {77: inf}), (-inf, {}), (-inf, {7: nan, 9: 1}), (LEAST, {77: 3e38}))
    draw = getattr(flashinfer, BOTH_LOGITS)
    assert_all_give([0, 0, beside_nan, 77], draw, x, 50, 0.9, filter_apply_order=order)


def test_softmax(flashinfer):
    if DEVICE == "cpu" and release() >= (0, 7):
        pytest.skip("this release refuses CPU tensors")
    x = rows((-inf, {}), (1, {5: nan}), (LEAST, {77: 3e38, 290: 3e38}), (1, {5: -inf}))
    temperatures = torch.tensor([1.0, 1.0, 1.0, 0.0], device=DEVICE)
    expected = rows((nan, {}), (nan, {}), (0, {77: 0.5, 290: 0.5}), (nan, {}))
    assert_all_give(expected, flashinfer.softmax, x, temperatures)


def test_a_top_k_mask(flashinfer):
    few = {7: nan, 8: 3, 9: 2}
    x = rows((1, {77: inf, 290: inf}), (-inf, {}), (nan, {}), (1, few), (1, few))
    k = torch.tensor([2, 2, 2, 2, SIZE], dtype=torch.int32, device=DEVICE)
    ranks_nan = release() >= (0, 6)
    expected = rows(
        (-inf, {77: inf, 290: inf}),
        (-inf, {}),
        (-inf, {}),
        (-inf, {8: 3, 9: -inf if ranks_nan else 2}),
        (1, few | {7: nan if ranks_nan else -inf}),
    )
    assert_all_give(expected, flashinfer.top_k_mask_logits, x, k)


@pytest.mark.parametrize(("name", "threshold"), [("top_k", 2), ("top_p", 0.9)])
def test_renormalising(flashinfer, name, threshold):
    tiny = {77: 1e-12, 290: 3e-12}
    x = rows((1e-4, {77: inf}), (0, {}), (nan, {}), (0, tiny), size=2048)
    factor = 1 if name == "top_p" and release() >= (0, 7) else 1e8
    scaled = {token: value * factor for token, value in tiny.items()}
    expected = rows((0, {77: nan}), (0, {}), (0, {}), (0, scaled), size=2048)
    assert_all_give(expected, getattr(flashinfer, f"{name}_renorm_probs"), x, threshold)
