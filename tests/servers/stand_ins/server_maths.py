"""Attention in float64, one request at a time, for the stand-ins beside this file.

The stand-ins have the signatures of vLLM 0.36.0 and of aiter in August 2026. They run no kernel.
"""

import itertools

import torch


def attend(
    q, k, v, scale=None, causal=True, left=-1, cap=0.0, k_scale=None, v_scale=None, sinks=None
):
    """Of one request. All three are [tokens, heads, width]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    k, v = (x if s is None else x * s.flatten()[0] for x, s in ((k, k_scale), (v, v_scale)))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[2] ** -0.5)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    behind = (torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))).to(q.device)
    hidden = (causal & (behind < 0)) | ((left >= 0) & (behind > left))
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:  # one more key, whose value is zero
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v)


def paged(q, k, v, out, query_starts, pages, lengths, **options):
    """The caches are [pages, tokens, heads, width]. Rows of no request are left alone."""
    starts = query_starts.tolist()
    for first, end, own, length in zip(starts, starts[1:], pages, lengths, strict=False):
        if end > first:
            own = own[: -(-length // k.shape[1])].tolist()
            keys, values = (torch.cat([x[n].double() for n in own])[:length] for x in (k, v))
            out[first:end] = attend(q[first:end], keys, values, **options)
    return out


def from_page_table(indptr, indices, last, page_size):
    starts = indptr.tolist()
    pages = [indices[first:end] for first, end in itertools.pairwise(starts)]
    filled = last.tolist() if page_size > 1 else [1] * len(pages)
    return pages, [(len(x) - 1) * page_size + n for x, n in zip(pages, filled, strict=False)]


def linear(x, weight, bias):
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)


def norm(x, weight, eps):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()


def scaled(x, scale, rows=1, terms=128):
    """fp8 values in float64, where each scale covers so many rows and terms."""
    spread = scale.double().repeat_interleave(rows, -2).repeat_interleave(terms, -1)
    return x.float().double() * spread[..., : x.shape[-2], : x.shape[-1]]


def block_product(x, weight, x_scale, weight_scale, dtype, block=(128, 128)):
    return (scaled(x, x_scale, 1, block[1]) @ scaled(weight, weight_scale, *block).T).to(dtype)


def shuffle(weight, undo=False):
    """As aiter's `shuffle_weight` with the layout (16, 16)."""
    rows, terms, run = *weight.shape[-2:], 16 // weight.itemsize
    places = torch.arange(rows * terms, device=weight.device)
    places = places.view(-1, 16, terms // run // 2, 2, run).permute(0, 2, 3, 1, 4).flatten()
    whole = weight.view(torch.uint8 if run == 16 else torch.int16).flatten(-2)
    result = whole[..., places.argsort() if undo else places].view(weight.dtype).view(weight.shape)
    result.is_shuffled = not undo
    return result


def rounded_to_fp8(x, kind):
    """With a scale for each 128 elements. Gives float64."""
    largest = 448 if kind == torch.float8_e4m3fn else 224
    scale = x.float().unflatten(-1, (-1, 128)).abs().amax(-1).clamp(min=1e-10) / largest
    return scaled((x / scale.repeat_interleave(128, -1)).to(kind), scale)


def experts(x, w1, w2, shares, ids, dtype, activation="silu", scales=(None, None), x_scale=None):
    """A token at a time. As in the servers, every result in between is rounded to `dtype`."""
    kind, functional = w1.dtype, torch.nn.functional
    operand = torch.Tensor.double if scales[0] is None else lambda x: rounded_to_fp8(x, kind)
    act = functional.silu if activation == "silu" else functional.gelu
    w1, w2 = (
        w.double() if scale is None else scaled(w, scale, 128)
        for w, scale in zip((w1, w2), scales, strict=True)
    )
    x = operand(x) if x_scale is None else scaled(x, x_scale)
    total = torch.zeros_like(x)
    for token, choice in ((ids >= 0) & (ids < len(w1))).nonzero().tolist():
        gate, up = (w1[ids[token, choice]] @ x[token]).to(dtype).double().chunk(2)
        result = w2[ids[token, choice]] @ operand((act(gate) * up).to(dtype)[None])[0]
        total[token] += (result * shares[token, choice]).to(dtype)
    return total.to(dtype)
