"""Pieces of a decoder layer whose calls can be fused, and their results in float64."""

import torch

from tests.substitution import normal

EPS = 1e-6


def layer(rows, hidden=512, half=64, heads=(4, 2), dim=64):
    """Tensors by name. Each chain below overwrites some, and returns all that its calls wrote."""
    angles = normal(32, dim // 2, dtype=torch.float32)
    return {
        "x": normal(rows, hidden),
        "residual": normal(rows, hidden),
        "gain": normal(hidden),
        "up": normal(2 * half, hidden, scale=hidden**-0.5),
        "bias": normal(2 * half),
        "qkv": normal(rows, heads[0] + 2 * heads[1], dim),
        "head_gains": normal(2, dim),
        "cache": torch.cat([angles.cos(), angles.sin()], 1),
        "positions": torch.randperm(32, device=angles.device)[:rows].int(),
        "heads": torch.tensor(heads),
    }


def mlp(call, t, between=lambda: None):
    call["fused_add_rmsnorm"](t["x"], t["residual"], t["gain"], EPS)
    product = call["linear"](t["x"], t["up"], None)
    between()
    return t["x"], t["residual"], product, call["silu_and_mul"](product)


def projection(call, t, between=lambda: None):
    call["fused_add_rmsnorm"](t["x"], t["residual"], t["gain"], EPS)
    between()
    return t["x"], t["residual"], call["linear"](t["x"], t["up"], t["bias"])


def gated(call, t, between=lambda: None):
    product = call["linear"](t["x"], t["up"], None)
    between()
    out = torch.empty(
        len(product), product.shape[1] // 2, dtype=product.dtype, device=product.device
    )
    assert call["silu_and_mul"](product, out=out) is out
    return product, out


def head_norms(call, t, between=lambda: None):
    q, k, _ = t["qkv"].split([*t["heads"].tolist(), t["heads"][1].item()], 1)
    for heads, gain in zip((q, k), t["head_gains"], strict=True):
        assert call["rmsnorm"](heads, gain, EPS, out=heads) is heads
    between()
    turn = call["apply_rope_with_cos_sin_cache_inplace"]
    assert turn(t["positions"], q.flatten(1), k.flatten(1), q.shape[2], t["cache"]) is None
    return (t["qkv"],)


CHAINS = {mlp: 3, projection: 2, gated: 2, head_norms: 3}  # with the number of calls in each


def _norm(x, gain):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + EPS).rsqrt() * gain.double()


def _add_norm(x, residual, gain, eps):
    total = x.double() + residual.double()
    residual.copy_(total)
    x.copy_(_norm(total, gain))


def _silu_and_mul(x, out=None):
    gate, up = x.double().chunk(2, -1)
    result = (gate / (1 + (-gate).exp()) * up).to(x.dtype)
    return result if out is None else out.copy_(result)


def _turn(positions, q, k, dim, cache):
    turn = torch.complex(*cache[positions.long()].double().chunk(2, -1))[:, None]
    for heads in (x.unflatten(1, (-1, dim)) for x in (q, k)):
        turned = torch.complex(*heads.double().chunk(2, -1)) * turn
        heads.copy_(torch.cat([turned.real, turned.imag], -1))


def _linear(x, weights, bias):
    return (x.double() @ weights.double().T + (0 if bias is None else bias.double())).to(x.dtype)


EXACT = {
    "fused_add_rmsnorm": _add_norm,
    "linear": _linear,
    "silu_and_mul": _silu_and_mul,
    "rmsnorm": lambda x, gain, eps, out: out.copy_(_norm(x, gain)),
    "apply_rope_with_cos_sin_cache_inplace": _turn,
}


def copy_of(tensors):
    return {name: each.clone() for name, each in tensors.items()}


def assert_alike(got, expected):
    """Within a last place of the element, and one of a typical element of its row."""
    for ours, theirs in zip(got, expected, strict=True):
        ours, theirs = ours.double(), theirs.double()
        bound = 2**-7 * (theirs.abs() + theirs.square().mean(-1, keepdim=True).sqrt())
        assert ((ours - theirs).abs() <= bound).all()
