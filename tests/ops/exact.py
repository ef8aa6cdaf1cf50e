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
