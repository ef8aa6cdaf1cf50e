"""The kernels of `expert_layer.py` for the servers' calls, with a search space that suits fp8."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.kernels.matmul import expert_layer
from fib_apply.ops import fp8
from fib_apply.ops.fused_experts import SHUFFLED, FusedExperts
from fib_apply.ops.scaled_gemm import BLOCK_SIZE

OPS = (FusedExperts,)


def supports(op: FusedExperts) -> bool:
    unit = BLOCK_SIZE if op.fp8_dtype else 16 if op.weights == SHUFFLED else 1
    return expert_layer.supports(op) and op.hidden_size % unit == op.intermediate_size % unit == 0


def refusal(op: FusedExperts, gpu: Gpu) -> str:
    return op.fp8_dtype and fp8.refusal(op.fp8_dtype, gpu.arch)


def launches(
    op: FusedExperts, config: Config, gpu: Gpu, tensors: Sequence[torch.Tensor]
) -> list[Launch]:
    """`tensors` are the kernels' leading parameters. The rows of the weights may be padded."""
    if op.fp8_dtype:
        # Whole blocks. An H100 reads 256 bytes of each row at a time about 4% faster than 128.
        config = {**config, "depth": BLOCK_SIZE, "few_depth": config.get("fp8_depth", BLOCK_SIZE)}
    largest = op.largest if op.fp8_dtype else None
    return expert_layer.launches(op, config, gpu, (*tensors,), op.weights, largest, op.factor)


def from_inputs(
    op: FusedExperts, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    given = [*map(fp8.as_stored, inputs.values())]
    tensors = (*expert_layer.with_scratch(op, *given[:5]), *given[5:])
    return launches(op, config, gpu, tensors), (tensors[5],)
