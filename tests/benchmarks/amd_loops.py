"""Counts the main loops of our kernels and of aiter's Triton kernels, built for AMD.

    python -m tests.benchmarks.amd_loops AITER_CHECKOUT ARCH [PROBLEMS]

It needs no GPU. PROBLEMS keeps those whose name holds that text. Caches lie above 2 GiB.
"""

import dataclasses
import functools
import importlib
import math
import sys
from types import ModuleType
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fib_apply.kernels.aot import amd_loops, amd_report, trials
from fib_apply.kernels.launch import catalog, precompile
from fib_apply.ops import fp8
from fib_apply.ops.expert_layer import ExpertLayer
from fib_apply.ops.gemm import Gemm
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.mla import MlaDecode
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sizes import Case

SIZES, KEYS, WIDTH = ("bfloat16", 32, 8, 128), 4096, 4096
# The constants that give a tile's scores, weights or elements.
TILES = {
    "gqa_decode": ("QUERIES", "TOKENS"),
    "unplanned_decode": ("QUERIES", "TOKENS"),
    "prefill": ("ROWS", "TOKENS"),
    "packed_prefill": ("ROWS", "TOKENS"),
    "mla": ("ROWS", "TOKENS"),
    "gemm": ("BAND", "DEPTH"),
    "expert_layer": ("COLUMNS", "DEPTH"),
    "rmsnorm": ("ROWS", "TILE"),
}
empty = functools.partial(torch.empty, dtype=torch.bfloat16)


def in_vllms_layout(launch, run):
    """With `run` tokens' values side by side in its packed cache, or else in its flash layout."""
    given, chunk = launch.constants, math.gcd(run or 1, launch.constants["TOKENS"])
    page = given["PAGE"] if "TABLE" in given else 16
    changes = {"PAGE": page, "TABLE": True, "PAGE_STRIDE": page * 8 * 128, "FRESH": False}
    if run:
        changes |= {"RUN": run, "CHUNK": chunk, "V_RUN": run, "V_CHUNK": chunk, "CLAMPED": True}
        changes |= {"HEAD_STRIDE": page * 128, "PEELED": "peeled" in launch.config}
    tensors = [*launch.tensors[:8], launch.tensors[6], *launch.tensors[9:]]  # with int32 lengths
    constants = {name: changes.get(name, value) for name, value in given.items()}
    return dataclasses.replace(launch, tensors=tensors, constants=constants)


def ours(arch, name, op, case, run=None):
    """The default, and the configuration with the fewest instructions if that is another."""
    kernel, gpu = catalog.kernels()[f"fib_apply.{name}"], amd_report.ARCHITECTURES[arch].gpu
    built = {}
    for number, config in enumerate(kernel.space(arch)):
        if number and "decode" in name and config["num_warps"] > 1:  # which are always longer
            continue
        trial = trials.TrialBuild(kernel, op, case, config, number, large=bool(case.lengths))
        launches = trial.launches(gpu, trial.placed(trial.inputs()))[0]
        launch = next(x for x in launches if set(TILES[name]) <= x.constants.keys())
        launch = launch if run is None else in_vllms_layout(launch, run)
        binary = amd_report.build(arch, precompile.Recipe.of(launch))
        built[f"{name} #{number}"] = binary, [launch.constants[x] for x in TILES[name]]
    best = min(built, key=lambda label: per_1024(*built[label]))
    return {label: built[label] for label in (f"{name} #0", best)}


def load_aiter(checkout, arch):
    """Without the packages' own files, which need ROCm."""
    for name in ("", ".ops", ".ops.triton", ".ops.triton._triton_kernels.flash_attn_triton_amd"):
        package = sys.modules[f"aiter{name}"] = ModuleType(f"aiter{name}")
        package.__path__ = [f"{checkout}/aiter{name.replace('.', '/')}"]
    sys.modules["aiter.ops.triton.quant"] = mock.Mock()
    guard = sys.modules["aiter.jit.utils.torch_guard"] = ModuleType("torch_guard")
    guard.torch_compile_guard = lambda **_: lambda function: function
    units = amd_report.ARCHITECTURES[arch].gpu.compute_units
    aiter("utils.device_info").get_num_sms = lambda: units


def aiter(module):
    return importlib.import_module(f"aiter.ops.triton.{module}")


def theirs(arch, call, tile):
    """Its own launcher picks the kernel and the tiles. The first launch is the one that counts."""
    built, run = [], JITFunction.run

    def build(kernel, *args, grid, warmup, **options):
        if not built:
            compiled = run(kernel, *args, grid=grid, warmup=True, **options)
            given = dict(zip(kernel.arg_names, args, strict=False)) | options
            built.append((amd_report.Binary.of(arch, compiled), [given[name] for name in tile]))

    with mock.patch.object(JITFunction, "run", build):
        call()
    return built[0]


