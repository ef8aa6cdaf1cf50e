"""Attention with sinks, as in gpt-oss: each head has one more score, which weighs no value.

A sink is neither scaled nor capped, and minus infinity is none. These ops return no LSE.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from fib_apply.ops.base import Op, tensor_of
from fib_apply.ops.edges import Edge, Values
from fib_apply.ops.gqa_decode import GqaDecode, gqa_paged_decode
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.prefill_reference import paged_prefill, ragged_prefill
from fib_apply.ops.sizes import Case

# A sink can leave weights and results so small that float16 has few digits for them, or that a GPU
# flushes them to zero.
UNDERFLOW = {"float16": 2.0**-21, "bfloat16": 2.0**-100}


def drained(
    q: torch.Tensor, sinks: torch.Tensor, output: torch.Tensor, lse: torch.Tensor
) -> torch.Tensor:
    kept = torch.sigmoid(lse * math.log(2) - sinks).masked_fill(lse == -math.inf, 0)
    return (output * kept[..., None]).to(q.dtype)


def decode_with_sinks(q: torch.Tensor, sinks: torch.Tensor, **rest: "Any") -> torch.Tensor:
    return drained(q, sinks, *gqa_paged_decode(q.float(), **rest))


def paged_with_sinks(q: torch.Tensor, sinks: torch.Tensor, **rest: "Any") -> torch.Tensor:
    return drained(q, sinks, *paged_prefill(q.float(), **rest))


def ragged_with_sinks(q: torch.Tensor, sinks: torch.Tensor, **rest: "Any") -> torch.Tensor:
    return drained(q, sinks, *ragged_prefill(q.float(), **rest))


class _WithSinks(Op):
    """Comes before the op without them, among a class's bases."""

    sinks: ClassVar[bool] = True
    num_qo_heads: int

    def __post_init__(self) -> None:
        self._plain.__post_init__()
        if getattr(self, "alibi", False) or getattr(self, "masked", False):
            raise ValueError("sinks go with neither ALiBi nor a custom mask")

    @property
    def _plain(self) -> Any:
        return super()

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        return []

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        inputs: dict[str, Any] = self._plain.inputs(case, device, magnitude)
        return inputs | {"sinks": inputs["sinks"] * 2 + 2}

    def edges(self, case: Case) -> Sequence[Edge]:
        def rivalling(values: Values) -> None:
            values["sinks"] += math.log(max(*case.lengths, 1)) - 2

        def extreme(values: Values) -> None:
            for head, sink in enumerate((-math.inf, 200.0, -200.0)):
                values["sinks"][head::4] = sink

        return [
            *self._plain.edges(case),
            Edge("with sinks that outweigh the longest request", case, rivalling),
            Edge("with sinks of minus infinity, and far from every score", case, extreme),
        ]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        usual: torch.Tensor = self._plain.tolerance(name, expected)
        return usual + UNDERFLOW[self.dtype]

    def _definition(self) -> dict[str, Any]:
        fields: dict[str, Any] = self._plain._definition()
        fields["description"] = "Attention in which each head's sink joins the softmax's sum."
        fields["tags"] = fields["tags"][:1]
        fields["inputs"]["sinks"] = tensor_of("float32", "num_qo_heads")
        del fields["outputs"]["lse"]
        return fields


@dataclasses.dataclass(frozen=True)
class SinkDecode(_WithSinks, GqaDecode):
    kind = "gqa_paged_decode_sinks"
    helpers = (*GqaDecode.helpers, gqa_paged_decode, drained)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 8, 1, 64, 16), Case(3, (601, 0, 5)))]

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return decode_with_sinks, self.variant


@dataclasses.dataclass(frozen=True)
class SinkPagedPrefill(_WithSinks, PagedPrefill):
    kind = "gqa_paged_prefill_sinks"
    helpers = (*PagedPrefill.helpers, paged_prefill, drained)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 8, 1, 64, 16), batch_of((3, 1030), (2, 2)))]

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return paged_with_sinks, self._arguments


@dataclasses.dataclass(frozen=True)
class SinkRaggedPrefill(_WithSinks, RaggedPrefill):
    kind = "gqa_ragged_prefill_sinks"
    helpers = (*RaggedPrefill.helpers, ragged_prefill, drained)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("float16", 6, 2, 64, window_left=15), batch_of((35, 70), (0, 0), (1, 1)))]

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return ragged_with_sinks, self._arguments


OPS = (SinkDecode, SinkPagedPrefill, SinkRaggedPrefill)
WITH_SINKS: dict[type[Op], Any] = dict(
    zip((GqaDecode, PagedPrefill, RaggedPrefill), OPS, strict=True)
)
