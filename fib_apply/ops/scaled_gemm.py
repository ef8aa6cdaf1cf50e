"""The product of a linear layer in fp8: `C = (A * A_scale) @ (B * B_scale).T`.

A scale covers a whole matrix, a row, or a block: 128 terms of a row of A, and 128 x 128 of B.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops import fp8
from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, Values
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.sizes import Case

TENSOR, ROW, BLOCK = SCALINGS = ("tensor", "row", "block")
BLOCK_SIZE = 128


def dequantised(
    values: torch.Tensor, scale: torch.Tensor, block: "tuple[int, int]"
) -> torch.Tensor:
    """In float64. Each scale covers a `block`. int8 stands for float8_e4m3fnuz."""
    values = values.view(torch.float8_e4m3fnuz) if values.dtype == torch.int8 else values
    rows, terms = (torch.arange(size, device=scale.device) for size in values.shape)
    return values.float().double() * scale[rows // block[0]][:, terms // block[1]]


def unshuffled(weights: torch.Tensor) -> torch.Tensor:
    """aiter stores each tile of 16 rows by 16 bytes in one piece."""
    tiles = weights.reshape(
        -1, weights.shape[-1] * weights.itemsize // 16, 16, 16 // weights.itemsize
    )
    return tiles.transpose(1, 2).reshape(weights.shape)


def scaled_gemm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scale: torch.Tensor,
    B_scale: torch.Tensor,
    scaling: str,
    shuffled: bool,
    dtype: str,
    bias: "torch.Tensor | None" = None,
) -> torch.Tensor:
    (m, k), n = A.shape, len(B)
    blocks = {"tensor": ((m, k), (n, k)), "row": ((1, k), (1, k)), "block": ((1, 128), (128, 128))}
    a = dequantised(A, A_scale, blocks[scaling][0])
    b = dequantised(unshuffled(B) if shuffled else B, B_scale, blocks[scaling][1])
    return (a @ b.T + (0 if bias is None else bias)).to(getattr(torch, dtype))


@dataclass(frozen=True)
class ScaledGemm(Gemm):
    """`dtype` is that of the result and of the bias."""

    kind = "scaled_gemm"
    helpers = (dequantised, unshuffled)

    scaling: str = TENSOR
    shuffled: bool = False
    fp8_dtype: str = fp8.E4M3FN

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise ValueError(f"the scaling must be one of {SCALINGS}: {self.scaling!r}")

    @property
    def name(self) -> str:
        return self._name() + ("" if self.dtype == "bfloat16" else "_fp16")

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 144, 640, scaling=BLOCK), Case(3)),
            (cls("float16", 48, 208), Case(2)),
            (cls("bfloat16", 80, 320, False, ROW, True), Case(19)),
            (cls("bfloat16", 32, 256, False, BLOCK, True), Case(2)),
            (cls("bfloat16", 16, 64, True, ROW), Case(1)),
        ]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        shapes, kind = self.shapes(case.rows), getattr(torch, self.fp8_dtype)
        inputs = {name: fp8.normal_weights(shapes[name], kind, device) for name in "AB"}
        for name, usual in (("A_scale", magnitude), ("B_scale", self.k**-0.5)):
            inputs[name] = fp8.scales(shapes[name], usual, device)
        return inputs | ({"bias": self._normal(device, self.n)} if self.bias else {})

    def edges(self, case: Case) -> Sequence[Edge]:
        def rows_of(value: float, rows: slice, terms: slice = slice(None)) -> Callable[..., None]:
            def change(values: Values) -> None:
                a = fp8.as_stored(values["A"])
                a.view(torch.int8)[rows, terms] = torch.tensor(value).to(a.dtype).view(torch.int8)

            return change

        every_other, one = slice(None, None, 2), slice(self.k // 3, self.k // 3 + 1)
        return [
            Edge("with an outlier in every other row", case, rows_of(240.0, every_other, one)),
            Edge("with rows of zeros", case, rows_of(0.0, every_other)),
            Edge(
                "with NaN in padding rows", case, rows_of(math.nan, slice(case.rows // 2 + 1, None))
            ),
        ]

    def _name(self) -> str:
        suffixes = f"{'_bias' * self.bias}{'_shuffled' * self.shuffled}{fp8.suffix(self.fp8_dtype)}"
        return f"{self.kind}_n{self.n}_k{self.k}_{self.scaling}{suffixes}"

    def _definition(self) -> dict[str, Any]:
        sizes, scales = {"one": 1}, [("one", "one")] * 2
        if self.scaling == ROW:
            scales = [("M", "one"), ("N", "one")]
        elif self.scaling == BLOCK:
            sizes = {"N_blocks": -(-self.n // BLOCK_SIZE), "K_blocks": -(-self.k // BLOCK_SIZE)}
            scales = [("M", "K_blocks"), ("N_blocks", "K_blocks")]
        values = fp8.declared(self.dtype, self.fp8_dtype)
        inputs = {
            "A": tensor_of(values, "M", "K"),
            "B": tensor_of(values, "N", "K"),
            "A_scale": tensor_of("float32", *scales[0]),
            "B_scale": tensor_of("float32", *scales[1]),
        }
        return {
            "description": f"C = A @ B.T{' + bias' * self.bias} in fp8, scaled by {self.scaling}.",
            "axes": axes_of("M", N=self.n, K=self.k, **sizes),
            "inputs": inputs | ({"bias": tensor_of(self.dtype, "N")} if self.bias else {}),
            "outputs": {"C": tensor_of(self.dtype, "M", "N")},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return scaled_gemm, {
            "scaling": self.scaling,
            "shuffled": self.shuffled,
            "dtype": self.dtype,
        }


OPS = (ScaledGemm,)
