"""`aiter.fused_moe.fused_moe`, whose shuffled weights are read as they lie."""

import importlib
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Arguments, Inputs, Reading, require
from fib_apply.adapters.experts import WEIGHTS, Experts, in_usual_order, reading
from fib_apply.ops.fused_experts import SHUFFLED, FusedExperts

BY_BLOCK = ("per_128x128", "per_1x128")  # two names for one thing


class FusedMoe(Experts):
    name = "aiter_fused_moe"
    target = "aiter.fused_moe:fused_moe"
    ignored = ("block_size_M", "moe_sorting_dispatch_policy", "swiglu_limit=0.0")
    layout = SHUFFLED

    @staticmethod
    def read(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weight: Tensor,
        topk_ids: Tensor,
        activation: Any,
        quant_type: Any,
        w1_scale: Tensor | None,
        w2_scale: Tensor | None,
        dtype: torch.dtype | None,
    ) -> Reading:
        require(quant_type.name != "per_1x32", "the weights are MXFP4, or MXFP8")
        usual = ("No",) if w1_scale is None else BY_BLOCK
        require(quant_type.name in usual, "the scales are not those of blocks in fp8")
        # Without the mark, some of aiter's kernels take them for shuffled and others do not.
        marked = getattr(w1, "is_shuffled", False) and getattr(w2, "is_shuffled", False)
        require(marked, "the weights are not marked as shuffled")
        inputs, dtype = (hidden_states, topk_ids, topk_weight, w1, w2), dtype or hidden_states.dtype
        return reading(inputs, (w1_scale, w2_scale), None, dtype, activation.name.lower())

    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        for name in WEIGHTS:
            x[name].is_shuffled = True
        kind = getattr(importlib.import_module(self.module).QuantType, BY_BLOCK[0])
        scales = {"w1_scale": x.get("gate_up_scale"), "w2_scale": x.get("down_scale")}
        return in_usual_order(x), {"quant_type": kind, **scales} if op.fp8_dtype else {}


ADAPTERS = (FusedMoe(),)
