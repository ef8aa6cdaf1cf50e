"""The ops in float64, written apart from their references: token by token and head by head."""

import math

import numpy
import torch


def rmsnorm(x, weight, eps, residual=None):
    rows = x.double() + (0 if residual is None else residual.double())
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return weight.double() * rows / (lengths**2 / len(weight) + eps) ** 0.5


def decode(op, inputs, lengths):
    """The output, and the LSE in base 2. Last pages are known from `lengths`, not from `inputs`."""
    q, k, v = (inputs[name].double().numpy() for name in ("q", "k_cache", "v_cache"))
    starts, table = inputs["kv_indptr"].tolist(), inputs["kv_indices"].tolist()
    output, lse = numpy.zeros(q.shape), numpy.full(q.shape[:2], -math.inf)
    for request, length in enumerate(lengths):
        seen = [t for t in range(length) if op.window_left < 0 or length - 1 - t <= op.window_left]
        pages = [table[starts[request] + token // op.page_size] for token in seen]
        slots = [token % op.page_size for token in seen]
        for head in range(op.num_qo_heads if length else 0):
            shared = head * op.num_kv_heads // op.num_qo_heads
            at = (pages, slots, shared) if op.layout == "NHD" else (pages, shared, slots)
            scores = k[at] @ q[request, head] * inputs["sm_scale"]
            if op.soft_cap:
                scores = numpy.tanh(scores / op.soft_cap) * op.soft_cap
            total = numpy.logaddexp.reduce(scores)
            output[request, head] = numpy.exp(scores - total) @ v[at]
            lse[request, head] = total / math.log(2)
    return torch.from_numpy(output), torch.from_numpy(lse)


def assert_rounded(result, exact, atol=1e-7):
    """Within one rounding to its dtype, after arithmetic in float32."""
    rtol = torch.finfo(result.dtype).eps / 2 + 1e-5
    torch.testing.assert_close(result.double(), exact, rtol=rtol, atol=atol)


def activation(name, x):
    gate, up = x.double().chunk(2, -1)
    if name == "silu_and_mul":
        return torch.nn.functional.silu(gate) * up
    return torch.nn.functional.gelu(gate, approximate="tanh" if "tanh" in name else "none") * up


def rope_frequencies(
    rotary_dim,
    rope_scale,
    rope_theta,
    low_freq_factor=None,
    high_freq_factor=None,
    old_context_len=None,
):
    """By wavelengths, as Llama 3.1 was published."""
    frequencies = []
    for pair in range(rotary_dim // 2):
        frequency = rope_theta ** (-2 * pair / rotary_dim)
        wavelength = math.tau / frequency
        if old_context_len is None or wavelength > old_context_len / low_freq_factor:
            frequency /= rope_scale
        elif wavelength > old_context_len / high_freq_factor:
            kept = (old_context_len / wavelength - low_freq_factor) / (
                high_freq_factor - low_freq_factor
            )
            frequency = kept * frequency + (1 - kept) * frequency / rope_scale
        frequencies.append(frequency)
    return torch.tensor(frequencies, dtype=torch.float64)


def rope(x, angles, interleave):
    """Each pair of `x`, [tokens, heads, dim], as a complex number. `angles` is [tokens, pairs]."""
    out, pairs = x.double().cpu().clone(), angles.shape[1]
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if interleave else (pair, pair + pairs)
        turned = torch.complex(out[..., a], out[..., b]) * torch.exp(1j * angles[:, pair, None])
        out[..., a], out[..., b] = turned.real, turned.imag
    return out
