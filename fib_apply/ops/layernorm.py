"""Layer normalisation of rows, with float32 gains and biases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, of_rows
from fib_apply.ops.rows import LARGEST_NORMAL, RowOp
from fib_apply.ops.sizes import Case
from fib_apply.ops.traffic import Traffic


def layernorm(
    hidden_states: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor, eps: float
) -> torch.Tensor:
    centred = hidden_states.float() - hidden_states.float().mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return (centred * scale * gamma + beta).to(hidden_states.dtype)


@dataclass(frozen=True)
class LayerNorm(RowOp):
    kind = "layernorm"
    op_type = "layernorm"
    bytes_moved = staticmethod(Traffic.total)
    magnitudes = (1.0, 1e-3, 2e-4, 300.0)  # the small scales make eps matter
    row_axis = "batch_size"

    hidden_size: int
    eps: float

    @property
    def row_elements(self) -> int:
        return self.hidden_size

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 768, 1e-6), Case(3)), (cls("bfloat16", 4099, 1e-5), Case(1))]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        inputs = self._normal_inputs(case, device, {"hidden_states": magnitude})
        inputs["hidden_states"] += magnitude  # off centre, or leaving the mean in would hardly show
        return inputs

    def edges(self, case: Case) -> Sequence[Edge]:
        return of_rows(case, "hidden_states")

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # Beta may cancel the scaled value, but not its error: some eight float32 units, mostly
        # from the two sums, of a product of two normal values.
        return super().tolerance(name, expected) + 2**-20 * LARGEST_NORMAL**2

    def _name(self) -> str:
        return f"layernorm_h{self.hidden_size}" + ("" if self.eps == 1e-6 else f"_eps{self.eps!r}")

    def _definition(self) -> dict[str, Any]:
        rows = tensor_of(self.dtype, "batch_size", "hidden_size")
        vector = tensor_of("float32", "hidden_size")
        return {
            "description": f"flashinfer's layernorm with eps {self.eps!r}.",
            "tags": ["fi_api:flashinfer.norm.layernorm"],
            "axes": axes_of("batch_size", hidden_size=self.hidden_size),
            "inputs": {"hidden_states": rows, "gamma": vector, "beta": vector},
            "outputs": {"output": rows},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return layernorm, {"eps": self.eps}


OPS = (LayerNorm,)
