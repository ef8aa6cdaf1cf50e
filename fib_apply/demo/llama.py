"""A Llama-shaped decode loop with random weights, written on flashinfer alone.

It knows nothing of fib_apply. Run as a script, it prints one JSON line of timings, and saves the
logits so that two runs can be compared. Tokens are fixed in advance for the same reason.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor
from torch.nn.functional import linear

EPS = 1e-5
DTYPE = torch.bfloat16


class Shape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(2, 256, 512, 4, 1, 64, 1024),
    "1b": Shape(16, 2048, 8192, 32, 8, 64, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128, 128256),
}


class Model:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
            empty = torch.empty(rows, columns, dtype=DTYPE, device=device)
            return empty.normal_(std=gain * columns**-0.5)

        self.shape = shape
        self.widths = [n * shape.head_dim for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.embedding = matrix(shape.vocabulary, shape.hidden, shape.hidden**0.5)
        self.head = matrix(shape.vocabulary, shape.hidden)
        self.norm = torch.ones(shape.hidden, dtype=DTYPE, device=device)
        depth = (2 * shape.layers) ** -0.5
        self.layers = [
            (
                matrix(sum(self.widths), shape.hidden),
                matrix(shape.hidden, self.widths[0], depth),
                matrix(2 * shape.mlp, shape.hidden),
                matrix(shape.hidden, shape.mlp, depth),
            )
            for _ in range(shape.layers)
        ]


class Batch:
    """Requests that already hold `context` tokens each, in shuffled pages of one token."""

    def __init__(self, model: Model, size: int, context: int, steps: int, graph: bool) -> None:
        shape, device = model.shape, model.norm.device
        self.model, self.size, room = model, size, context + steps
        pages = (size * room, 1, shape.kv_heads, shape.head_dim)
        self.caches = [
            tuple(torch.randn(pages, dtype=DTYPE, device=device) for _ in "kv")
            for _ in model.layers
        ]
        self.table = torch.randperm(size * room, device=device).int().view(size, room)
        frequencies = 5e5 ** -(torch.arange(0, shape.head_dim, 2, device=device) / shape.head_dim)
        angles = torch.outer(torch.arange(room, device=device).float(), frequencies)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        self.requests = torch.arange(size, dtype=torch.int32, device=device)
        self.tokens, self.positions = self.requests.clone(), self.requests.clone()
        self.indptr, self.indices = self.requests.new_zeros(size + 1), self.table.flatten().clone()
        self.last_page_len = torch.ones_like(self.requests)
        self.attention = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            torch.empty(128 << 20, dtype=torch.uint8, device=device),
            use_cuda_graph=graph,
            use_tensor_cores=True,  # as servers do for groups of four or more
            paged_kv_indptr_buffer=self.indptr,
            paged_kv_indices_buffer=self.indices,
            paged_kv_last_page_len_buffer=self.last_page_len,
        )

    def prepare(self, tokens: Tensor, length: int) -> None:
        shape = self.model.shape
        indptr = torch.arange(self.size + 1, dtype=torch.int32) * length
        indices = self.table[:, :length].flatten()
        self.tokens.copy_(tokens)
        self.positions.fill_(length - 1)
        self.indptr.copy_(indptr, non_blocking=True)
        self.indices[: len(indices)] = indices
        self.attention.plan(
            *(indptr, indices, torch.ones(self.size, dtype=torch.int32)),
            *(shape.heads, shape.kv_heads, shape.head_dim, 1),
            q_data_type=DTYPE,
        )

    def forward(self) -> Tensor:
        model, head_dim = self.model, self.model.shape.head_dim
        page_table = (self.indices, self.indptr, self.last_page_len)
        residual = model.embedding[self.tokens]
        x = flashinfer.rmsnorm(residual, model.norm, EPS)
        for (qkv, attention_out, gate_up, down), cache in zip(
            model.layers, self.caches, strict=True
        ):
            parts = torch.split(linear(x, qkv), model.widths, 1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(
                self.positions, parts[0], parts[1], head_dim, self.cos_sin
            )
            q, k, v = (part.view(self.size, -1, head_dim) for part in parts)
            flashinfer.append_paged_kv_cache(
                k, v, self.requests, self.positions, cache, *page_table
            )
            x = linear(self.attention.run(q, cache).flatten(1), attention_out)
            flashinfer.fused_add_rmsnorm(x, residual, model.norm, EPS)
            x = linear(flashinfer.silu_and_mul(linear(x, gate_up)), down)
            flashinfer.fused_add_rmsnorm(x, residual, model.norm, EPS)
        return linear(x, model.head)

    def captured(self) -> Callable[[], Tensor]:
        """Warm up and capture, as a server does, before the real lengths are known."""
        self.prepare(self.requests, 1)
        self.forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self.forward()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def decode(model: Model, size: int, context: int, steps: int, graph: bool) -> tuple[float, Tensor]:
    """The median seconds per step, and the last step's logits."""
    torch.manual_seed(size)
    batch = Batch(model, size, context, steps, graph)
    tokens = torch.randint(model.shape.vocabulary, (steps, size), device=model.norm.device)
    forward = batch.captured() if graph else batch.forward
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        batch.prepare(tokens[step], context + step + 1)
        logits = forward()
        logits.argmax(-1).tolist()  # a server waits for its tokens
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), logits.float().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("steps", type=int)
    parser.add_argument("logits", help="the file to save them in")
    parser.add_argument("batches", nargs="+", metavar="SIZExCONTEXT")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = Model(SHAPES[options.shape], torch.device("cuda" if on_gpu else "cpu"))
    rates: dict[str, Any] = {}
    logits = {}
    for batch in options.batches:
        size, context = map(int, batch.split("x"))
        for mode in ("eager", "graph") if on_gpu else ("eager",):
            name = f"{batch} {mode}"
            seconds, logits[name] = decode(model, size, context, options.steps, mode == "graph")
            rates[name] = size / seconds
    torch.save(logits, options.logits)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
