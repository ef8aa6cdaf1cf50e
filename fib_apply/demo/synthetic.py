"""Decodes with random weights.

Each step samples, but is fed tokens fixed in advance, so that two runs' logits can be compared.
"""

import statistics
import time
from collections.abc import Iterator

import flashinfer
import torch
from torch import Tensor

from fib_apply.demo.llama import DecodeBatch, Measurement, device_and_modes, shuffled_cache
from fib_apply.demo.weights import SHAPES, LlamaModel, random_model

TOP_K, TOP_P = 50, 0.9


def sample(logits: Tensor) -> Tensor:
    """Outside any graph, as in servers: a replay would repeat the same random numbers."""
    if not hasattr(flashinfer.sampling, "softmax"):  # ROCm's 0.2.5: its samplers have no kernels
        return logits.argmax(-1)
    tokens: Tensor = flashinfer.sampling.top_k_top_p_sampling_from_probs(
        logits.softmax(-1, dtype=torch.float32), TOP_K, TOP_P, filter_apply_order="joint"
    )
    return tokens


def decode(
    model: LlamaModel, size: int, context: int, steps: int, graph: bool
) -> tuple[float, Tensor]:
    """The median seconds per step, and the last step's logits."""
    torch.manual_seed(size)
    cache, pages = shuffled_cache(model, size, context + steps)
    batch = DecodeBatch(cache, size, graph)
    tokens = torch.randint(model.shape.vocabulary, (steps, size), device=cache.device)
    forward = batch.captured(pages) if graph else batch.forward
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        batch.prepare_even(tokens[step], pages[:, : context + step + 1])
        logits = forward()
        sample(logits).tolist()  # a server waits for its tokens
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), logits.float().cpu()


def measure(shape: str, steps: int, batches: list[list[int]]) -> Iterator[Measurement]:
    """Each batch is a size and a context."""
    device, modes = device_and_modes()
    torch.manual_seed(0)
    model = random_model(SHAPES[shape], device)
    for size, context in batches:
        for mode in modes:
            seconds, logits = decode(model, size, context, steps, mode == "graph")
            yield f"{size}x{context} {mode}", size / seconds, logits
