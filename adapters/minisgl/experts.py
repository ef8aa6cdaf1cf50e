"""`fused_experts_impl`: mini-sglang's Triton expert layer, which works in place."""

from torch import Tensor

from fib_apply.adapters.base import Arguments, Inputs, Reading
from fib_apply.adapters.experts import Experts, in_usual_order, reading
from fib_apply.adapters.layers import IN_PLACE
from fib_apply.ops.base import Op
from fib_apply.ops.fused_experts import FusedExperts


class MiniSglangExperts(Experts):
    name = "minisgl_fused_experts"
    target = "minisgl.moe.fused:fused_experts_impl"
    writes, usual_flags, activations = ("hidden_states",), IN_PLACE, ("silu", "gelu")

    @staticmethod
    def read(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: str,
    ) -> Reading:
        x = hidden_states
        return reading((x, topk_ids, topk_weights, w1, w2), (), x, x.dtype, activation)

    def serves(self, op: Op) -> bool:
        return super().serves(op) and not getattr(op, "fp8_dtype", "")

    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        return in_usual_order(x), {"activation": op.activation}


ADAPTERS = (MiniSglangExperts(),)
