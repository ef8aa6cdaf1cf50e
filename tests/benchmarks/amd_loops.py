"""Counts the main loops of our attention and of aiter's Triton attention, built for AMD.

    python -m tests.benchmarks.amd_loops AITER_CHECKOUT ARCH

It needs no GPU. It has 32 query and 8 KV heads of 128, bfloat16 queries, and caches above 2 GiB.
"""

import sys
from types import ModuleType

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fib_apply.kernels.aot import amd_report, trials
from fib_apply.kernels.launch import catalog, precompile
from fib_apply.ops import fp8
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case

SIZES, KEYS = ("bfloat16", 32, 8, 128), 4096


def ours(arch, name, op, case, number=0):
    kernel = catalog.kernels()[f"fib_apply.{name}"]
    trial = trials.TrialBuild(kernel, op, case, kernel.space(arch)[number], number, large=True)
    gpu = amd_report.ARCHITECTURES[arch].gpu
    launch = trial.launches(gpu, trial.placed(trial.inputs()))[0][0]
    tile = launch.constants.get("ROWS") or launch.constants["QUERIES"], launch.constants["TOKENS"]
    return amd_report.build(arch, precompile.Recipe.of(launch)), tile


def load_aiter(checkout, arch):
    """Without the packages' own files, which need ROCm."""
    for name in ("", ".ops", ".ops.triton", ".ops.triton._triton_kernels.flash_attn_triton_amd"):
        package = sys.modules[f"aiter{name}"] = ModuleType(f"aiter{name}")
        package.__path__ = [f"{checkout}/aiter{name.replace('.', '/')}"]
    from aiter.ops.triton.utils import device_info

    device_info.get_num_sms = lambda: amd_report.ARCHITECTURES[arch].gpu.compute_units
    from aiter.ops.triton.attention.unified_attention import unified_attention

    return unified_attention


def theirs(arch, attend, op, batch, queries):
    """Its own launcher picks the kernel and the tiles. The first launch is the attention."""
    built, run = [], JITFunction.run

    def build(kernel, *args, grid, warmup, **options):
        if not built:
            compiled = run(kernel, *args, grid=grid, warmup=True, **options)
            tile = options["BLOCK_M"], options["TILE_SIZE"]
            built.append((amd_report.Binary.of(arch, compiled), tile))

    q = torch.empty(batch * queries, 32, 128, dtype=torch.bfloat16)
    page, scale = op.page_size, torch.ones(1) if op.kv_dtype else None
    cache = q.new_empty((1 << 22) // page, page, 8, 128, dtype=op.cache_dtype)
    starts, lengths = torch.arange(batch + 1).int() * queries, torch.full((batch,), KEYS).int()
    table = lengths.new_zeros(batch, KEYS // page)
    JITFunction.run = build
    try:
        mask = (0.1, True, (-1, -1), table, 0, None, scale, scale)
        attend(q, cache, cache, q, starts, queries, lengths, KEYS, *mask)
    finally:
        JITFunction.run = run
    return built[0]


def per_scores(binary, tile):
    return round(binary.main_loop.instructions * binary.waves * 1024 / (tile[0] * tile[1]))


def main():
    checkout, arch = sys.argv[1:]
    triton.runtime.driver.set_active(precompile._AbsentDriver(GPUTarget("hip", arch, 64)))
    attend = load_aiter(checkout, arch)
    rows = {}
    narrow = fp8.E4M3FNUZ if arch == "gfx942" else fp8.E4M3FN
    for page, cache in ((1, ""), (16, ""), (64, ""), (16, narrow), (64, narrow)):
        op, case = GqaDecode(*SIZES, page, kv_dtype=cache), Case(16, (page,) * 16)
        problem = f"Decode, pages of {page}" + ", fp8" * bool(cache)
        for name in ("gqa_decode", "unplanned_decode"):
            space = catalog.kernels()[f"fib_apply.{name}"].space(arch)
            one_wave = (n for n, config in enumerate(space) if config["num_warps"] == 1)
            built = {n: ours(arch, name, op, case, n) for n in (0, *one_wave)}
            for n in (0, min(built, key=lambda n: per_scores(*built[n]))):
                rows[problem, f"{name} #{n}"] = built[n]
        rows[problem, "aiter"] = theirs(arch, attend, op, 16, 1)
    op, case = PagedPrefill(*SIZES, 16), batch_of((64, 64))
    rows["Prefill, pages of 16", "prefill #0"] = ours(arch, "prefill", op, case)
    rows["Prefill, pages of 16", "aiter"] = theirs(arch, attend, op, 2, KEYS)
    print(f"{arch}, Triton {triton.__version__}\n")
    counts = "Instructions | For 1,024 scores | Branches | Barriers | Waits"
    print(f"| Problem | Kernel | Tile | {counts} |")
    print("|---" * 8 + "|")
    for (problem, name), (binary, tile) in rows.items():
        loop = binary.main_loop
        cells = (
            problem,
            name,
            "×".join(map(str, tile)),
            loop.instructions,
            per_scores(binary, tile),
        )
        print("|", " | ".join(map(str, (*cells, loop.branches, loop.barriers, loop.waits))), "|")


if __name__ == "__main__":
    main()
