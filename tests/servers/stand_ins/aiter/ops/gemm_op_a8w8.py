import torch
from aiter.registering import registered
from server_maths import block_product, shuffle
from torch import Tensor


def gemm_a8w8_CK(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16, splitK=None):
    product = XQ.float().double() @ WQ.float().double().T * x_scale.view(-1, 1) * w_scale.view(-1)
    return (product + (0 if bias is None else bias)).to(dtype)


@registered()
def gemm_a8w8(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, splitK: int | None = None,
) -> Tensor:  # fmt: skip
    return gemm_a8w8_CK(XQ, WQ, x_scale, w_scale, bias, dtype, splitK)


@registered()
def gemm_a8w8_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16, check: bool = False,
) -> Tensor:  # fmt: skip
    assert bias is None
    return _by_row(XQ, shuffle(WQ, undo=True), x_scale, w_scale, None, dtype)


@registered()
def gemm_a8w8_blockscale(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:  # fmt: skip
    weights = shuffle(WQ, undo=True) if isBpreshuffled else WQ
    return block_product(XQ, weights, x_scale, w_scale, dtype)


@registered()
def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    by_column = x_scale.as_strided(x_scale.shape, (1, len(XQ)))
    return block_product(XQ, shuffle(WQ, undo=True), by_column, w_scale, dtype)


def _by_row(*arguments, own=gemm_a8w8_CK):  # a default is not patched
    return own(*arguments)
