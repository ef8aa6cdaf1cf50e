"""`TritonExperts.apply`: vLLM's expert layer unless aiter or another back end is chosen."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Call, Inputs, Reading, require
from fib_apply.adapters.experts import BLOCK_SHAPE, Experts, in_usual_order, reading
from fib_apply.adapters.layers import OUT
from fib_apply.adapters.vllm import batch_invariant
from fib_apply.ops.expert_layer import ACTIVATIONS
from fib_apply.ops.fused_experts import FusedExperts

PACKAGE = "vllm.model_executor.layers.fused_moe"


class TritonExperts(Experts):
    name = "vllm_triton_experts"
    target = f"{PACKAGE}.experts.triton_moe:TritonExperts.apply"
    ignored = ("global_num_experts", "workspace13", "workspace2", "expert_tokens_meta")
    writes, usual_flags, activations = ("output",), OUT, ACTIVATIONS
    quantised = padded_weights = True

    @staticmethod
    def read(
        self: Any,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        apply_router_weight_on_input: bool,
    ) -> Reading:
        require(
            type(self).__name__ == "TritonExperts", "a subclass emulates MXFP4 or other weights"
        )
        require(expert_map is None, "the experts are spread over ranks")
        require(not apply_router_weight_on_input, "the router's weights apply to the input")
        require(self._lora_context is None, "LoRA is on")
        require(not self.defer_finalize and self.post_gemm2_hook is None, "the sum is deferred")
        require(self.w1_bias is None and self.w2_bias is None, "the experts have biases")
        require(self.activation_config.clamp_limit is None, "the activation is clamped")
        blocks = self.block_shape == BLOCK_SHAPE and output.dtype == torch.bfloat16
        usual = blocks and a2_scale is None if self.quant_dtype else self.w1_scale is None
        require(usual, "the scales are not those of blocks in fp8")
        inputs = hidden_states, topk_ids, topk_weights, w1, w2
        scales = self.w1_scale, self.w2_scale, a1q_scale
        return reading(inputs, scales, output, output.dtype, activation.value)

    def describe(self, key: Any) -> Call:
        call = super().describe(key)
        require(not batch_invariant(), "VLLM_BATCH_INVARIANT is set")
        if getattr(call.op, "fp8_dtype", ""):
            rounded = sys.modules[self.module].is_deep_gemm_e8m0_used()
            require(not rounded, "scales are rounded to powers of two")
        return call

    def returned(self, out: Tensor) -> None:
        return None

    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        module, configs = map(importlib.import_module, (self.module, f"{PACKAGE}.config"))
        quantisation = configs.FUSED_MOE_UNQUANTIZED_CONFIG
        if op.fp8_dtype:
            scales = x["gate_up_scale"], x["down_scale"]
            quantisation = configs.fp8_w8a8_moe_quant_config(*scales, block_shape=BLOCK_SHAPE)
        # All that the layer reads of a FusedMoEConfig, which itself would need a server.
        unset = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")
        unset += ("activation_situ_beta", "activation_situ_linear_beta")  # type: ignore[assignment]
        layer = SimpleNamespace(**dict.fromkeys(unset), moe_parallel_config=None)
        room = x["topk_ids"].numel() * max(op.hidden_size, 2 * op.intermediate_size)
        scratch = [x["topk_ids"].new_empty(room, dtype=op.torch_dtype) for _ in range(2)]
        first = module.TritonExperts(layer, quantisation), out, *in_usual_order(x)
        options = module.MoEActivation(op.activation), -1, None, x.get("hidden_scale"), None
        return (*first, *options, *scratch, None, False), {}


ADAPTERS = (TritonExperts(),)
