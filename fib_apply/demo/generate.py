"""Continues a prompt greedily."""

import statistics
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fib_apply.demo.checkpoint import Checkpoint
from fib_apply.demo.llama import Cache, DecodeBatch, Measurement, device_and_modes, shuffled_cache
from fib_apply.demo.weights import LlamaModel

PROMPT_CHUNK = 256


def read_prompt(cache: Cache, pages: Tensor, tokens: Sequence[int]) -> None:
    """Fills the cache by decoding: each token is a request, sharing the pages of those before."""
    for start in range(0, len(tokens), PROMPT_CHUNK):
        chunk = tokens[start : start + PROMPT_CHUNK]
        batch = DecodeBatch(cache, len(chunk))
        seen = [pages[: start + offset + 1] for offset in range(len(chunk))]
        batch.prepare_ragged(torch.tensor(chunk), seen)
        batch.forward()
        if cache.device.type == "cuda":  # `plan` copies from pinned memory that the batch owns
            torch.cuda.synchronize()


def generate(
    model: LlamaModel,
    prompt: Sequence[int],
    most_tokens: int,
    end_tokens: Collection[int],
    graph: bool = False,
) -> tuple[float, Tensor]:
    """The median seconds per new token, and a row of logits for each, an end token included."""
    cache, pages = shuffled_cache(model, 1, len(prompt) + most_tokens)
    batch = DecodeBatch(cache, 1, graph)
    forward = batch.captured(pages) if graph else batch.forward
    read_prompt(cache, pages[0], prompt[:-1])
    token, seconds, rows = torch.tensor(prompt[-1:]), [], []
    for length in range(len(prompt), len(prompt) + most_tokens):
        start = time.perf_counter()
        batch.prepare_even(token, pages[:, :length])
        logits = forward()
        token = logits.argmax(-1)
        ended = token.item() in end_tokens
        seconds.append(time.perf_counter() - start)
        rows.append(logits.float().cpu())
        if ended:
            break
    return statistics.median(seconds), torch.cat(rows)


def measure(folder: str, most_tokens: int, prompt: list[int]) -> Iterator[Measurement]:
    device, modes = device_and_modes()
    checkpoint = Checkpoint(Path(folder))
    model = checkpoint.load(device)
    for mode in modes:
        seconds, logits = generate(
            model, prompt, most_tokens, checkpoint.end_tokens, mode == "graph"
        )
        yield f"1x{len(prompt)} {mode}", 1 / seconds, logits
