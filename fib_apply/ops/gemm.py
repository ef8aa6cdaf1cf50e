"""The dense product of a linear layer: `C = A @ B.T`, with or without a bias."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops import fp8
from fib_apply.ops.base import SMALL_ROWS, Op, axes_of, tensor_of, typical_of
from fib_apply.ops.edges import Edge, of_rows
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import Traffic

# Vendor libraries change kernels between the powers of two as well.
RUNGS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 256)
MOST_STRIDE = 1 << 22  # between rows: offsets within a kernel's tile have 32 bits


def gemm(A: torch.Tensor, B: torch.Tensor, bias: "torch.Tensor | None" = None) -> torch.Tensor:
    return torch.matmul(A, B.T) if bias is None else torch.addmm(bias, A, B.T)


@dataclass(frozen=True)
class Gemm(RowOp):
    kind = "gemm"
    op_type = "gemm"
    magnitudes = (1.0,)
    row_axis = "M"

    n: int
    k: int
    bias: bool = False

    @property
    def name(self) -> str:
        """Unlike the other public definitions, those of this op are in fp16."""
        return self._name() + ("" if self.dtype == "float16" else "_bf16")

    @property
    def row_elements(self) -> int:
        return max(self.n, self.k)

    @property
    def weight_elements(self) -> int:
        return self.n * self.k

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        if set(axes) != {"N", "K"}:
            return []
        return [cls(dtype, axes["N"], axes["K"], bias) for bias in (False, True)]

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 64, 1024), Case(3)),
            (cls("float16", 72, 328, True), Case(35)),
            (cls("bfloat16", 19, 77, True), Case(2)),
        ]

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        """It ends where arithmetic, not memory, sets the time. Traced sizes beyond still count."""
        rungs = (1, 2, SMALL_ROWS) if small else RUNGS
        rows = [size.rows for size in traced]
        low = max((rung for rung in rungs if rung < min(rows)), default=rungs[0])
        high = min((rung for rung in rungs if rung > max(rows)), default=rungs[-1])
        return [Case(rung) for rung in rungs if low <= rung <= high]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        weights = fp8.normal_weights((self.n, self.k), self.torch_dtype, device, self.k**-0.5)
        return self._normal_inputs(case, device, {"A": magnitude, "bias": magnitude}, B=weights)

    def edges(self, case: Case) -> Sequence[Edge]:
        return of_rows(case, "A")

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # cuBLAS may round each partial sum to 16 bits, and those are as large as a typical result.
        typical = typical_of(expected.nan_to_num(0, 0, 0))
        return super().tolerance(name, expected.abs() + typical)

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        """Of a group of matrices, those whose segments are empty are not read."""
        grouped = any(len(spec.shape or ()) > 2 for spec in traffic.tensors)
        return None if grouped else traffic.total()

    def _name(self) -> str:
        return f"gemm_n{self.n}_k{self.k}{'_bias' * self.bias}"

    def _definition(self) -> dict[str, Any]:
        inputs = {"A": tensor_of(self.dtype, "M", "K"), "B": tensor_of(self.dtype, "N", "K")}
        return {
            "description": f"C = A @ B.T{' + bias' * self.bias}, accumulated in float32.",
            "tags": ["fi_api:flashinfer.gemm.mm_bf16"] * (self.dtype == "bfloat16"),
            "axes": axes_of("M", N=self.n, K=self.k),
            "inputs": inputs | ({"bias": tensor_of(self.dtype, "N")} if self.bias else {}),
            "outputs": {"C": tensor_of(self.dtype, "M", "N")},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return gemm, {}


OPS = (Gemm,)
