"""Checks of tensors shaped [tokens, heads, head_dim], which are often views of a fused QKV."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fib_apply.adapters.base import Call, require, require_like
from fib_apply.hardware import ALIGNMENT

HEAD_DIMS = (64, 128, 256, 512)  # those that every flashinfer is compiled for
INDEX_DTYPES = (torch.int32, torch.int64)


def require_head_dim(head_dim: int) -> None:
    require(head_dim in HEAD_DIMS, "the head size is not 64, 128, 256 or 512")


def require_aligned(
    tensor: Tensor, name: str, shape: Sequence[int], dtype: torch.dtype, device: int
) -> None:
    """`require_like`, with whole vectors between its tokens and its heads."""
    require_like(tensor, name, shape, dtype, device)
    aligned = not any(step * tensor.itemsize % ALIGNMENT for step in tensor.stride()[:-1])
    require(aligned, f"{name} is unaligned")


def check_heads(call: Call, tensor: Tensor, name: str, heads: int, head_dim: int) -> None:
    tokens = call.size.rows
    require_like(tensor, name, (tokens, heads, head_dim), call.op.torch_dtype, call.device)
    extent = head_dim
    for size, step in ((heads, tensor.stride(1)), (tokens, tensor.stride(0))):
        if size > 1:
            require(step >= extent, f"{name} is not laid out token by token")
            require(not step % 8, f"{name} is unaligned")
            extent += (size - 1) * step


def check_indices(
    call: Call, tensor: Tensor, name: str, length: int, dtypes: Sequence[torch.dtype]
) -> None:
    dtype = tensor.dtype if tensor.dtype in dtypes else dtypes[0]
    require_like(tensor, name, (length,), dtype, call.device)
