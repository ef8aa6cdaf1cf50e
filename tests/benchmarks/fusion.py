"""GPU time of each fused kernel against its separate calls, each by the fastest kernel for it.

    python -m tests.benchmarks.fusion [--all] [MODEL ...]

The models are those of `engine`. `--all` shows every configuration's time.
"""

import argparse
import statistics

import torch

from fib_apply import hardware
from fib_apply.adapters.base import adapters
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.through_adapter import AdapterHarness, load_host
from fib_apply.bench.scheduling import compiling
from fib_apply.candidates.candidate import Candidate
from fib_apply.kernels.launch.catalog import kernels_for
from fib_apply.ops.fused import GatedGemm, NormedGatedGemm, NormedGemm, QkNormRope
from fib_apply.ops.sizes import Case
from tests.benchmarks import engine_run, steps

ROUNDS = 7


def problems(model):
    config = engine_run.COMMON | engine_run.MODELS[model]
    hidden, dim, eps = config["hidden_size"], config["head_dim"], config["rms_norm_eps"]
    heads = config["num_attention_heads"], config["num_key_value_heads"]
    qkv, up = (heads[0] + 2 * heads[1]) * dim, 2 * config["intermediate_size"]
    sizes = {
        NormedGemm("bfloat16", qkv, hidden, eps, config["model_type"] == "qwen2"): (1, 4),
        NormedGatedGemm("bfloat16", up, hidden, eps): (1, 4),
        GatedGemm("bfloat16", up, hidden): (1, 16, 64),
    }
    if config["model_type"] == "qwen3":
        sizes[QkNormRope("bfloat16", *heads, dim, eps)] = (1, 16, 256)
    return [(op, rows) for op, counts in sizes.items() for rows in counts]


def sides_of(op, rows):
    """The separate calls, and then each configuration."""
    form = next(each for each in adapters().values() if each.serves(op)).usual_forms()[0]
    harness, (kernel,) = AdapterHarness(op, form, Case(rows), for_timing=True), kernels_for(op)
    space = kernel.space(hardware.identify(hardware.default_index()).arch)
    candidates = [Candidate(kernel.name, kernel.digest, each) for each in space]
    compiling.compile_all([launch for each in candidates for launch in harness.launches(each)])
    sides = [harness.stock, *map(harness.substituted, candidates)]
    for side in sides:
        side[0]()
    return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*engine_run.MODELS])
    parser.add_argument("--all", action="store_true")
    options, table = parser.parse_args(), []
    steps.start()
    load_host("flashinfer")
    for op, rows in (each for model in options.models for each in problems(model)):
        separate, *fused = map(statistics.median, timing.device_samples(sides_of(op, rows), ROUNDS))
        table.append(
            [op.name, rows, f"{separate:.1f} / {min(fused):.1f} = {separate / min(fused):.2f}x"]
        )
        if options.all:
            print(op.name, rows, *(f"{each:.2f}" for each in (separate, *fused)), flush=True)
        torch.cuda.empty_cache()
    steps.print_table(["Chain", "Rows", "GPU µs, separate / fused"], table)


if __name__ == "__main__":
    main()
