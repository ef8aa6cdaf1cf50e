"""Continues a prompt greedily. Prints a JSON line of tokens per second, and saves the logits."""

import argparse
import json
import statistics
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fib_apply.demo.checkpoint import Checkpoint
from fib_apply.demo.llama import Batch, Cache, device_and_modes, shuffled_cache
from fib_apply.demo.weights import Model

PROMPT_CHUNK = 256


def read_prompt(cache: Cache, pages: Tensor, tokens: Sequence[int]) -> None:
    """Fills the cache by decoding: each token is a request, sharing the pages of those before."""
    for start in range(0, len(tokens), PROMPT_CHUNK):
        chunk = tokens[start : start + PROMPT_CHUNK]
        batch = Batch(cache, len(chunk))
        seen = [pages[: start + offset + 1] for offset in range(len(chunk))]
        batch.prepare_ragged(torch.tensor(chunk), seen)
        batch.forward()
        if cache.device.type == "cuda":  # `plan` copies from pinned memory that the batch owns
            torch.cuda.synchronize()


def generate(
    model: Model,
    prompt: Sequence[int],
    most_tokens: int,
    end_tokens: Collection[int],
    graph: bool = False,
) -> tuple[float, Tensor]:
    """The median seconds per new token, and a row of logits for each, an end token included."""
    cache, pages = shuffled_cache(model, 1, len(prompt) + most_tokens)
    batch = Batch(cache, 1, graph)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="the file to save them in")
    parser.add_argument("folder", type=Path)
    parser.add_argument("most_tokens", type=int)
    parser.add_argument("prompt", type=int, nargs="+", metavar="TOKEN")
    options = parser.parse_args()
    device, modes = device_and_modes()
    torch.set_grad_enabled(False)
    checkpoint = Checkpoint(options.folder)
    model = checkpoint.load(device)
    rates, logits = {}, {}
    for mode in modes:
        name = f"1x{len(options.prompt)} {mode}"
        seconds, logits[name] = generate(
            model, options.prompt, options.most_tokens, checkpoint.end_tokens, mode == "graph"
        )
        rates[name] = 1 / seconds
    torch.save(logits, options.logits)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
