"""Times whole decode steps of Llama-shaped models with apply on against stock, interleaved.

    python -m tests.benchmarks.whole_step
    FIB_PATCH_TORCH=1 python -m tests.benchmarks.whole_step
    python -m tests.benchmarks.whole_step --sizes qwen-1.5b --tune --local DATASET
    FIB_MIN_SPEEDUP=0 python -m tests.benchmarks.whole_step --sizes tiny --batches 2x20 --tune

GPU time is a replay of the captured model, then sampling, which servers leave outside the graph.
Where its activations lie moves torch's products by 2%, so each round has a capture of its own.
Eager time is the plan, the model, sampling and the wait for the tokens. The floor is the time to
read the weights and the KV cache once. Without a GPU there is only eager time, of no meaning.
Random weights give flat distributions, on which flashinfer's sampling is at its slowest.
Under FIB_PATCH_TORCH=1 there are three sides: stock, apply without it, and apply with it.
"""

import argparse
import contextlib
import functools
import itertools
import os
import time
from pathlib import Path
from statistics import fmean, geometric_mean, median
from unittest import mock

import torch

import fib_apply
from fib_apply import settings
from fib_apply.apply.runtime import ApplyRuntime
from fib_apply.demo.llama import DecodeBatch, shuffled_cache
from fib_apply.demo.synthetic import sample
from tests.benchmarks import steps
from tests.benchmarks.against_flashinfer import settle

CALLS_A_ROUND = 5 if steps.ON_GPU else 1


class Side:
    """One step, over and over: it writes the same keys and values to the same pages each time."""

    def __init__(self, cache, pages, switch) -> None:
        self.pages, self.switch = pages, switch
        self.eager = DecodeBatch(cache, len(pages))
        self.graph = DecodeBatch(cache, len(pages), graph=True)
        self.tokens, self.replays = self.eager.requests + 1, []

    def step(self) -> torch.Tensor:
        self.eager.prepare_even(self.tokens, self.pages)
        logits = self.eager.forward()
        sample(logits).tolist()
        return logits

    def capture(self) -> None:
        self.replay = self.graph.captured(self.pages)
        self.replays.append(self.replay)  # or the next capture would get the same memory
        self.graph.prepare_even(self.tokens, self.pages)

    def eager_times(self) -> list[float]:
        self.step()  # switching apply makes it prepare its launches again
        times = []
        for _ in range(CALLS_A_ROUND):
            start = time.perf_counter()
            self.step()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    def gpu_times(self) -> list[float]:
        self.capture()
        sample(self.replay())
        self.replay()  # keeps the device busy while the host gets ahead
        events = [torch.Event("cuda", enable_timing=True) for _ in range(CALLS_A_ROUND + 1)]
        events[0].record()
        for event in events[1:]:
            sample(self.replay())
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def trace(model, batches) -> None:
    for size, length in batches:
        side = Side(*shuffled_cache(model, size, length), None)
        side.step()
        if steps.ON_GPU:
            side.capture()


def substituted(work) -> str:
    """How many of its adapted calls were, of how many."""
    before = fib_apply.stats()
    work()
    hits, calls = zip(*map(steps.hits_and_calls, (before, fib_apply.stats())), strict=True)
    return f"{hits[1] - hits[0]}/{calls[1] - calls[0]}"


@contextlib.contextmanager
def applying(runtime, patch_torch: str):
    with mock.patch.dict(os.environ, {settings.PATCH_TORCH: patch_torch}), runtime:
        yield


def measure(model, size: int, length: int, switches, options) -> list[tuple[list, list[float]]]:
    """For each way to apply: a row of its table, and its ratios."""
    cache, pages = shuffled_cache(model, size, length)
    sides = stock, *others = [Side(cache, pages, on) for on in (contextlib.nullcontext, *switches)]
    clocks = [(Side.gpu_times, fmean)] * steps.ON_GPU + [(Side.eager_times, median)]
    expected, remarks = stock.step().float(), {}
    for side in others:
        with side.switch():  # a capture's count includes its warm-up
            settle(side.step)
            counts = [substituted(work) for work in [side.capture] * steps.ON_GPU + [side.step]]
            results = [side.step(), *([side.replay()] if steps.ON_GPU else [])]
        error = max(float((each - expected).norm() / expected.norm()) for each in results)
        remarks[side] = [", ".join(counts), f"{error:.2%}"]

    times = {side: [] for side in sides}
    for clock, average in clocks:
        samples = {side: [] for side in sides}
        for _ in range(options.rounds):
            for side in sides:
                with side.switch():
                    samples[side].append(median(clock(side)))
        for side in sides:
            times[side].append(average(samples[side]))
    read = [model.head, *itertools.chain(*model.layers, *cache.layers)]
    floor = sum(tensor.nbytes for tensor in read) / options.bandwidth / 1e6
    rows = []
    for side in others:
        pairs = list(zip(times[stock], times[side], strict=True))
        cells = [f"{before:.0f} / {after:.0f} = {before / after:.3f}x" for before, after in pairs]
        row = [f"{size}x{length}", *cells, f"{floor:.0f}", *remarks[side]]
        rows.append((row, [before / after for before, after in pairs]))
    return rows


def report(name: str, model, runtime, options) -> None:
    titles = {"0": name}
    if settings.toggle(settings.PATCH_TORCH):
        titles["1"] = f"{name}, {settings.PATCH_TORCH}=1"
    switches = [functools.partial(applying, runtime, value) for value in titles]
    measured = [measure(model, *batch, switches, options) for batch in options.batches]
    for title, table in zip(titles.values(), zip(*measured, strict=True), strict=True):
        rows, ratios = zip(*table, strict=True)
        means = [f"{geometric_mean(column):.3f}x" for column in zip(*ratios, strict=True)]
        clocks = [f"{clock} µs, stock / ours" for clock in ("GPU", "Eager")[-len(means) :]]
        headings = [title, *clocks, "Floor µs", "Calls substituted", "Logits differ by"]
        steps.print_table(headings, [*rows, ["geometric mean", *means, "", "", ""]])


def size_and_length(text: str) -> tuple[int, int]:
    size, length = map(int, text.split("x"))
    return size, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", nargs="+", choices=steps.SHAPES, default=["1b", "8b"])
    add("--batches", nargs="+", type=size_and_length, default=[(1, 512), (16, 1024), (64, 1024)])
    add("--tune", action="store_true", help="first trace these steps and measure their calls")
    add("--local", type=Path, help="a dataset to use and keep, beside the shipped one")
    add("--rounds", type=int, default=8)
    add("--bandwidth", type=float, default=3.0, help="of memory, in TB/s (3.0: an H100 SXM)")
    options = parser.parse_args()
    steps.start()
    with steps.dataset(options.local) as root:
        for name in options.sizes:
            model = steps.model_of(name)
            if options.tune:
                steps.tune(root, functools.partial(trace, model, options.batches))
            report(name, model, ApplyRuntime(root), options)


if __name__ == "__main__":
    main()
