"""A program that makes one layer's flashinfer calls on blank tensors, for the tracer to record."""

import sys

import flashinfer
import torch

from fib_apply.ops.sizes import MOST_TOKENS
from fib_apply.tuning.model import Layer

# Requests and their length. The benchmark's ladder fills in between and around them.
BATCHES, CPU_BATCHES = ((1, 8192), (16, 2048), (256, 512)), ((2, 16),)
PREFILL_TOKENS = 4096


class Rehearsal:
    def __init__(self, layer: Layer, page_size: int, device: str) -> None:
        self.layer, self.page_size, self.device = layer, page_size, device
        self.dtype = torch.float16 if layer.dtype == "float16" else torch.bfloat16
        self.heads = [layer.num_attention_heads, *[layer.num_key_value_heads] * 2]
        self.workspace = torch.empty(256 << 20, dtype=torch.uint8, device=device)

    def blank(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def count(self, stop: int) -> torch.Tensor:
        return torch.arange(stop, dtype=torch.int32, device=self.device)

    def around_attention(self, tokens: int) -> list[torch.Tensor]:
        """Returns q, k and v, which are views of one projection."""
        layer, eps, head_dim = self.layer, self.layer.rms_norm_eps, self.layer.head_dim
        residual, weight = self.blank(tokens, layer.hidden_size), self.blank(layer.hidden_size)
        flashinfer.fused_add_rmsnorm(
            flashinfer.rmsnorm(residual, weight, eps), residual, weight, eps
        )
        flashinfer.silu_and_mul(self.blank(tokens, 2 * layer.intermediate_size))
        widths = [heads * head_dim for heads in self.heads]
        parts = torch.split(self.blank(tokens, sum(widths)), widths, 1)
        if layer.model_type == "qwen3":
            for part in parts[:2]:
                flashinfer.rmsnorm(part.reshape(-1, head_dim), self.blank(head_dim), eps)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            self.count(tokens), *parts[:2], head_dim, self.blank(tokens, head_dim).float()
        )
        return [part.view(tokens, -1, head_dim) for part in parts]

    def decode(self, requests: int, length: int, graph_tokens: int) -> None:
        """If `graph_tokens` is not 0, also with a graph-mode wrapper that has room for so many."""
        layer, pages = self.layer, -(-length // self.page_size)
        q, k, v = self.around_attention(requests)
        shape = (requests * pages, self.page_size, layer.num_key_value_heads, layer.head_dim)
        cache = self.blank(*shape), self.blank(*shape)
        rows = self.count(requests)
        indptr = self.count(requests + 1) * pages
        indices = torch.randperm(requests * pages).to(rows)
        last = torch.full_like(rows, (length - 1) % self.page_size + 1)
        positions = torch.full_like(rows, length - 1)
        flashinfer.append_paged_kv_cache(k, v, rows, positions, cache, indices, indptr, last)
        room = max(graph_tokens // self.page_size, len(indices))
        for graph in (False, True) if graph_tokens else (False,):
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                self.workspace,
                use_cuda_graph=graph,
                use_tensor_cores=self.heads[0] // self.heads[1] >= 4,  # as servers choose
                paged_kv_indptr_buffer=indptr.clone(),
                paged_kv_indices_buffer=indices.new_zeros(room),
                paged_kv_last_page_len_buffer=last.clone(),
            )
            wrapper.plan(
                *(indptr, indices, last, *self.heads[:2], layer.head_dim, self.page_size),
                window_left=(layer.sliding_window or 0) - 1,
                q_data_type=self.dtype,
            )
            wrapper.run(q, cache)


def main(layer_json: str, page_size: str) -> None:
    layer, on_gpu = Layer.model_validate_json(layer_json), torch.cuda.is_available()
    longest = layer.max_position_embeddings
    rehearsal = Rehearsal(layer, int(page_size), "cuda" if on_gpu else "cpu")
    for requests, length in BATCHES if on_gpu else CPU_BATCHES:
        room = min(requests * longest, MOST_TOKENS) if on_gpu else 0
        rehearsal.decode(requests, min(length, longest), room)
    if on_gpu:
        rehearsal.around_attention(PREFILL_TOKENS)


if __name__ == "__main__":
    main(*sys.argv[1:])
