import torch
from server_maths import block_product


def gemm_a8w8_blockscale(
    x, w, x_scale, w_scale, dtype=torch.bfloat16, y=None, config=None, skip_reduce=False,
    kernel_type="bandwidth_bound", backend=None,
):  # fmt: skip
    result = block_product(x, w, x_scale, w_scale, dtype)
    return result if y is None else y.copy_(result)
