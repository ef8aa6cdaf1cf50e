"""Pins the repair of Triton's interpreter, which rests on private names."""

import pytest
import torch
import triton
import triton.language as tl

# Each test decorates its kernel itself, once the back end is installed.


def cast(source, target):
    offsets = tl.arange(0, 256)
    tl.store(target + offsets, tl.load(source + offsets).to(target.dtype.element_ty))


def arithmetic(left, right, out, less):
    offsets = tl.arange(0, 256)
    a, b = tl.load(left + offsets), tl.load(right + offsets)
    tl.store(out + offsets, a * b + tl.full([256], 0.3, tl.bfloat16))
    tl.store(less + offsets, a < b)


def product(left, right, out):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out + offsets, tl.dot(tl.load(left + offsets), tl.load(right + offsets)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_casts_round_to_nearest_even_and_fp8_saturates(dtype):
    source = torch.cat([torch.randn(252), torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1e3, -1e3])])
    narrow, back = torch.empty(256, dtype=dtype), torch.empty(256)
    triton.jit(cast)[(1,)](source, narrow)
    triton.jit(cast)[(1,)](narrow, back)
    largest = torch.finfo(dtype).max
    assert torch.equal(back, source.clamp(-largest, largest).to(dtype).float())


def test_bf16_arithmetic():
    a, b, out = torch.randn(3, 256).bfloat16()
    less = torch.empty(256, dtype=torch.bool)
    triton.jit(arithmetic)[(1,)](a, b, out, less)
    assert torch.equal(out, a * b + torch.full_like(a, 0.3))
    assert torch.equal(less, a < b)


def test_bf16_dot():
    a, b = torch.randn(2, 16, 16).bfloat16()
    out = torch.empty(16, 16)
    triton.jit(product)[(1,)](a, b, out)
    torch.testing.assert_close(out, (a.double() @ b.double()).float())