def packed(op):
    """Keys, and values whose tokens are interleaved."""
    vector, pages = 16 // op.cache_dtype.itemsize, (1 << 22) // op.page_size
    keys = empty(pages, 8, 128 // vector, op.page_size, vector, dtype=op.cache_dtype)
    return keys, keys.view(pages, 8, -1, 128, vector)


def attention(op, batch, queries, shuffled=False):
    q = empty(batch * queries, 32, 128)
    page, scale = op.page_size, torch.ones(1) if op.kv_dtype else None
    cache = empty((1 << 22) // page, page, 8, 128, dtype=op.cache_dtype)
    starts, lengths = torch.arange(batch + 1).int() * queries, torch.full((batch,), KEYS).int()
    mask = (0.1, True, (-1, -1), lengths.new_zeros(batch, KEYS // page), 0, None, scale, scale)
    attend = aiter("attention.unified_attention").unified_attention
    caches = packed(op) if shuffled else (cache, cache)
    attend(q, *caches, q, starts, queries, lengths, KEYS, *mask, shuffled_kv_cache=shuffled)


def packed_prefill(op):
    q, new, (k, v), one = empty(KEYS, 32, 128), empty(KEYS, 8, 128), packed(op), torch.ones(1)
    table = torch.zeros(1, KEYS).int(), torch.arange(2).int(), torch.ones(1).int()
    attend = aiter("attention.pa_prefill").context_attention_fwd
    attend(q, new, new, q, "auto", k, v.view(len(v), 8, 128, -1), *table, KEYS, one, one)


def latent_attention():
    cache, table = empty(1 << 22, 1, 576), (torch.arange(17).int(), torch.zeros(16).int())
    tensors = (empty(16, 16, 576), cache, cache[..., :512], empty(16, 16, 512), *table, None)
    attend = aiter("attention.mla_decode_rope").decode_attention_fwd_grouped_rope
    attend(*tensors, 512, 64, None, None, torch.empty(16, 16, 8, 513), 8, 0.1)


def product(rows):
    aiter("gemm.basic.gemm_a16w16").gemm_a16w16(empty(rows, WIDTH), empty(WIDTH, WIDTH))


def experts(op, tokens):
    config = aiter("utils.moe_config_utils").get_optimal_moe_config(torch.bfloat16, M=tokens)
    n, k, index = 2 * op.intermediate_size, op.hidden_size, torch.zeros(KEYS).int()
    tensors = empty(tokens, k), empty(op.num_experts, n, k), empty(tokens, op.top_k, n)
    routing = torch.empty(tokens, op.top_k), torch.zeros(tokens, op.top_k).int(), *[index] * 3
    options = (False, op.top_k, tl.bfloat16, False, False, False)
    aiter("moe.moe_op").fused_moe(*tensors, None, None, None, *routing, *options, config=config)


def norm():
    aiter("normalization.rmsnorm").rms_norm(empty(64, WIDTH), empty(WIDTH), 1e-6)


def problems(arch):
    """Each one's name, our kernel with its op and case, aiter's call, and that one's tile."""
    call, scores = functools.partial, ("BLOCK_M", "TILE_SIZE")
    narrow = fp8.E4M3FNUZ if arch == "gfx942" else fp8.E4M3FN
    for page, cache in ((1, ""), (16, ""), (64, ""), (16, narrow), (64, narrow)):
        op, name = (
            GqaDecode(*SIZES, page, kv_dtype=cache),
            f"pages of {page}" + ", fp8" * bool(cache),
        )
        case, plain = Case(16, (page,) * 16), call(attention, op, 16, 1)
        yield f"Decode, {name}", ("gqa_decode", op, case), plain, scores
        yield f"Decode, flash layout, {name}", ("unplanned_decode", op, case, 0), plain, scores
        runs = {"packed": page, "interleaved": 16 // op.cache_dtype.itemsize} if page > 1 else {}
        for layout, run in runs.items():
            own = "unplanned_decode", op, case, run
            yield f"Decode, {layout}, {name}", own, call(plain, shuffled=True), scores
    op, case = PagedPrefill(*SIZES, 16), batch_of((64, 64))
    yield "Prefill, pages of 16", ("prefill", op, case), call(attention, op, 2, KEYS), scores
    own, tile = ("packed_prefill", op, case, 16), ("BLOCK_M", "BLOCK_N")
    yield "Prefill, packed, pages of 16", own, call(packed_prefill, op), tile
    op, case = MlaDecode("bfloat16", 16, 1), Case(16, (1,) * 16)
    yield "MLA decode", ("mla", op, case), latent_attention, ("BLOCK_H", "BLOCK_N")
    op, weights = Gemm("bfloat16", WIDTH, WIDTH), ("BLOCK_SIZE_N", "BLOCK_SIZE_K")
    yield "Dense product", ("gemm", op, Case(16)), call(product, 16), weights
    op = ExpertLayer("bfloat16", 8, 2, 2048, 768)
    yield "Expert layer", ("expert_layer", op, Case(16)), call(experts, op, 16), weights
    yield "RMS norm", ("rmsnorm", RMSNorm("bfloat16", WIDTH, 1e-6), Case(64)), norm, ["BLOCK_SIZE"]


def counts(binary):
    return binary.main_loop or amd_loops.whole(binary.assembly)


def per_1024(binary, tile):
    return round(counts(binary).instructions * binary.waves * 1024 / math.prod(tile))


def main():
    checkout, arch, *wanted = sys.argv[1:]
    triton.runtime.driver.set_active(precompile._AbsentDriver(GPUTarget("hip", arch, 64)))
    load_aiter(checkout, arch)
    print(f"{arch}, Triton {triton.__version__}\n")
    print("| Problem | Kernel | Tile | Instructions | For 1,024 | Branches | Barriers | Waits |")
    print("|---" * 8 + "|")
    for problem, own, call, tile in problems(arch):
        if wanted and not any(text in problem for text in wanted):
            continue
        rows = ours(arch, *own) | {"aiter": theirs(arch, call, tile)}
        for label, (binary, sizes) in rows.items():
            loop, shape = counts(binary), "×".join(map(str, sizes))
            cells = (problem, label, shape, loop.instructions, per_1024(binary, sizes))
            print(
                "|", " | ".join(map(str, (*cells, loop.branches, loop.barriers, loop.waits))), "|"
            )


if __name__ == "__main__":
    main()
