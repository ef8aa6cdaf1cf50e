"""A dropless mixture-of-experts layer, whose routing is an input.

A case's lengths say among how many experts each token chooses: all of them, or a favoured few.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fib_apply.ops import sizes
from fib_apply.ops.base import SMALL_ROWS, Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, Values, make_stale, of_rows
from fib_apply.ops.rows import MOST_ELEMENTS
from fib_apply.ops.sizes import Case, Size

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def expert_layer(
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up_weights: torch.Tensor,
    down_weights: torch.Tensor,
    activation: str,
) -> torch.Tensor:
    dtype = hidden_states.dtype
    results = hidden_states.new_zeros(*topk_ids.shape, hidden_states.shape[1])
    for expert in torch.unique(topk_ids).tolist():
        if 0 <= expert < len(down_weights):
            tokens, choices = torch.where(topk_ids == expert)
            projected = hidden_states[tokens].float() @ gate_up_weights[expert].float().T
            gate, up = projected.chunk(2, -1)
            if activation == "silu":
                gate = torch.nn.functional.silu(gate)
            else:
                approximate = "tanh" if activation == "gelu_tanh" else "none"
                gate = torch.nn.functional.gelu(gate, approximate=approximate)
            inner = (gate * up).to(dtype).float()
            results[tokens, choices] = (inner @ down_weights[expert].float().T).to(dtype)
    return (results.float() * topk_weights[:, :, None]).sum(1).to(dtype)


@dataclasses.dataclass(frozen=True)
class ExpertLayer(Op):
    kind = "expert_layer"
    op_type = "moe"
    magnitudes = (1.0, 4.0)  # these scale the gate and its partner

    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    activation: str = "silu"

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation must be one of {ACTIVATIONS}: {self.activation!r}")

    @property
    def weight_elements(self) -> int:
        return 3 * self.num_experts * self.hidden_size * self.intermediate_size

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        # Expert 0 gets more than a tile, a token names one twice, and some choices name none.
        crowded = torch.tensor([[0, 0, 2], [-1, 0, 3], *[[0, 0, 0]] * 5])
        return [
            (cls("bfloat16", 4, 2, 128, 64), Case(2)),
            (cls("float16", 3, 3, 72, 40, "gelu"), Case(7, pages=crowded)),
            (cls("bfloat16", 2, 1, 32, 16, "gelu_tanh"), Case(1)),
        ]

    def size(self, case: Case) -> Size:
        return Size(case.rows)

    def axes(self, case: Case) -> dict[str, int]:
        return {"num_tokens": case.rows}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        return Case(axes["num_tokens"], pages=stored.get("topk_ids"))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        ceiling = SMALL_ROWS if small else MOST_ELEMENTS // (self.top_k * self.hidden_size)
        batches = sizes.rungs_around((size.rows for size in traced), 10, ceiling)
        alike = [Case(rows, (self.top_k,) * rows) for rows in batches if rows > 1]
        return [*map(Case, batches), *alike]

    def between(self, case: Case) -> Case:
        rows = case.rows * 3 // 4 | 1
        among = (self.top_k if token % 2 else self.num_experts for token in range(rows))
        return Case(rows, tuple(among), layout=case.layout)

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        scales = {
            "hidden_states": magnitude,
            "gate_up_weights": self.hidden_size**-0.5,
            "down_weights": self.intermediate_size**-0.5,
        }
        shares = torch.randn(case.rows, self.top_k, device=device).softmax(-1)
        return self._normal_inputs(case, device, scales, topk_weights=shares)

    def edges(self, case: Case) -> Sequence[Edge]:
        def odd_ids(values: Values) -> None:
            ids = values["topk_ids"]
            ids[::3, 0] = -1
            ids[1::3] = self.num_experts - 1  # as a router gives for a row of NaN
            ids[2::3, -1] = self.num_experts

        def stale(values: Values) -> None:
            values["topk_ids"][:] = self.num_experts - 1
            for name in ("gate_up_weights", "down_weights"):
                make_stale(values[name], slice(-1))

        # The gate is multiplied by its partner, and that must fit the dtype.
        outlier = 32.0 if self.dtype == "float16" else 0
        return [
            *of_rows(case, "hidden_states", outlier=outlier),
            Edge("with repeated ids, and ids that name no expert", case, odd_ids),
            Edge("with one busy expert, and NaN in the others' weights", case, stale),
        ]

    def rotations(self, inputs: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        """The same routing, to experts that none of the others uses."""
        ids, experts = inputs["topk_ids"], range(self.num_experts)
        used = {*ids.flatten().tolist()}
        order = torch.tensor(sorted(experts, key=lambda each: each not in used), device=ids.device)
        step = max(len(used.intersection(experts)), 1)
        real, places = (ids >= 0) & (ids < len(order)), order.argsort()[ids % len(order)]
        return [
            {**inputs, "topk_ids": torch.where(real, order.roll(-shift)[places].to(ids), ids)}
            for shift in range(step, len(order) - step + 1, step)
        ]

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        if case.pages is not None:
            return {"topk_ids": case.pages.long()}
        among = torch.tensor(case.lengths or (self.num_experts,) * case.rows)
        every = torch.arange(max(self.num_experts, self.top_k))  # other ranks may hold the rest
        scores = torch.rand(case.rows, len(every)) - (every >= among[:, None]).float()
        return {"topk_ids": scores.topk(self.top_k).indices}

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # Each expert's result is rounded before the sum. One that rounds the other way is off by
        # eps of itself, however small the sum is: up to 4 times a typical element of the row.
        typical = expected.square().mean(-1, keepdim=True).sqrt()
        return torch.finfo(self.torch_dtype).eps * (2 * expected.abs() + 4 * typical)

    def _name(self) -> str:
        return (
            f"{self.kind}_e{self.num_experts}_top{self.top_k}"
            f"_h{self.hidden_size}_i{self.intermediate_size}"
            + ("" if self.activation == "silu" else f"_{self.activation}")
        )

    def _definition(self) -> dict[str, Any]:
        rows = tensor_of(self.dtype, "num_tokens", "hidden_size")
        return {
            "description": (
                "The weighted sum of each token's gated experts. The gate is the first half of "
                "gate_up_weights. An id that names no expert adds nothing."
            ),
            "axes": axes_of(
                "num_tokens",
                num_experts=self.num_experts,
                top_k=self.top_k,
                hidden_size=self.hidden_size,
                intermediate_size=self.intermediate_size,
                gate_up_size=2 * self.intermediate_size,
            ),
            "inputs": {
                "hidden_states": rows,
                "topk_ids": tensor_of("int64", "num_tokens", "top_k"),
                "topk_weights": tensor_of("float32", "num_tokens", "top_k"),
                "gate_up_weights": tensor_of(
                    self.dtype, "num_experts", "gate_up_size", "hidden_size"
                ),
                "down_weights": tensor_of(
                    self.dtype, "num_experts", "hidden_size", "intermediate_size"
                ),
            },
            "outputs": {"output": rows},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return expert_layer, {"activation": self.activation}


OPS = (ExpertLayer,)
