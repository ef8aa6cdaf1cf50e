"""Times the grouped product against flashinfer and torch, and the expert layer against its floor.

    python -m tests.benchmarks.experts
    python -m tests.benchmarks.experts --forced

GPU time in graph replays, with cold weights. Apply acts on the shipped evidence. With --forced,
each shape gets the shipped kernel's fastest configuration for it, whether that wins or loses.
"""

import argparse
import functools
import itertools
import tempfile
from statistics import geometric_mean, median

import torch

import fib_apply
from fib_apply import hardware
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.bench.scheduling.compiling import compile_all
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence.records import installed_versions
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.sizes import Case
from tests.benchmarks import against_flashinfer
from tests.benchmarks.suites import experts

ROUNDS = 9
BYTES_PER_MICROSECOND = 3e6  # what an H100 reads
TOKENS = (1, 2, 4, 8, 16, 32, 64)
LAYER = experts.LAYER


def torch_layer(hidden_states, topk_ids, topk_weights, gate_up_weights, down_weights):
    """As MegaBlocks and Megatron do it: sort, two grouped products, and put back."""
    chosen, order = topk_ids.flatten().sort()
    every = torch.arange(len(down_weights), device=chosen.device)
    ends = torch.searchsorted(chosen, every, right=True, out_int32=True)
    rows = hidden_states[order // topk_ids.shape[1]]
    gate, up = torch._grouped_mm(rows, gate_up_weights.mT, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down_weights.mT, offs=ends)
    results = torch.empty_like(results).index_copy_(0, order, results).view(*topk_ids.shape, -1)
    return (results * topk_weights[:, :, None]).sum(1).to(hidden_states.dtype)


def times_of(sides) -> list[float]:
    for side in sides:
        side[0]()
    return [*map(median, timing.device_samples(sides, ROUNDS))]


def require_hits(call) -> None:
    """Under capture too, or a figure would be flashinfer's or torch's own."""
    against_flashinfer.settle(call)
    before = fib_apply.stats()["hits"]
    timing.capture(call)
    assert fib_apply.stats()["hits"] > before, "not substituted: is there evidence for this GPU?"


def grouped_row(shape, forced: bool):
    sides, setup = against_flashinfer.sides_of(shape)
    if forced:
        against_flashinfer.force(shape, sides[0], setup)
    against_flashinfer.check(shape, sides, setup)
    require_hits(sides[0][0])
    theirs = [
        functools.partial(torch._grouped_mm, x, weights.mT, offs=given["seg_indptr"][1:].int())
        for (_, x, weights, *_), given in setup.calls
    ]
    ours, stock, torchs = times_of([*sides[:2], theirs])
    touched = sum(map(bool, shape.case.lengths)) * setup.inputs["weights"][0].nbytes
    floor = touched / BYTES_PER_MICROSECOND
    return [stock, torchs, ours, floor], [stock / ours, min(stock, torchs) / ours]


def fastest(harness: OpHarness, stem: str = "expert_layer") -> Candidate:
    kernel, gpu = kernels()[f"fib_apply.{stem}"], hardware.identify(hardware.default_index())
    candidates = [Candidate(kernel.name, kernel.digest, each) for each in kernel.space(gpu.arch)]
    compile_all([launch for each in candidates for launch in harness.launches(each)])
    times = times_of([*map(harness.substituted, candidates)])
    return candidates[times.index(min(times))]


def layer_row(case: Case, forced: bool):
    torch.manual_seed(case.rows)
    harness = OpHarness(LAYER, LAYER.reference, case, for_timing=True)
    inputs = harness.values
    sets = [inputs, *LAYER.rotations(inputs)]
    theirs, ours = (
        [functools.partial(function, *each.values()) for each in sets]
        for function in (torch_layer, fib_apply.apply(LAYER.name)(torch_layer))
    )
    if forced:
        ours = harness.substituted(fastest(harness))
    else:
        require_hits(ours[0])
    got = ours[0]()[0] if forced else ours[0]()
    assert not LAYER.mismatches("output", got, LAYER.reference(inputs)[0]).any()
    torchs, time = times_of([theirs, ours])
    each_expert = inputs["gate_up_weights"][0].nbytes + inputs["down_weights"][0].nbytes
    floor = len(inputs["topk_ids"].unique()) * each_expert / BYTES_PER_MICROSECOND
    return [torchs, time, floor], [torchs / time, time / floor]


def table(heads: list[str], rows) -> None:
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    found = []
    for name, (times, ratios) in rows:
        cells = [*(f"{us:.1f}" for us in times), *(f"{ratio:.2f}x" for ratio in ratios)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        found.append(ratios)
    means = (f"{geometric_mean(column):.3f}x" for column in zip(*found, strict=True))
    print(f"| geometric mean {'| ' * len(times)}| {' | '.join(means)} |")


def report(forced: bool) -> None:
    shapes = [*experts.grouped(None), *experts.grouped_uneven(None)]
    heads = ["flashinfer", "torch", "Ours", "Floor", "Against flashinfer", "Against the faster"]
    for group, members in itertools.groupby(shapes, key=lambda shape: shape.group):
        table([f"Rows, {group}", *heads], ((x.name, grouped_row(x, forced)) for x in members))
    heads = ["torch", "Ours", "Floor", "Against torch", "Over the floor"]
    for group, among in (("random routing", LAYER.num_experts), ("routed alike", LAYER.top_k)):
        counts = TOKENS if among > LAYER.top_k else (8, 64)
        rows = ((n, layer_row(Case(n, (among,) * n), forced)) for n in counts)
        table([f"Tokens, expert layer, {group}", *heads], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forced", action="store_true")
    options = parser.parse_args()
    import flashinfer  # noqa: F401

    torch.set_grad_enabled(False)
    timing.use_side_stream()
    print(hardware.identify(hardware.default_index()).name, installed_versions())
    with tempfile.TemporaryDirectory() as root, fib_apply.enable_apply(root):
        report(options.forced)


if __name__ == "__main__":
    main()
