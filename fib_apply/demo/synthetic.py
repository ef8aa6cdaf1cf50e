"""Decodes with random weights. Prints a JSON line of tokens per second, and saves the logits.

The tokens are fixed in advance, so that the logits of two runs can be compared.
"""

import argparse
import json
import statistics
import time

import torch
from torch import Tensor

from fib_apply.demo.llama import Batch, device_and_modes, shuffled_cache
from fib_apply.demo.weights import SHAPES, Model, random_model


def sample(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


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
