"""RMS normalisation of rows, alone or after adding a residual."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from fib_apply.ops.base import SMALL_ROWS, Op, axes_of, tensor_of
from fib_apply.ops.sizes import Case, Size, rungs_around

MOST_ELEMENTS = 1 << 28


def rmsnorm(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: "torch.Tensor | None" = None,
) -> torch.Tensor:
    rows = hidden_states.float() if residual is None else hidden_states.float() + residual.float()
    scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return (rows * scale * weight.float()).to(hidden_states.dtype)


@dataclass(frozen=True)
class RMSNorm(Op):
    kind = "rmsnorm"
    op_type = "rmsnorm"
    # The small scales make eps matter; the large one overflows a sum of squares kept in fp16.
    magnitudes = (1.0, 1e-3, 2e-4, 300.0)
    row_inputs: ClassVar[tuple[str, ...]] = ("hidden_states",)

    hidden_size: int
    eps: float

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        if set(axes) != {"hidden_size"}:
            return []
        return [cls(dtype, axes["hidden_size"], eps) for eps in (1e-6, 1e-5)]

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 4096, 1e-5), Case(3)),
            (cls("float16", 128, 1e-6), Case(37)),
            (cls("bfloat16", 5376, 1e-6), Case(2)),
            (cls("float16", 1001, 1e-5), Case(3)),
            (cls("bfloat16", 40000, 1e-6), Case(1)),
        ]

    def size(self, case: Case) -> Size:
        return Size(case.rows)

    def axes(self, case: Case) -> dict[str, int]:
        return {"batch_size": case.rows}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        return Case(axes["batch_size"])

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        ceiling = SMALL_ROWS if small else MOST_ELEMENTS // self.hidden_size
        return [Case(rows) for rows in rungs_around((size.rows for size in traced), 16, ceiling)]

    def between(self, case: Case) -> Case:
        return Case(case.rows * 3 // 4 | 1, layout=case.layout)

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        def normal(*shape: int, scale: float) -> torch.Tensor:
            return torch.empty(shape, dtype=self.torch_dtype, device=device).normal_(std=scale)

        shape = (case.rows, self.hidden_size)
        rows = {name: normal(*shape, scale=magnitude) for name in self.row_inputs}
        return {**rows, "weight": normal(self.hidden_size, scale=1.0)}

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # Both sides round once, from sums that differ in order: two units in the last place.
        limits = torch.finfo(self.torch_dtype)
        return 2 * limits.eps * expected.abs().clamp(min=limits.smallest_normal)

    def _name(self) -> str:
        public_eps = 1e-5 if self.hidden_size == 4096 else 1e-6
        suffix = "" if self.eps == public_eps else f"_eps{self.eps!r}"
        return f"{self.kind}_h{self.hidden_size}{suffix}"

    def _definition(self) -> dict[str, Any]:
        rows = tensor_of(self.dtype, "batch_size", "hidden_size")
        weight = tensor_of(self.dtype, "hidden_size")
        return {
            "description": f"flashinfer's {self.kind} with eps {self.eps!r}.",
            "tags": [f"fi_api:flashinfer.norm.{self.kind}"],
            "axes": axes_of("batch_size", hidden_size=self.hidden_size),
            "inputs": {**dict.fromkeys(self.row_inputs, rows), "weight": weight},
            "outputs": {"output": rows},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rmsnorm, {"eps": self.eps}


@dataclass(frozen=True)
class FusedAddRMSNorm(RMSNorm):
    kind = "fused_add_rmsnorm"
    row_inputs = ("hidden_states", "residual")


OPS = (RMSNorm, FusedAddRMSNorm)
