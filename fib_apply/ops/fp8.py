"""Caches and weights in fp8. An op's `kv_dtype` names the kind, and is empty for a cache like q.

FlashInfer-Trace has no name for e4m3fnuz, which is gfx942's kind, and flashinfer-bench would refuse
a whole dataset for one. So definitions, their references and solutions get its bits as int8.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

E4M3FN, E4M3FNUZ = "float8_e4m3fn", "float8_e4m3fnuz"
PERIOD = 4_194_301  # of test weights, a prime


def declared(dtype: str, kv_dtype: str) -> str:
    """The cache's dtype in a definition."""
    return "int8" if kv_dtype == E4M3FNUZ else kv_dtype or dtype


def stored(name: str) -> torch.dtype:
    """What a dtype in a definition stands for."""
    dtype: torch.dtype = getattr(torch, E4M3FNUZ if name == "int8" else name)
    return dtype


def suffix(kv_dtype: str) -> str:
    return kv_dtype.removeprefix("float8")


def as_declared(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.int8) if cache.dtype == torch.float8_e4m3fnuz else cache


def as_stored(cache: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.float8_e4m3fnuz) if cache.dtype == torch.int8 else cache


def normal(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, scale: float = 1.0
) -> torch.Tensor:
    """Random values of any floating `dtype`, as a definition declares them."""
    drawn = torch.empty(shape, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device=device)
    return as_declared(drawn.normal_(std=scale).to(dtype))


def normal_weights(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, scale: float = 1.0
) -> torch.Tensor:
    """The same, but repeating: drawing a model's weights would take long, and twice their room."""
    count = math.prod(shape)
    drawn = normal((min(count, PERIOD),), dtype, device, scale)
    return drawn.repeat(-(-count // PERIOD))[:count].view(shape)


def scales(shape: tuple[int, ...], usual: float, device: torch.device) -> torch.Tensor:
    """Unlike enough that taking a neighbour's shows."""
    return torch.empty(shape, device=device).uniform_(usual / 2, usual * 3 / 2)


def native(op: Any, arch: str) -> Any:
    """`op`, with any weights in the kind of fp8 that this architecture's models have."""
    foreign = hasattr(op, "fp8_dtype") and op.fp8_dtype and arch == "gfx942"
    return dataclasses.replace(op, fp8_dtype=E4M3FNUZ) if foreign else op


def refusal(dtype: str, arch: str) -> str:
    """Why Triton would not multiply in this kind of fp8 there."""
    if not arch.startswith("sm"):
        return ""
    return "" if dtype == E4M3FN and int(arch[2:]) >= 89 else f"this GPU has no {dtype}"
