"""Decodes with random weights. Prints a JSON line of tokens per second, and saves the logits.

Each step samples, but is fed tokens fixed in advance, so that two runs' logits can be compared.
"""

import argparse
import json
import statistics
import time

import flashinfer
import torch
from torch import Tensor

from fib_apply.demo.llama import Batch, device_and_modes, shuffled_cache
from fib_apply.demo.weights import SHAPES, Model, random_model

TOP_K, TOP_P = 50, 0.9


def sample(logits: Tensor) -> Tensor:
    """Outside any graph, as in servers: a replay would repeat the same random numbers."""
    if not hasattr(flashinfer.sampling, "softmax"):  # ROCm's 0.2.5: its samplers have no kernels
        return logits.argmax(-1)
    tokens: Tensor = flashinfer.sampling.top_k_top_p_sampling_from_probs(
        logits.softmax(-1, dtype=torch.float32), TOP_K, TOP_P, filter_apply_order="joint"
    )
    return tokens


def decode(model: Model, size: int, context: int, steps: int, graph: bool) -> tuple[float, Tensor]:
    """The median seconds per step, and the last step's logits."""
    torch.manual_seed(size)
    cache, pages = shuffled_cache(model, size, context + steps)
    batch = Batch(cache, size, graph)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="the file to save them in")
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("steps", type=int)
    parser.add_argument("batches", nargs="+", metavar="SIZExCONTEXT")
    options = parser.parse_args()
    device, modes = device_and_modes()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = random_model(SHAPES[options.shape], device)
    rates, logits = {}, {}
    for batch in options.batches:
        size, context = map(int, batch.split("x"))
        for mode in modes:
            name = f"{batch} {mode}"
            seconds, logits[name] = decode(model, size, context, options.steps, mode == "graph")
            rates[name] = size / seconds
    torch.save(logits, options.logits)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
