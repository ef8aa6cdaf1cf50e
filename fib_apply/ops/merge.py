"""Merges attention over disjoint sets of keys. A state is an output `v` and its base-2 LSE `s`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops.attention_edges import FINITE_EMPTY_LSE
from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import OUTLIERS, Edge, Values, padding
from fib_apply.ops.rows import LARGEST_NORMAL, RowOp
from fib_apply.ops.sizes import Case
from fib_apply.ops.traffic import Traffic


def merge_states(v: torch.Tensor, s: torch.Tensor) -> "tuple[torch.Tensor, torch.Tensor]":
    natural = s.double() * math.log(2)
    weights = natural.softmax(1).nan_to_num().float()  # states that are all empty give zeros
    merged = (v.float() * weights[..., None]).sum(1)
    return merged.to(v.dtype), (natural.logsumexp(1) / math.log(2)).float()


def merge_state(
    v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor
) -> "tuple[torch.Tensor, torch.Tensor]":
    return merge_states(torch.stack([v_a, v_b], 1), torch.stack([s_a, s_b], 1))


@dataclass(frozen=True)
class Merge(RowOp):
    op_type = "cascade"
    bytes_moved = staticmethod(Traffic.total)
    row_axis = "seq_len"
    # These scale the LSE. The large one overflows an unguarded exponential.
    magnitudes = (2.0, 0.1, 100.0)

    num_heads: int
    head_dim: int

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        return self._normal_inputs(case, device, dict.fromkeys(["s", "s_a", "s_b"], magnitude))

    def edges(self, case: Case) -> Sequence[Edge]:
        def empty(lse: float, which: slice) -> Callable[[Values], None]:
            def change(values: Values) -> None:
                for v, s in self._states(values)[which]:
                    v[:, ::2], s[:, ::2] = 0, lse

            return change

        def outliers(values: Values) -> None:
            for v, _ in self._states(values):
                v[::2, :, 1] = OUTLIERS[v.dtype]

        every = slice(None)
        return [
            Edge("with all states of a head empty", case, empty(-math.inf, every)),
            Edge("with all states but the last empty", case, empty(-math.inf, slice(-1))),
            Edge("with -5e4 for the LSE of empty states", case, empty(FINITE_EMPTY_LSE, every)),
            Edge("with an outlier in every other row", case, outliers),
            *padding(case, *self._definition()["inputs"]),
        ]

    def _states(self, values: Values) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Views of each state's `v` and `s`."""
        if "v" in values:
            return [*zip(values["v"].unbind(1), values["s"].unbind(1), strict=True)]
        return [(values["v_a"], values["s_a"]), (values["v_b"], values["s_b"])]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        if name == "s_merged":
            return 2**-20 * (1 + expected.abs())
        # Weights are good to some units in float32's last place, which shows where values cancel.
        return super().tolerance(name, expected) + 2**-20 * LARGEST_NORMAL

    def _specs(self, *leading: str) -> list[dict[str, Any]]:
        heads = ("seq_len", *leading, "num_heads")
        return [tensor_of(self.dtype, *heads, "head_dim"), tensor_of("float32", *heads)]

    def _name(self) -> str:
        return f"{self.kind}_h{self.num_heads}_d{self.head_dim}"

    def _fields(self, inputs: dict[str, Any], **axes: int) -> dict[str, Any]:
        return {
            "description": "Attention outputs, weighted by 2 to the power of their LSE.",
            "tags": [f"fi_api:flashinfer.cascade.{self.kind}"],
            "axes": axes_of("seq_len", **axes, num_heads=self.num_heads, head_dim=self.head_dim),
            "inputs": inputs,
            "outputs": dict(zip(("v_merged", "s_merged"), self._specs(), strict=True)),
        }


@dataclass(frozen=True)
class MergeState(Merge):
    kind = "merge_state"
    helpers = (merge_states,)
    names = ("v_a", "s_a", "v_b", "s_b")

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 6, 128), Case(3))]

    @property
    def row_elements(self) -> int:
        return 2 * self.num_heads * self.head_dim

    def _definition(self) -> dict[str, Any]:
        return self._fields(dict(zip(self.names, self._specs() * 2, strict=True)))

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return merge_state, {}


@dataclass(frozen=True)
class MergeStates(Merge):
    kind = "merge_states"

    num_states: int

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("float16", 3, 64, 11), Case(2))]

    @property
    def row_elements(self) -> int:
        return self.num_states * self.num_heads * self.head_dim

    def _name(self) -> str:
        return f"{super()._name()}_n{self.num_states}"

    def _definition(self) -> dict[str, Any]:
        v, s = self._specs("num_states")
        return self._fields({"v": v, "s": s}, num_states=self.num_states)

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return merge_states, {}


OPS = (MergeState, MergeStates)
