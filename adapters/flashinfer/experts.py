"""`flashinfer.fused_moe.cutlass_fused_moe`, whose first weights hold up ahead of the gate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Inputs, Reading, require
from fib_apply.adapters.experts import Experts, reading
from fib_apply.adapters.layers import OUT
from fib_apply.ops.fused_experts import UP_FIRST, FusedExperts


class CutlassFusedMoe(Experts):
    name = "cutlass_fused_moe"
    target = "flashinfer.fused_moe:cutlass_fused_moe"
    # Only a bias depends on the rank.
    ignored = ("tp_size", "tp_rank", "tune_max_num_tokens", "enable_pdl", "workspace_buffer")
    ignored += ("swizzled_input_sf", "use_fused_finalize")  # type: ignore[assignment]
    writes, usual_flags, layout = ("output",), OUT, UP_FIRST
    returns_scratch = True

    @staticmethod
    def read(
        input: Tensor,
        token_selected_experts: Tensor,
        token_final_scales: Tensor,
        fc1_expert_weights: Tensor,
        fc2_expert_weights: Tensor,
        output_dtype: torch.dtype,
        quant_scales: Sequence[Tensor] | None,
        output: Tensor | None,
        use_deepseek_fp8_block_scale: bool,
    ) -> Reading:
        require(output is not None, "output was not given")
        scales, weights = quant_scales or (), (fc1_expert_weights, fc2_expert_weights)
        require(weights[1].is_floating_point(), "the weights are MXFP4, or integers")
        usual = bool(scales) == bool(use_deepseek_fp8_block_scale)
        require(usual, "the scales are not those of blocks in fp8")
        inputs = input, token_selected_experts, token_final_scales, *weights
        return reading(inputs, scales, output, output_dtype)

    def returned(self, out: Tensor) -> list[Tensor | None]:
        """flashinfer's other three are tensors that it has not written."""
        return [out, None, None, None]

    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        tensors = [*x.values()]
        options = {"output": out, "use_deepseek_fp8_block_scale": bool(op.fp8_dtype)}
        return (*tensors[:5], op.torch_dtype, tensors[5:]), options


ADAPTERS = (CutlassFusedMoe(),)
