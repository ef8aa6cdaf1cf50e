"""Products in fp8 with Llama's and DeepSeek's sizes, against torch's and vLLM's functions."""

from collections.abc import Iterator
from pathlib import Path

from fib_apply import hardware
from fib_apply.ops import fp8
from fib_apply.ops.scaled_gemm import BLOCK, ROW, TENSOR, ScaledGemm
from fib_apply.ops.sizes import Case
from tests.benchmarks import server_kernels
from tests.benchmarks.suites import Shape

SIZES = ((6144, 4096), (28672, 4096), (7168, 2048), (2112, 7168))


def _shapes(scaling: str, function: str, batches=(1, 16, 64)) -> Iterator[Shape]:
    arch = hardware.identify(hardware.default_index()).arch
    for n, k in SIZES:
        op = fp8.native(ScaledGemm("bfloat16", n, k, scaling=scaling), arch)
        for rows in batches:
            name = f"{n}x{k} {rows}"
            yield Shape(f"fp8 by {scaling}", name, op, Case(rows), function=function)


def scaled_mm(_: Path) -> Iterator[Shape]:
    for scaling in (TENSOR, ROW):
        yield from _shapes(scaling, "scaled_mm")


def vllm_fp8(_: Path) -> Iterator[Shape]:
    """With VLLM_SOURCE, its kernel has its default configuration."""
    server_kernels.load_vllm_alone("model_executor.layers.quantization.utils.fp8_utils")
    return _shapes(BLOCK, "vllm_block_scaled_mm")


SUITES = (scaled_mm, vllm_fp8)
