"""The contract of `SegmentGEMMWrapper.run`: each rule is honoured, or declined."""

import pytest
import torch

import fib_apply
from fib_apply.ops.grouped_gemm import GroupedGemm
from tests.adapters.shared import from_source
from tests.ops import exact_experts as exact
from tests.substitution import DEVICE, assert_declined, normal, substituting
from tests.tracing import written

K, N = 72, 40
SM90 = DEVICE == "cpu" or torch.cuda.get_device_capability()[0] == 9
BACKEND = "sm90" if SM90 else "sm80"
needs_sm90 = pytest.mark.skipif(not SM90, reason="needs flashinfer's sm90 back end")
pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="the ROCm port has no GEMM")


@pytest.fixture
def wrapper(flashinfer):
    workspace = torch.empty(8 << 20, dtype=torch.uint8, device=DEVICE)
    return flashinfer.SegmentGEMMWrapper(workspace, "sm90" if SM90 else "auto")


def integers(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def operands(rows, matrices, dtype=torch.bfloat16):
    """x, and row-major weights."""
    return normal(rows, K, dtype=dtype), normal(matrices, K, N, dtype=dtype, scale=K**-0.5)


@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_both_layouts_with_empty_and_uneven_segments(wrapper, one_call, column_major, dtype):
    (x, matrices), indptr = operands(152, 5, dtype), (0, 0, 1, 150, 150, 152)
    weights = matrices.mT.contiguous() if column_major else matrices
    got = wrapper.run(x, weights, 5, column_major, seg_indptr=integers(*indptr))
    exact.assert_rounded_once(got, exact.grouped(x, matrices, indptr))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_forward_with_lengths_and_shared_matrices(wrapper, one_call, dtype):
    x, weights = operands(9, 2)
    lengths, indices = integers(3, 0, 2, 4, dtype=dtype), integers(1, 0, 0, 1, dtype=dtype)
    got = wrapper.forward(x, weights, 4, False, seg_lens=lengths, weight_indices=indices)
    exact.assert_rounded_once(got, exact.grouped(x, weights, (0, 3, 3, 5, 9), (1, 0, 0, 1)))


def test_indptr_wins_over_lengths_and_batch_size_cuts_it_short(wrapper, one_call):
    x, weights = operands(90, 3)
    got = wrapper.run(x, weights, 2, False, None, integers(1, 1), integers(2, 3, 7, 90))
    exact.assert_rounded_once(got, exact.grouped(x, weights, (2, 3, 7)).nan_to_num(0))


@needs_sm90
def test_out_is_returned_and_keeps_the_rows_in_no_segment(wrapper, one_call):
    (x, weights), out = operands(9, 2), normal(9, N).fill_(7)
    assert wrapper.run(x, weights, 2, False, out, seg_indptr=integers(1, 3, 8)) is out
    exact.assert_rounded_once(out, exact.grouped(x, weights, (1, 3, 8)).nan_to_num(7))


@needs_sm90
@pytest.mark.parametrize("given", [False, True])
def test_a_datasets_own_solution_gets_the_definitions_inputs(wrapper, given):
    op = GroupedGemm("bfloat16", N, K, column_major=False)
    (x, weights), out = operands(9, 3), normal(9, N).fill_(7) if given else None
    with substituting(from_source(op.definition()["reference"], op.name)) as tally:
        got = wrapper.run(x, weights, 2, False, out, integers(2, 5, 2, dtype=torch.int32))
    assert tally.hits == 1 and (got is out) == given
    exact.assert_rounded_once(got, exact.grouped(x, weights, (0, 2, 7)).nan_to_num(7 * given))


def test_tracing_records_the_segments_as_an_indptr(wrapper, dataset_path):
    x, weights = operands(9, 8)
    with fib_apply.enable_tracing():
        wrapper.run(x, weights, 3, False, None, integers(4, 0, 5), None, integers(6, 2, 6))
    (workload,) = written.workloads(dataset_path)["grouped_gemm_n40_k72_row_major_indexed"]
    assert workload["axes"] == {"num_rows": 9, "batch_size": 3, "len_indptr": 4, "num_weights": 2}
    assert workload["fib_apply"]["form"] == ["segment_gemm", ["seg_lens"], BACKEND]
    table = written.page_table(dataset_path, workload)
    assert table == {"seg_indptr": [0, 4, 4, 9], "weight_indices": [1, 0, 1]}


def test_long_lengths_give_flashinfers_result_even_where_it_rounds_them(wrapper):
    x, weights = operands(258, 2)
    expected = wrapper.run(x, weights, 2, False, seg_lens=integers(257, 1))
    with substituting() as tally:
        got = wrapper.run(x, weights, 2, False, seg_lens=integers(257, 1))
    torch.testing.assert_close(got, expected)
    assert tally.hits == expected[-1].any()  # 0.5.3 never reaches the last row


def test_out_is_declined_where_flashinfer_adds_to_it(wrapper):
    wrapper.backend = "sm80"
    x, weights = operands(4, 1)

    def scenario():
        return wrapper.run(x, weights, 1, False, normal(4, N).fill_(1), None, integers(0, 4))

    assert_declined(scenario, "the sm80 back end adds its result to out")
    exact.assert_rounded_once(scenario(), exact.grouped(x, weights, (0, 4)) + 1)


DECLINED = {
    "x is not contiguous": lambda: {"x": normal(4, 2 * K)[:, :K]},
    "weights is not contiguous": lambda: {"weights": normal(2, N, K).mT},
    "weights has an unexpected dtype": lambda: {"weights": normal(2, K, N).half()},
    "seg_indptr has an unexpected dtype": lambda: {"seg_indptr": integers(0, 1, 4).float()},
    "batch_size is not an int": lambda: {"batch_size": torch.tensor(2)},
    "an argument is not a plain tensor": lambda: {"seg_indptr": None},
    "out has an unexpected shape": lambda: {"out": normal(5, N)},
}
# On a GPU, flashinfer would read outside a tensor or end the process.
if DEVICE == "cpu":
    DECLINED |= {
        "seg_indptr is too short": lambda: {"seg_indptr": integers(0, 4)},
        "weight_indices is too short": lambda: {"weight_indices": integers()},
        "there are fewer matrices than segments": lambda: {"weights": normal(1, K, N)},
        "a row is not a multiple of 16 bytes": lambda: {"weights": normal(2, K, 12)},
    }


@needs_sm90
@pytest.mark.parametrize("reason", DECLINED)
def test_declined(wrapper, reason):
    def scenario():
        x, weights = operands(4, 2)
        usual = {"x": x, "weights": weights, "batch_size": 2, "seg_indptr": integers(0, 1, 4)}
        return wrapper.run(weight_column_major=False, **usual | DECLINED[reason]())

    assert_declined(scenario, reason)
