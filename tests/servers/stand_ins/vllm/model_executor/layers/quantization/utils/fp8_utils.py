import torch
from server_maths import block_product


def w8a8_triton_block_scaled_mm(A, B, As, Bs, block_size, output_dtype=torch.float16):
    return block_product(A, B, As, Bs, output_dtype, block_size)
