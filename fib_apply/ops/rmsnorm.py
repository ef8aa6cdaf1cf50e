"""RMS normalisation of rows, alone or after adding a residual, and Gemma's forms of both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, of_rows
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sizes import Case
from fib_apply.ops.traffic import Traffic


def rmsnorm(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: "torch.Tensor | None" = None,
) -> torch.Tensor:
    rows = hidden_states.float() if residual is None else hidden_states.float() + residual.float()
    scale = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return (rows * scale * weight.float()).to(hidden_states.dtype)


def gemma_rmsnorm(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    residual: "torch.Tensor | None" = None,
) -> torch.Tensor:
    return rmsnorm(hidden_states, 1 + weight.float(), eps, residual)


@dataclass(frozen=True)
class RMSNorm(RowOp):
    kind = "rmsnorm"
    op_type = "rmsnorm"
    # The small scales make eps matter; the large one overflows a sum of squares kept in fp16.
    magnitudes = (1.0, 1e-3, 2e-4, 300.0)
    probe = 38.5  # unlike any normalised value
    row_axis = "batch_size"
    row_inputs: ClassVar[tuple[str, ...]] = ("hidden_states",)

    hidden_size: int
    eps: float

    @property
    def row_elements(self) -> int:
        return self.hidden_size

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

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        return self._normal_inputs(case, device, dict.fromkeys(self.row_inputs, magnitude))

    def edges(self, case: Case) -> Sequence[Edge]:
        return of_rows(case, *self.row_inputs)

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        residual = traffic.definition.inputs.get("residual")
        # flashinfer's call also writes the residual, which the definition leaves out.
        return traffic.total() + (traffic.nbytes(residual) if residual and traffic.adapted else 0)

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
    overwrites = row_inputs = ("hidden_states", "residual")


@dataclass(frozen=True)
class GemmaRMSNorm(RMSNorm):
    kind = "gemma_rmsnorm"
    helpers = (rmsnorm,)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 2304, 1e-6), Case(2))]

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return gemma_rmsnorm, {"eps": self.eps}


@dataclass(frozen=True)
class GemmaFusedAddRMSNorm(GemmaRMSNorm):
    kind = "gemma_fused_add_rmsnorm"
    overwrites = row_inputs = ("hidden_states", "residual")


OPS = (RMSNorm, FusedAddRMSNorm, GemmaRMSNorm, GemmaFusedAddRMSNorm)
