"""Products in fp8 against float64. Without ROCm, vLLM's and aiter's functions are stand-ins."""

import sys
from types import SimpleNamespace

import pytest
import torch
from server_maths import scaled, shuffle
from torch.utils.flop_counter import FlopCounterMode

from fib_apply.adapters.base import adapters
from tests.adapters.shared import expecting
from tests.servers.calls import function
from tests.substitution import DEVICE, assert_declined, normal, substituting

FP8 = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
BF16, M, N, K = torch.bfloat16, 3, 144, 384
BLOCKS = {"tensor": ((M, K), (N, K)), "row": ((1, K), (1, K)), "block": ((1, 128), (128, 128))}

pytestmark = pytest.mark.skipif("scaled_mm" not in adapters(), reason="this torch is too old")


@pytest.fixture(autouse=True)
def _allowed(flashinfer, monkeypatch):
    from fib_apply.patching import linear

    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    linear.patch()


def operands(scaling):
    scales = [
        torch.rand(-(-rows // height), K // width, device=DEVICE) + 0.5
        for rows, (height, width) in zip((M, N), BLOCKS[scaling], strict=True)
    ]
    return normal(M, K).to(FP8), normal(N, K).to(FP8), *scales


def by_torch(a, b, s, t, dtype=BF16, **options):
    return torch._scaled_mm(a, b.T, s, t.T, out_dtype=dtype, **options)


def by_flashinfer(a, b, s, t, **options):
    return function("bmm_fp8")(a[None], b.T[None], s[0, 0], t[0, 0], BF16, **options)[0]


def by_vllm(a, b, s, t, block=(128, 128)):
    return function("vllm_block_scaled_mm")(a, b, s, t, [*block], BF16)


def by_aiter(name, *arguments, **options):
    function("aiter_gemm_a8w8")
    return getattr(sys.modules["aiter"], f"gemm_a8w8{name}")(*arguments, **options)


def padded(b):
    return b.new_empty(N, K + 256)[:, :K].copy_(b)


def by_column(scales):
    return scales.T.contiguous().T


def new(*shape):
    return normal(*shape, M, N)


CALLS = {
    "torch": ("tensor", by_torch),
    "torch, out": ("tensor", lambda *x: (by_torch(*x, out=(out := new())), out)[1]),
    "torch, padded": ("tensor", lambda a, b, s, t: by_torch(a, padded(b), s.view(1), t)),
    "torch, by row": ("row", by_torch),
    "flashinfer": ("tensor", by_flashinfer),
    "flashinfer, out": ("tensor", lambda *x: (by_flashinfer(*x, out=(out := new(1))), out[0])[1]),
    "vllm": ("block", lambda a, b, s, t: by_vllm(a, padded(b), by_column(s), t)),
    "aiter": ("row", lambda a, b, s, t: by_aiter("", a, b, s, t.view(1, N))),
    "aiter, shuffled": ("row", lambda a, b, s, t: by_aiter("_bpreshuffle", a, shuffle(b), s, t)),
    "aiter, by block": ("block", lambda *x: by_aiter("_blockscale", *x)),
    "aiter, shuffled blocks": (
        "block",
        lambda a, b, s, t: by_aiter("_blockscale_bpreshuffle", a, shuffle(b), by_column(s), t),
    ),
    "aiter, scales by column whatever their strides": (
        "block",
        lambda a, b, s, t: by_aiter(
            "_blockscale_bpreshuffle", a, shuffle(b), s.T.contiguous().view(s.shape), t
        ),
    ),
    "aiter's Triton": ("block", lambda *x: function("aiter_triton_gemm_a8w8_blockscale")(*x)),
}


def assert_exact(got, scaling, a, b, s, t, bias=0):
    """But for one rounding, and Hopper's 14 bits within each 128 terms."""
    exact = scaled(a, s, *BLOCKS[scaling][0]) @ scaled(b, t, *BLOCKS[scaling][1]).T + bias
    slack = exact.std().item() * (1e-5 if DEVICE == "cpu" else 1e-3)
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=slack)


@pytest.mark.parametrize("name", CALLS)
def test_a_product(name):
    scaling, call = CALLS[name]
    given = operands(scaling)
    with expecting(hits=1):
        got = call(*given)
    assert got.dtype == BF16
    assert_exact(got, scaling, *given)


def test_a_bias_in_float16():
    (a, b, s, t), bias = operands("tensor"), normal(N, dtype=torch.float16)
    with expecting(hits=2):
        for _ in range(2):
            got = torch._scaled_mm(a, b.T, s, t, bias, out_dtype=bias.dtype, use_fast_accum=True)
            assert_exact(got, "tensor", a, b, s, t, bias)


def test_modes_and_meta_tensors_meet_torchs_own_function():
    before, given = torch._scaled_mm, operands("tensor")
    with substituting() as tally:
        assert torch._scaled_mm is before
        assert by_torch(*(each.to("meta") for each in given)).shape == (M, N)
        with FlopCounterMode(display=False) as counter:
            by_torch(*given)
    by_torch(*given)
    assert counter.get_total_flops() == 2 * M * N * K
    assert tally.hits + sum(tally.declined.values()) == 1


DECLINED = {
    "the dtype is neither bfloat16 nor float16": ("tensor", lambda *x: by_torch(*x, torch.float32)),
    "scale_result was given": ("tensor", lambda *x: by_torch(*x, scale_result=x[2])),
    "B is not contiguous": ("tensor", lambda a, b, *x: by_torch(a, b.T.contiguous().T, *x)),
    "A_scale has an unexpected shape": ("row", lambda a, b, s, t: by_torch(a, b, s[:1], t)),
    "the values are int8, and not fp8 e4m3": (
        "row",
        lambda a, b, *x: by_aiter("_CK", a.view(torch.int8), b.view(torch.int8), *x),
    ),
    "the batch is not of one product": (
        "tensor",
        lambda a, b, s, t: function("bmm_fp8")(a.repeat(2, 1, 1), b.repeat(2, 1, 1).mT, s, t, BF16),
    ),
    "the blocks are not 128 by 128": ("block", lambda *x: by_vllm(*x, (72, 128))),
    "isBpreshuffled was given": ("block", lambda *x: by_aiter("_blockscale", *x, BF16, True)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_is_declined(reason):
    scaling, call = DECLINED[reason]
    assert_declined(lambda: call(*operands(scaling)), reason)


def test_vllm_stays_batch_invariant_if_asked(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))
    assert_declined(lambda: by_vllm(*operands("block")), "VLLM_BATCH_INVARIANT is set")
