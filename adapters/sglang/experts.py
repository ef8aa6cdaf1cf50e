"""`fused_experts_impl`: SGLang's Triton expert layer, which works in place."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fib_apply.adapters.base import Arguments, Call, Inputs, Reading, require
from fib_apply.adapters.experts import BLOCK_SHAPE, Experts, in_usual_order, reading
from fib_apply.adapters.layers import IN_PLACE
from fib_apply.ops.expert_layer import ACTIVATIONS
from fib_apply.ops.fused_experts import FusedExperts

CONTEXT = "sglang.srt.runtime_context"


class SglangExperts(Experts):
    name = "sglang_fused_experts"
    target = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_experts_impl"
    ignored = ("filter_expert", "gate_up_interleaved")  # the second only counts with gemm1_alpha
    writes, usual_flags, activations = ("hidden_states",), IN_PLACE, ACTIVATIONS
    takes_factor = True

    @staticmethod
    def read(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        inplace: bool,
        activation: str,
        use_fp8_w8a8: bool,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        block_shape: Sequence[int] | None,
        routed_scaling_factor: float | None,
    ) -> Reading:
        require(inplace, "a new result may have to lie in memory that ranks share")
        usual = [*(block_shape or ())] == BLOCK_SHAPE and w1_scale is not None
        usual = usual if use_fp8_w8a8 else w1_scale is None and block_shape is None
        require(usual, "the scales are not those of blocks in fp8")
        x, factor = hidden_states, 1.0 if routed_scaling_factor is None else routed_scaling_factor
        inputs = x, topk_ids, topk_weights, w1, w2
        return reading(inputs, (w1_scale, w2_scale), x, x.dtype, activation, factor)

    def describe(self, key: Any) -> Call:
        call, settings = super().describe(key), sys.modules[CONTEXT].get_exec().deterministic
        require(not settings.enable_deterministic_inference, "deterministic inference is on")
        dropped = getattr(call.op, "factor", 1) != 1 and sys.modules[self.module]._use_aiter
        require(not dropped, "with aiter, SGLang leaves out routed_scaling_factor")
        return call

    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        context = importlib.import_module(CONTEXT).get_context()
        if not context.is_config_namespace_published("exec"):  # there is no server here
            context.override_server_args().install()
        options = {"inplace": True, "activation": op.activation, "routed_scaling_factor": op.factor}
        if op.fp8_dtype:
            options |= {"use_fp8_w8a8": True, "block_shape": BLOCK_SHAPE}
            options |= {"w1_scale": x["gate_up_scale"], "w2_scale": x["down_scale"]}
        return in_usual_order(x), options


ADAPTERS = (SglangExperts(),)
