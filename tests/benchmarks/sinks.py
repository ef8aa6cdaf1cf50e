"""Times gpt-oss's attention with sinks, against our kernel without them and against the host.

    python -m tests.benchmarks.sinks vllm_paged_decode vllm_unified_attention xqa_decode

The arguments name adapters. `server_kernels` says where vLLM and aiter are found. Both of our sides
use the configuration that is the fastest without sinks. Times are microseconds of GPU time.
"""

import itertools
import sys
from statistics import geometric_mean, median

import torch

from fib_apply import hardware
from fib_apply.adapters.base import adapters
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.through_adapter import AdapterHarness, load_host
from fib_apply.bench.scheduling.compiling import compile_all
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence.records import installed_versions
from fib_apply.kernels.launch.catalog import kernels_for
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sinks import WITH_SINKS
from fib_apply.ops.sizes import Case
from tests.benchmarks import server_kernels

SIZES, WINDOWS = ("bfloat16", 64, 8, 64, 16), (127, -1)  # its layers take turns
CASES = {
    "decode 1x4096": (GqaDecode, Case(1, (4096,))),
    "decode 16x1024": (GqaDecode, Case(16, (1024,) * 16)),
    "decode 32x4096": (GqaDecode, Case(32, (4096,) * 32)),
    "prefill 1x4096": (PagedPrefill, batch_of((4096, 4096))),
    "prefill 8x512": (PagedPrefill, batch_of(*[(512, 512)] * 8)),
}


def problems(adapter):
    """Each one's name, its harnesses without and with sinks, and its candidates."""
    arch = hardware.identify(hardware.default_index()).arch
    for (name, (kind, case)), window in itertools.product(CASES.items(), WINDOWS):
        ops = [each(*SIZES, window_left=window) for each in (kind, WITH_SINKS[kind])]
        if not adapter.serves(ops[1]):
            continue
        form = adapter.usual_forms()[-1]
        if "packed" in form.flags and case.queries:
            form = form._replace(flags=("fresh", *form.flags))
        if adapter.name == "vllm_unified_attention":  # the scratch memory that vLLM gives it
            form = form._replace(flags=(*form.flags, "split_16x16x16"))
        (kernel,) = kernels_for(ops[1], adapter.kernel_operands(ops[1]))
        candidates = [Candidate(kernel.name, kernel.digest, each) for each in kernel.space(arch)]
        harnesses = [AdapterHarness(op, form, case, for_timing=True) for op in ops]
        yield name + ", window" * (window >= 0), harnesses, candidates


def warmed(calls):
    calls[0]()
    return calls


def measure(plain, sunk, candidates):
    sides = [warmed(plain.substituted(each)) for each in candidates]
    times = [*map(median, timing.device_samples(sides, 3))]
    best = times.index(min(times))
    ours = sunk.substituted(candidates[best])
    got, expected = (sunk.results(side[0]())["output"].clone() for side in (ours, sunk.stock))
    assert not sunk.op.mismatches("output", got, expected).any()
    return [*map(median, timing.device_samples([ours, sides[best], sunk.stock], 15))]


def main():
    torch.set_grad_enabled(False)
    timing.use_side_stream()
    print(hardware.identify(hardware.default_index()).name, installed_versions())
    for adapter in map(adapters().get, sys.argv[1:]):
        getattr(server_kernels, f"load_{adapter.host.name}", int)()
        load_host(adapter.host.name)
        found, ratios = [*problems(adapter)], []
        pairs = (pair for _, *both in found for pair in itertools.product(*both))
        compile_all([step for harness, each in pairs for step in harness.launches(each)])
        print(f"\n| {adapter.name} | With sinks | Without | Host | Cost of sinks | Speedup |")
        print("|---" * 6 + "|")
        for name, harnesses, candidates in found:
            ours, without, host = times = measure(*harnesses, candidates)
            ratios.append((ours / without, host / ours))
            cells = [f"{x:.2f}" for x in times] + [f"{x:.3f}x" for x in ratios[-1]]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        means = (f"{geometric_mean(each):.3f}x" for each in zip(*ratios, strict=True))
        print(f"| geometric mean | | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
