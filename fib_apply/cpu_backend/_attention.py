"""Attention over one request in torch, for the stand-ins of flashinfer's attention modules."""

import math

import torch
from torch import Tensor

from fib_apply.cpu_backend._compiled import require


def group_size(qo_heads: int, kv_heads: int) -> int:
    require(
        qo_heads % kv_heads == 0,
        f"num_qo_heads {qo_heads} should be divisible by num_kv_heads {kv_heads}",
    )
    return qo_heads // kv_heads


@torch.no_grad()
def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    *,
    causal: bool = False,
    window_left: int = -1,
    soft_cap: float = 0.0,
    slopes: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE in base 2, as float32. A query that sees no key gets 0 and -inf.

    The tensors are [tokens, heads, dim], `slopes` are ALiBi's, and `mask` is [queries, keys].
    """
    groups = (keys.shape[1], group_size(q.shape[1], keys.shape[1]))
    scores = _product("qhgd,thd->qhgt", torch.unflatten(q, 1, groups), keys) * scale
    distance = torch.arange(len(keys)) - torch.arange(len(q))[:, None]
    if slopes is not None:
        scores += slopes.view(*groups, 1) * distance[:, None, None]
    if soft_cap:  # after ALiBi, flashinfer scales the scores a second time
        scores = soft_cap * torch.tanh(scores * (1 if slopes is None else scale) / soft_cap)
    ahead = distance - (len(keys) - len(q))
    seen = torch.ones_like(ahead, dtype=torch.bool) if mask is None else mask
    if causal:
        seen = seen & (ahead <= 0)
    if window_left >= 0:
        seen = seen & (ahead >= -window_left)
    hidden = ~seen[:, None, None]
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(*groups, 1).expand(len(q), -1, -1, 1)], -1)
    weights = scores.softmax(-1)[..., : len(keys)].masked_fill(hidden, 0)
    output = _product("qhgt,thd->qhgd", weights, values)
    return output.flatten(1, 2), scores.logsumexp(-1).flatten(1) / math.log(2)


def _product(equation: str, left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.einsum(equation, left.float(), right.float())
