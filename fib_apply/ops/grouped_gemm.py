"""Consecutive segments of a matrix's rows, each times a weight matrix of its own.

As in attention, a case's rows are the batch, here of segments, and its lengths are theirs. One more
length counts any rows after the last segment. The host knows only the sum of all, whose bucket is
a size's length, so the ladder has several spreads of each size.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fib_apply.ops import sizes
from fib_apply.ops.base import SMALL_LENGTH, SMALL_ROWS, Op, axes_of, tensor_of, typical_of
from fib_apply.ops.edges import Edge, Values, far_pages, make_stale, of_rows
from fib_apply.ops.sizes import Case, Size

MOST_MEASURED = 128  # `run` measures no more of the traced workloads, the most frequent first


def grouped_gemm(
    x: torch.Tensor,
    weights: torch.Tensor,
    seg_indptr: torch.Tensor,
    column_major: bool,
    weight_indices: "torch.Tensor | None" = None,
) -> torch.Tensor:
    if column_major:
        weights = weights.transpose(1, 2)
    output = x.new_zeros(len(x), weights.shape[2])
    bounds = seg_indptr.tolist()
    chosen = range(len(bounds) - 1) if weight_indices is None else weight_indices.tolist()
    for segment, matrix in enumerate(chosen):
        start, end = bounds[segment : segment + 2]
        if end > start:
            output[start:end] = x[start:end].float() @ weights[matrix].float()
    return output


def spread(rows: int, segments: int, busy: int) -> Case:
    """`rows` dealt evenly to the first `busy` segments. The others are empty."""
    dealt = ((rows + turn) // busy for turn in range(busy))
    return Case(segments, (*dealt, *[0] * (segments - busy)))


@dataclasses.dataclass(frozen=True)
class GroupedGemm(Op):
    kind = "grouped_gemm"
    op_type = "gemm"
    magnitudes = (1.0,)

    out_features: int
    in_features: int
    column_major: bool = True
    indexed: bool = False  # whether `weight_indices` picks each segment's matrix

    @property
    def weight_elements(self) -> int:
        return self.out_features * self.in_features

    @property
    def looked_up(self) -> Mapping[str, str]:
        return {"weights": "weight_indices"} if self.indexed else {}

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 64, 256), Case(4, (3, 0, 18, 1))),
            (cls("float16", 72, 40, column_major=False, indexed=True), Case(3, (0, 131, 2, 3))),
        ]

    def size(self, case: Case) -> Size:
        return Size(case.rows, sizes.bucket(sum(case.lengths)))

    def axes(self, case: Case) -> dict[str, int]:
        weights = case.rows if case.pages is None else len(torch.unique(case.pages))
        return {
            "num_rows": sum(case.lengths),
            "batch_size": case.rows,
            "len_indptr": case.rows + 1,
            **({"num_weights": weights} if self.indexed else {}),
        }

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        given = stored["seg_indptr"].diff() if "seg_indptr" in stored else stored["seg_lens"]
        lengths = given.tolist()
        if not lengths or min(lengths) < 0 or sum(lengths) > axes["num_rows"]:
            raise ValueError("the segments do not fit the rows of x")
        unused = filter(None, [axes["num_rows"] - sum(lengths)])
        return Case(len(lengths), (*lengths, *unused), stored.get("weight_indices"))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        seen = [(size.rows, size.length) for size in traced]
        if small:
            seen = [(min(batch, SMALL_ROWS), min(rows, SMALL_LENGTH)) for batch, rows in seen]
        batches, totals = (sorted(axis) for axis in zip(*seen, strict=True))
        batches = sizes.rungs(batches[0], batches[-1], 2 if small else 3)
        totals = sizes.rungs(totals[0], totals[-1], 2 if small else 7 - len(batches))
        # The traced sizes too, or the one spread that was recorded would speak for all.
        cases = [
            spread(rows, batch, min(busy, rows))
            for batch, rows in [*itertools.product(batches, totals), *seen[:MOST_MEASURED]]
            for busy in (batch, max(batch // 8, 1), 1)
        ]
        return list(dict.fromkeys(cases))

    def between(self, case: Case) -> Case:
        rows = sum(case.lengths) * 3 // 4 | 1
        shares = torch.rand(rows, generator=torch.Generator().manual_seed(rows))
        lengths = torch.bincount((shares**4 * case.rows).long(), minlength=case.rows)
        return dataclasses.replace(case, lengths=tuple(lengths.tolist()))

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        scales = {"x": magnitude, "weights": self.in_features**-0.5}
        return self._normal_inputs(case, device, scales)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        ends = itertools.accumulate(case.lengths[: case.rows])
        tensors = {"seg_indptr": torch.tensor([0, *ends])}
        if self.indexed:
            # Compacted: the order and the sharing of matrices stay, the unused ones go.
            chosen = torch.randperm(case.rows) if case.pages is None else case.pages
            tensors["weight_indices"] = torch.unique(chosen, return_inverse=True)[1]
        return tensors

    def edges(self, case: Case) -> Sequence[Edge]:
        total = sum(case.lengths)
        spare = total // 4
        lengths = (*[0] * (case.rows - 1), total - spare, *filter(None, [spare]))

        def stale(values: Values) -> None:
            make_stale(values["x"], slice(total - spare, None))
            used = int(values["weight_indices"][-1]) if self.indexed else case.rows - 1
            for others in (slice(used), slice(used + 1, None)):
                make_stale(values["weights"], others)

        lone = dataclasses.replace(case, lengths=lengths)
        return [
            *of_rows(case, "x", rows=total),
            Edge("with one busy segment, and NaN in the unused rows and matrices", lone, stale),
            *[far_pages(case)] * self.indexed,
        ]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # Both sides round once, from float32 sums made in different orders. Matrix units truncate
        # as they add, so those differ by up to 2**-23 of a typical element for every 16 terms.
        # However many terms there are, no more than bf16's epsilon is excused.
        rounding = 2 * torch.finfo(self.torch_dtype).eps * expected.abs()
        return rounding + typical_of(expected) * 2**-23 * min(max(self.in_features / 4, 16), 2**16)

    def _name(self) -> str:
        return (
            f"{self.kind}_n{self.out_features}_k{self.in_features}"
            + ("" if self.column_major else "_row_major")
            + ("_indexed" if self.indexed else "")
        )

    def _definition(self) -> dict[str, Any]:
        matrix = ["N", "K"][:: 1 if self.column_major else -1]
        matrices = "num_weights" if self.indexed else "batch_size"
        indices = {"weight_indices": tensor_of("int64", "batch_size")} if self.indexed else {}
        return {
            "description": "Each segment of rows times its own matrix. Rows in no segment give 0.",
            "tags": ["fi_api:flashinfer.gemm.SegmentGEMMWrapper"],
            "axes": axes_of(
                *("num_rows", "batch_size", "len_indptr", matrices),
                N=self.out_features,
                K=self.in_features,
            ),
            "constraints": ["len_indptr == batch_size + 1"],
            "inputs": {
                "x": tensor_of(self.dtype, "num_rows", "K"),
                "weights": tensor_of(self.dtype, matrices, *matrix),
                "seg_indptr": tensor_of("int64", "len_indptr"),
                **indices,
            },
            "outputs": {"output": tensor_of(self.dtype, "num_rows", "N")},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return grouped_gemm, {"column_major": self.column_major}


OPS = (GroupedGemm,)
