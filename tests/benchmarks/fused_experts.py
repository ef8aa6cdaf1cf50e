"""Times the servers' expert layer against its floor, and against vLLM's Triton kernel.

    VLLM_SOURCE=unpacked/wheel python -m tests.benchmarks.fused_experts

GPU time in graph replays, with cold weights and Qwen3-30B-A3B's sizes. Each shape gets our fastest
configuration for it. vLLM's compiled ops are not needed, and its side is less than its whole layer:
its two products in their default configuration, flashinfer's activation and torch's sum. Its sort
of the tokens, and in fp8 its rounding of the activations, are done beforehand and are not timed.
"""

import argparse
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import triton.language as tl

from fib_apply import hardware
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.candidates.by_name import launches_of
from fib_apply.evidence.records import installed_versions
from fib_apply.kernels.launch.launcher import bind
from fib_apply.ops import fp8
from fib_apply.ops.fused_experts import FusedExperts
from fib_apply.ops.sizes import Case
from tests.benchmarks import server_kernels
from tests.benchmarks.experts import BYTES_PER_MICROSECOND, fastest, table, times_of

PLAIN = FusedExperts("bfloat16", 128, 8, 2048, 768)
LAYERS = {"bf16": PLAIN, "fp8": replace(PLAIN, fp8_dtype=fp8.E4M3FN, quantised=True)}
# Among how many experts a token chooses, and the numbers of tokens.
ROUTINGS = {"random": (128, (1, 4, 16, 64)), "alike": (8, (8, 64)), "prefill": (128, (512, 4096))}


def aligned(ids, experts: int, tile: int):
    """As from vLLM's sort: the pairs by expert in whole tiles, each tile's expert, the end."""
    pairs = ids.flatten()
    if 4 * len(pairs) <= experts:  # then it does not sort
        return None, pairs, pairs.new_tensor([len(pairs) * tile])
    counts = torch.bincount(pairs, minlength=experts)
    tiles = -(-counts // tile)
    order = pairs.argsort(stable=True)
    gaps = tiles * tile - counts
    places = torch.arange(len(pairs), device=ids.device) + (gaps.cumsum(0) - gaps)[pairs[order]]
    listed = pairs.new_full((len(pairs) + experts * (tile - 1),), len(pairs))
    listed[places] = order.int()
    owners = torch.nn.functional.pad(torch.repeat_interleave(tiles), (0, len(listed) // tile))
    return listed, owners.int(), pairs.new_tensor([tiles.sum() * tile])


def vllm_layer(vllm, op: FusedExperts, inputs):
    import flashinfer

    x, ids, shares, gate_up, down, *scales = inputs.values()
    gate_up_scale, down_scale, x_scale = scales or [None] * 3
    kind, blocks = ("fp8_w8a8", [128, 128]) if scales else (None, None)
    sizes = op.num_experts, op.intermediate_size, op.hidden_size, op.top_k
    config = vllm.get_default_config(len(x), *sizes, kind, blocks)
    routing = aligned(ids, op.num_experts, config["BLOCK_SIZE_M"])
    both, results = (shares.new_empty(*ids.shape, w.shape[1]).bfloat16() for w in (gate_up, down))
    rounded = shares.new_ones(ids.numel(), op.intermediate_size).to(down.dtype)
    inner_scale = shares.new_ones(ids.numel(), op.intermediate_size // 128) if scales else None
    rest = config, tl.bfloat16, bool(scales), False, False, False, False, blocks
    product = vllm.invoke_fused_moe_triton_kernel

    def layer():
        product(x, gate_up, both, x_scale, gate_up_scale, None, *routing, False, op.top_k, *rest)
        inner = flashinfer.silu_and_mul(both.flatten(0, 1))
        inner = rounded if scales else inner
        product(inner, down, results, inner_scale, down_scale, shares, *routing, True, 1, *rest)
        return results.sum(1)

    return layer


def row(vllm, op: FusedExperts, case: Case):
    torch.manual_seed(case.rows)
    harness = OpHarness(op, op.reference, case, for_timing=True)
    inputs, ours = harness.values, harness.substituted(fastest(harness, "fused_experts"))
    theirs = [vllm_layer(vllm, op, each) for each in (inputs, *op.rotations(inputs))]
    (expected,) = op.reference(inputs)
    for got in [ours[0]()[0], *([] if op.fp8_dtype else [theirs[0]()])]:
        assert not op.mismatches("output", got, expected).any()
    stock, time = times_of([theirs, ours])
    each_expert = inputs["gate_up_weights"][0].nbytes + inputs["down_weights"][0].nbytes
    floor = len(inputs["topk_ids"].unique()) * each_expert / BYTES_PER_MICROSECOND
    return [stock, time, floor], [stock / time, time / floor]


def profile(op: FusedExperts, case: Case) -> str:
    """What each launch adds to the time of those before it, since launches overlap."""
    harness = OpHarness(op, op.reference, case, for_timing=True)
    best, sets = fastest(harness, "fused_experts"), [harness.values, *op.rotations(harness.values)]
    groups = [launches_of(best, op, [*each.values()])[0] for each in sets]
    ends = range(1, len(groups[0]) + 1)
    sides = [[partial(bind(each[:end]), *each[0].tensors) for each in groups] for end in ends]
    added = (later - earlier for earlier, later in pairwise([0, *times_of(sides)]))
    steps = zip(groups[0], added, strict=True)
    return ", ".join(f"{step.kernel.fn.__name__} {us:.1f}" for step, us in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=[*ROUTINGS])
    routings = parser.parse_args().routings
    torch.set_grad_enabled(False)
    timing.use_side_stream()
    print(hardware.identify(hardware.default_index()).name, installed_versions())
    vllm = server_kernels.load_vllm_alone("model_executor.layers.fused_moe.fused_moe")
    vllm.resolve_moe_use_td = lambda: False
    vllm.enable_swap_ab = lambda rows, columns: rows < 64 <= columns  # its rule on Hopper
    heads = ["vLLM", "Ours", "Floor", "Against vLLM", "Over the floor"]
    for routing in routings:
        among, counts = ROUTINGS[routing]
        for name, op in LAYERS.items():
            rows = ((n, row(vllm, op, Case(n, (among,) * n))) for n in counts)
            table([f"Tokens, {name}, {routing}", *heads], rows)
            most = Case(counts[-1], (among,) * counts[-1])
            print(f"\nMicroseconds at {most.rows} tokens: {profile(op, most)}")


if __name__ == "__main__":
    main()
