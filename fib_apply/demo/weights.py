"""A Llama model's weights, laid out for the decode loop, and random ones of any shape."""

from typing import NamedTuple

import torch
from torch import Tensor

RANDOM_EPS = 1e-5


class ModelShape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]


SHAPES = {
    "tiny": ModelShape(2, 256, 512, 4, 1, 64, 1024),
    "1b": ModelShape(16, 2048, 8192, 32, 8, 64, 128256),
    "8b": ModelShape(32, 4096, 14336, 32, 8, 128, 128256),
}


class RopeSettings(NamedTuple):
    frequencies: Tensor
    gain: float = 1.0

    @classmethod
    def plain(cls, theta: float, head_dim: int) -> "RopeSettings":
        return cls(theta ** -(torch.arange(0, head_dim, 2) / head_dim))

    def cos_sin(self, length: int) -> Tensor:
        angles = torch.outer(torch.arange(length).float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], 1) * self.gain


class LayerWeights(NamedTuple):
    qkv: Tensor
    attention_out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    next_norm: Tensor  # of the next layer or the head: it is fused with this layer's last sum


class LlamaModel(NamedTuple):
    shape: ModelShape
    eps: float
    rope: RopeSettings
    embedding: Tensor
    first_norm: Tensor
    layers: list[LayerWeights]
    head: Tensor


def random_model(shape: ModelShape, device: torch.device) -> LlamaModel:
    def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
        empty = torch.empty(rows, columns, dtype=torch.bfloat16, device=device)
        return empty.normal_(std=gain * columns**-0.5)

    embedding = matrix(shape.vocabulary, shape.hidden, shape.hidden**0.5)
    head, norm = matrix(shape.vocabulary, shape.hidden), embedding.new_ones(shape.hidden)
    depth = (2 * shape.layers) ** -0.5
    layers = [
        LayerWeights(
            matrix(sum(shape.qkv_widths), shape.hidden),
            matrix(shape.hidden, shape.qkv_widths[0], depth),
            norm,
            matrix(2 * shape.mlp, shape.hidden),
            matrix(shape.hidden, shape.mlp, depth),
            norm,
        )
        for _ in range(shape.layers)
    ]
    return LlamaModel(
        shape, RANDOM_EPS, RopeSettings.plain(5e5, shape.head_dim), embedding, norm, layers, head
    )
