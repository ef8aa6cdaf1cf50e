"""The norms of q's and k's heads, and their rotary embedding, in place.

A program takes some heads of one token's q or k, each as two halves.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from fib_apply.hardware import Gpu
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops.fused import QkNorm, QkNormRope

OPS = (QkNorm, QkNormRope)
VECTOR = tl.constexpr(8)  # elements in a 16-byte load, and the unit of the strides


@triton.jit(do_not_specialize=["positions", "q_stride", "k_stride"])
def _qk_norm(  # type: ignore[no-untyped-def]
    q,
    k,
    q_weight,
    k_weight,
    cache,
    positions,
    q_stride,
    k_stride,
    eps,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROPE: tl.constexpr,
    PDL: tl.constexpr,
):
    Q_TILES: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    TILES: tl.constexpr = Q_TILES + (K_HEADS + HEADS - 1) // HEADS
    token, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if ROPE:
        cache += tl.load(positions + token).to(tl.int64) * (2 * HALF)
    if tile < Q_TILES:
        q += token * q_stride * VECTOR
        _heads(q, q_weight, cache, tile * HEADS, eps, Q_HEADS, HEADS, HALF, ROPE)
    else:
        k += token * k_stride * VECTOR
        _heads(k, k_weight, cache, (tile - Q_TILES) * HEADS, eps, K_HEADS, HEADS, HALF, ROPE)


@triton.jit
def _heads(  # type: ignore[no-untyped-def]
    x,
    weight,
    angles,
    first,
    eps,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROPE: tl.constexpr,
):
    head = (first + tl.arange(0, HEADS))[:, None]
    # Each lane loads its own gains and angles, which spares an exchange through shared memory.
    pair = tl.broadcast_to(tl.arange(0, HALF)[None, :], [HEADS, HALF])
    x += head * (2 * HALF) + pair
    live = head < COUNT
    a, b = tl.load(x, live, 0.0).to(tl.float32), tl.load(x + HALF, live, 0.0).to(tl.float32)
    a_gain, b_gain = tl.load(weight + pair, live), tl.load(weight + HALF + pair, live)
    if ROPE:
        cos, sin = tl.load(angles + pair, live), tl.load(angles + HALF + pair, live)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] / (2 * HALF) + eps)
    # Rounded, as the norm's own result would be.
    a = (a * scale * a_gain.to(tl.float32)).to(a_gain.dtype).to(tl.float32)
    b = (b * scale * b_gain.to(tl.float32)).to(b_gain.dtype).to(tl.float32)
    if ROPE:
        a, b = a * cos - b * sin, b * cos + a * sin
    tl.store(x, a, live)
    tl.store(x + HALF, b, live)


def supports(op: QkNorm) -> bool:
    return op.head_dim in (64, 128, 256, 512)


def launches(op: QkNorm, config: Config, gpu: Gpu, *tensors: torch.Tensor) -> list[Launch]:
    """The tensors are the definition's inputs. Without a rotation, any will do for the last two."""
    q, k, half = tensors[0], tensors[1], op.head_dim // 2
    # No less than a load for each lane: lanes that shared one would race, in place.
    heads = config["num_warps"] * gpu.lanes * config["vectors"] * VECTOR.value // half
    tiles = triton.cdiv(op.num_qo_heads, heads) + triton.cdiv(op.num_kv_heads, heads)
    constants = {
        "Q_HEADS": op.num_qo_heads,
        "K_HEADS": op.num_kv_heads,
        "HEADS": heads,
        "HALF": half,
        "ROPE": isinstance(op, QkNormRope),
        "PDL": config.get("pdl", 0),
    }
    scalars = (*(x.stride(0) // VECTOR.value for x in (q, k)), op.eps)
    return [Launch(_qk_norm, (len(q) * tiles, 1, 1), tensors, 5, scalars, constants, config)]


def from_inputs(
    op: QkNorm, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[torch.Tensor, ...]]:
    q, k = inputs["q"].clone(), inputs["k"].clone()
    rest = (inputs.get(name, q) for name in ("q_weight", "k_weight", "cos_sin_cache", "positions"))
    return launches(op, config, gpu, q, k, *rest), (q, k)
