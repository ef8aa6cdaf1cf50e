"""A Llama decode step, written on flashinfer alone. Nothing here knows that it may be patched."""

from collections.abc import Callable

import flashinfer
import torch
from torch import Tensor
from torch.nn.functional import linear

from fib_apply.demo.weights import LlamaModel

Measurement = tuple[str, float, Tensor]  # a batch and mode, its tokens per second, and its logits


class Cache:
    """Keys and values in pages of one token, and whatever else a model's batches share."""

    def __init__(self, model: LlamaModel, pages: int, longest_request: int) -> None:
        self.model, self.device = model, model.head.device
        shape = (pages, 1, model.shape.kv_heads, model.shape.head_dim)
        # Random, so that a request can start with a context that was never computed.
        self.layers = [
            tuple(model.head.new_empty(shape).normal_() for _ in "kv") for _ in model.layers
        ]
        self.cos_sin = model.rope.cos_sin(longest_request).to(self.device)
        self.workspace = torch.empty(128 << 20, dtype=torch.uint8, device=self.device)


class DecodeBatch:
    """A fixed number of requests, each of which takes one token a step."""

    def __init__(self, cache: Cache, size: int, graph: bool = False) -> None:
        self.cache, self.size = cache, size
        self.requests = torch.arange(size, dtype=torch.int32, device=cache.device)
        self.tokens, self.positions = self.requests.clone(), self.requests.clone()
        self.indptr = self.requests.new_zeros(size + 1)
        self.indices = self.requests.new_zeros(size * len(cache.cos_sin))
        self.last_page_len = torch.ones_like(self.requests)
        self.attention = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            cache.workspace,
            use_cuda_graph=graph,
            use_tensor_cores=True,  # as servers do for groups of four or more
            paged_kv_indptr_buffer=self.indptr,
            paged_kv_indices_buffer=self.indices,
            paged_kv_last_page_len_buffer=self.last_page_len,
        )

    def prepare(self, tokens: Tensor, indptr: Tensor, indices: Tensor) -> None:
        """Each request's last page is for its new token. `indptr` is on the host."""
        model, shape = self.cache.model, self.cache.model.shape
        self.tokens.copy_(tokens)
        self.positions.copy_(indptr.diff() - 1, non_blocking=True)
        self.indptr.copy_(indptr, non_blocking=True)
        self.indices[: len(indices)] = indices
        self.attention.plan(
            *(indptr, indices, torch.ones(self.size, dtype=torch.int32)),
            *(shape.heads, shape.kv_heads, shape.head_dim, 1),
            q_data_type=model.head.dtype,
        )

    def prepare_even(self, tokens: Tensor, pages: Tensor) -> None:
        """For requests of one length: `pages` has a row for each."""
        indptr = torch.arange(self.size + 1, dtype=torch.int32) * pages.shape[1]
        self.prepare(tokens, indptr, pages.flatten())

    def prepare_ragged(self, tokens: Tensor, pages: list[Tensor]) -> None:
        lengths = torch.tensor([0, *map(len, pages)])
        self.prepare(tokens, lengths.cumsum(0).int(), torch.cat(pages))

    def forward(self) -> Tensor:
        """The logits of each request's next token."""
        model, cos_sin = self.cache.model, self.cache.cos_sin
        eps, head_dim, widths = model.eps, model.shape.head_dim, model.shape.qkv_widths
        page_table = (self.indices, self.indptr, self.last_page_len)
        residual = model.embedding[self.tokens]
        x = flashinfer.rmsnorm(residual, model.first_norm, eps)
        for layer, kv in zip(model.layers, self.cache.layers, strict=True):
            parts = torch.split(linear(x, layer.qkv), widths, 1)
            flashinfer.apply_rope_with_cos_sin_cache_inplace(
                self.positions, parts[0], parts[1], head_dim, cos_sin
            )
            q, k, v = (part.view(self.size, -1, head_dim) for part in parts)
            flashinfer.append_paged_kv_cache(k, v, self.requests, self.positions, kv, *page_table)
            x = linear(self.attention.run(q, kv).flatten(1), layer.attention_out)
            flashinfer.fused_add_rmsnorm(x, residual, layer.mlp_norm, eps)
            x = linear(flashinfer.silu_and_mul(linear(x, layer.gate_up)), layer.down)
            flashinfer.fused_add_rmsnorm(x, residual, layer.next_norm, eps)
        return linear(x, model.head)

    def captured(self, pages: Tensor) -> Callable[[], Tensor]:
        """Warm up and capture, as a server does, before the real lengths are known.

        This overwrites the first page in each row of `pages`.
        """
        self.prepare_even(self.requests, pages[:, :1])
        self.forward()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self.forward()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def shuffled_cache(model: LlamaModel, requests: int, length: int) -> tuple[Cache, Tensor]:
    """A cache for that many requests, and a row of its pages for each."""
    cache = Cache(model, requests * length, length)
    return cache, torch.randperm(requests * length, device=cache.device).int().view(requests, -1)


def device_and_modes() -> tuple[torch.device, list[str]]:
    if torch.cuda.is_available():
        return torch.device("cuda"), ["eager", "graph"]
    return torch.device("cpu"), ["eager"]
