"""The expert layer as servers call it: with 32-bit ids, and with their layouts of the weights.

In fp8, weights have a scale for each block of 128 x 128. What they multiply is rounded to fp8 too,
with a scale for each 128 elements of a row: the input, unless it comes so, and the activations.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fib_apply.ops import fp8
from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, of_rows
from fib_apply.ops.expert_layer import ExpertLayer
from fib_apply.ops.scaled_gemm import BLOCK_SIZE, dequantised, unshuffled
from fib_apply.ops.sizes import Case


def through_fp8(x: torch.Tensor, kind: str, largest: float) -> torch.Tensor:
    """The greatest of each 128 elements is scaled to `largest`."""
    blocks = x.float().view(len(x), -1, 128)
    scale = blocks.abs().amax(2).clamp(min=1e-10) / largest
    values = (blocks / scale[:, :, None]).clamp(-largest, largest).to(getattr(torch, kind))
    return dequantised(values.flatten(1), scale, (1, 128))


def fused_experts(
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    gate_up_weights: torch.Tensor,
    down_weights: torch.Tensor,
    dtype: str,
    activation: str,
    layout: str,
    factor: float,
    rounding: "tuple[str, float] | None",
    gate_up_scale: "torch.Tensor | None" = None,
    down_scale: "torch.Tensor | None" = None,
    hidden_scale: "torch.Tensor | None" = None,
) -> torch.Tensor:
    def matrix(weights: torch.Tensor, scale: "torch.Tensor | None", expert: int) -> torch.Tensor:
        one = unshuffled(weights[expert]) if layout == "shuffled" else weights[expert]
        return (one.double() if scale is None else dequantised(one, scale[expert], (128, 128))).T

    def operand(x: torch.Tensor) -> torch.Tensor:
        return through_fp8(x, *rounding) if rounding else x.double()

    narrow = getattr(torch, dtype)
    if hidden_scale is None:
        x = operand(hidden_states)
    else:
        x = dequantised(hidden_states, hidden_scale, (1, 128))
    results = x.new_zeros(*topk_ids.shape, x.shape[1], dtype=narrow)
    for expert in torch.unique(topk_ids).tolist():
        if 0 <= expert < len(down_weights):
            tokens, choices = torch.where(topk_ids == expert)
            halves = (x[tokens] @ matrix(gate_up_weights, gate_up_scale, expert)).chunk(2, -1)
            gate, up = halves[::-1] if layout == "up_first" else halves
            if activation == "silu":
                gate = torch.nn.functional.silu(gate)
            else:
                approximate = "tanh" if activation == "gelu_tanh" else "none"
                gate = torch.nn.functional.gelu(gate, approximate=approximate)
            inner = operand((gate * up).to(narrow))
            results[tokens, choices] = (inner @ matrix(down_weights, down_scale, expert)).to(narrow)
    return ((results.float() * topk_weights[:, :, None]).sum(1) * factor).to(narrow)


def _noise(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each row's error, as a share of its norm."""
    error, size = (
        x.norm(dim=-1, keepdim=True) for x in (got.double() - expected.double(), expected.double())
    )
    return torch.where(error == 0, 0, error / size)


PLAIN, SHUFFLED, UP_FIRST = "", "shuffled", "up_first"
FP8_STEP = torch.finfo(torch.float8_e4m3fn).eps


