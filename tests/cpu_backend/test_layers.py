import pytest
import torch


@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("width", [64, 32], ids=["whole_head", "half_head"])
def test_rope_turns_each_pair_by_its_angle(flashinfer, assert_rounded_once, is_neox, width):
    angles = torch.rand(10, width // 2, dtype=torch.float64) * 6
    cache = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    positions = torch.tensor([7, 0, 3])
    fused = torch.randn(3, 4 * 64).bfloat16()
    q, k, _ = fused.split([128, 64, 64], dim=1)

    exact = fused.double().view(3, 4, 64)
    for pair in range(width // 2):
        a, b = (pair, pair + width // 2) if is_neox else (2 * pair, 2 * pair + 1)
        turn = torch.exp(1j * angles[positions, pair, None])
        turned = torch.complex(exact[:, :3, a], exact[:, :3, b]) * turn
        exact[:, :3, a], exact[:, :3, b] = turned.real, turned.imag
    exact = exact.flatten(1)

    rotated = flashinfer.apply_rope_with_cos_sin_cache(positions, q, k, 64, cache, is_neox)
    assert_rounded_once(torch.cat(rotated, dim=1), exact[:, :192])
    flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 64, cache, is_neox)
    assert_rounded_once(fused, exact)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_append_writes_its_slots_and_no_others(flashinfer, layout):
    entries = torch.randn(3, 2, 2, 64).half()
    expected = torch.zeros(5, 2, 4, 2, 64).half()
    expected[3, :, 3], expected[0, :, 0], expected[4, :, 1] = entries
    if layout == "HND":
        expected = expected.transpose(2, 3).contiguous()
    cache = torch.zeros_like(expected)
    requests, positions = torch.tensor([0, 0, 1]), torch.tensor([3, 4, 1])
    table = torch.tensor([3, 0, 4]), torch.tensor([0, 2, 3]), torch.tensor([1, 2])

    flashinfer.append_paged_kv_cache(*entries.unbind(1), requests, positions, cache, *table, layout)
    assert torch.equal(cache, expected)
    with pytest.raises(RuntimeError, match="dtype"):
        flashinfer.append_paged_kv_cache(
            *entries.bfloat16().unbind(1), requests, positions, cache, *table, layout
        )


def test_silu_and_mul(flashinfer, assert_rounded_once):
    x = torch.randn(2, 3, 64).bfloat16()
    gate, up = x[..., :32].double(), x[..., 32:].double()
    assert_rounded_once(flashinfer.silu_and_mul(x), gate / (1 + (-gate).exp()) * up)
    with pytest.raises(RuntimeError, match="contiguous"):
        flashinfer.silu_and_mul(x[..., :32])