@dataclasses.dataclass(frozen=True)
class FusedExperts(ExpertLayer):
    kind = "fused_experts"
    helpers = (dequantised, unshuffled, through_fp8)

    weights: str = PLAIN  # their layout
    fp8_dtype: str = ""
    quantised: bool = False  # whether the input comes in fp8
    factor: float = 1.0  # of the sum

    @property
    def largest(self) -> float:
        """In fp8. vLLM and SGLang leave out the top of e4m3fnuz, where aiter takes all of it."""
        if self.fp8_dtype == fp8.E4M3FNUZ:
            return 240.0 if self.weights == SHUFFLED else 224.0
        return 448.0

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        crowded = torch.tensor([[0, 0], [-1, 1], *[[0, 0]] * 8])  # more than a tile for expert 0
        return [
            (cls("bfloat16", 2, 2, 256, 128, fp8_dtype=fp8.E4M3FN, quantised=True), Case(1)),
            (
                cls("bfloat16", 2, 2, 128, 128, "silu", SHUFFLED, fp8.E4M3FN),
                Case(10, pages=crowded),
            ),
            (cls("float16", 3, 2, 64, 32, "silu", UP_FIRST), Case(2)),
            (cls("bfloat16", 3, 2, 64, 32, "silu", SHUFFLED), Case(1)),
            (cls("bfloat16", 2, 1, 32, 16, "gelu", factor=2.5), Case(5)),
            (cls("bfloat16", 3, 2, 64, 64), Case(3)),
        ]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        if not self.fp8_dtype:
            return super().inputs(case, device, magnitude)
        shapes, kind = self.shapes(case.rows), getattr(torch, self.fp8_dtype)
        x = torch.randn(shapes["hidden_states"], device=device)
        inputs = {
            "hidden_states": (x * magnitude).to(self.torch_dtype),
            "topk_ids": self.index_tensors(case)["topk_ids"].to(device),
            "topk_weights": torch.randn(case.rows, self.top_k, device=device).softmax(-1),
        }
        for name in ("gate_up_weights", "down_weights"):
            inputs[name] = fp8.normal_weights(shapes[name], kind, device)
        for name, terms in ("gate_up_scale", x.shape[1]), ("down_scale", self.intermediate_size):
            inputs[name] = fp8.scales(shapes[name], terms**-0.5, device)
        if self.quantised:
            inputs["hidden_states"] = fp8.as_declared(x.to(kind))
            inputs["hidden_scale"] = fp8.scales(shapes["hidden_scale"], magnitude, device)
        return inputs

    def edges(self, case: Case) -> Sequence[Edge]:
        rows = of_rows(case, "hidden_scale", outlier=32.0) if self.quantised else []
        return [*rows, *super().edges(case)[len(rows) :]]

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        return {"topk_ids": super().index_tensors(case)["topk_ids"].int()}

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        if not self.fp8_dtype:
            return super().tolerance(name, expected)
        # Hosts round to 16 bits in different places, so some activations fall to the other side in
        # fp8. One such step, of the largest of them, moves a result by eps of about itself.
        typical = expected.square().mean(-1, keepdim=True).sqrt()
        return FP8_STEP * (expected.abs() + typical)

    def mismatches(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Such a step in fp8 moves a whole row.

        So an error beyond 16 bits' rounding must also be spread as evenly, and be small in all.
        """
        wrong = super().mismatches(name, got, expected)
        if not self.fp8_dtype:
            return wrong
        error = (got.float() - expected.float()).reshape(-1, BLOCK_SIZE)
        even = error.abs() <= 7 * error.square().mean(-1, keepdim=True).sqrt()
        # Hosts that round gate and up to 16 bits are 1.6% off the reference, from that cause alone.
        noise, activations = _noise(got, expected), len(got) * self.intermediate_size
        small = noise.square().mean().sqrt() <= FP8_STEP / 6 + activations**-0.5
        unexplained = ~(even.view_as(wrong) & (noise <= self._most_noise) & small)
        in_16_bits = dataclasses.replace(self, fp8_dtype="")
        wrong |= unexplained & in_16_bits.mismatches(name, got, expected)
        return wrong

    def disagrees(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """A model's weights may have outliers, which spread an error unevenly."""
        if not self.fp8_dtype:
            return super().disagrees(name, got, expected)
        known = [x.masked_fill(expected.isnan(), 0) for x in (got, expected)]
        too_far = super().mismatches(name, *known).any()
        return bool(too_far or not (_noise(*known) <= self._most_noise).all())

    @property
    def _most_noise(self) -> float:
        """Of a row. The fewer its activations, the more one of them counts."""
        return FP8_STEP * (1 / 4 + 4 / math.sqrt(self.intermediate_size))

    def _name(self) -> str:
        parts = (self.weights, fp8.suffix(self.fp8_dtype)[1:], "quantised" * self.quantised)
        factor = f"x{self.factor}" * (self.factor != 1)
        return "_".join(filter(None, (super()._name(), *parts, factor)))

    def _definition(self) -> dict[str, Any]:
        fields = super()._definition()
        inputs, values = fields["inputs"], fp8.declared(self.dtype, self.fp8_dtype)
        inputs["topk_ids"]["dtype"] = "int32"
        inputs["gate_up_weights"]["dtype"] = inputs["down_weights"]["dtype"] = values
        if self.fp8_dtype:
            hidden, inner = self.hidden_size // BLOCK_SIZE, self.intermediate_size // BLOCK_SIZE
            blocks = {"hidden_blocks": hidden, "inner_blocks": inner, "gate_up_blocks": 2 * inner}
            fields["axes"] |= axes_of(**blocks)
            each = "float32", "num_experts"
            inputs["gate_up_scale"] = tensor_of(*each, "gate_up_blocks", "hidden_blocks")
            inputs["down_scale"] = tensor_of(*each, "hidden_blocks", "inner_blocks")
        if self.quantised:
            inputs["hidden_states"] = tensor_of(values, "num_tokens", "hidden_size")
            inputs["hidden_scale"] = tensor_of("float32", "num_tokens", "hidden_blocks")
        summary = "The weighted sum of each token's gated experts. An id of no expert adds nothing."
        return fields | {"description": summary}

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        rounding = (self.fp8_dtype, self.largest) if self.fp8_dtype else None
        maths = {"activation": self.activation, "layout": self.weights, "factor": self.factor}
        return fused_experts, {"dtype": self.dtype, **maths, "rounding": rounding}


OPS = (FusedExperts,)
