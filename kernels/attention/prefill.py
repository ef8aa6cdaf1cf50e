"""Prefill attention: for one request, a ragged batch or a paged one.

The heads that share a KV head are packed into the rows of a tile, so that they read its keys
once, and a causal tile spans few queries. `prefill_schedule` divides the work. A
configuration with `hopper_tokens` uses Hopper's own kernel wherever that serves the call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fib_apply.errors import Declined
from fib_apply.hardware import Gpu
from fib_apply.kernels.attention import prefill_programs, prefill_schedule
from fib_apply.kernels.launch.launcher import Config, Launch
from fib_apply.ops import fp8, prefill_sizes
from fib_apply.ops.block_sparse import BlockSparse
from fib_apply.ops.prefill import PagedPrefill, Prefill, RaggedPrefill, SinglePrefill
from fib_apply.ops.prefill_sizes import Scalars
from fib_apply.ops.sinks import SinkPagedPrefill, SinkRaggedPrefill

OPS = (RaggedPrefill, SinglePrefill, BlockSparse, SinkRaggedPrefill, SinkPagedPrefill, PagedPrefill)
OP_METHODS = ("worth_splitting",)
STRIDES = ("K_PAGE_STRIDE", "K_STRIDE", "V_PAGE_STRIDE", "V_STRIDE", "V_OFFSET")
WIDEST_PART = 256  # of a value: a program's accumulators hold no more
MASK_TOKENS = 32  # a custom mask is read a word at a time
MERGE_PER_LANE = 64  # partial results that a lane holds at once


def supports(op: Prefill) -> bool:
    return op.head_dim in (64, 128, 192, 256, 512)


def refusal(op: Prefill, gpu: Gpu) -> str:
    miscompiled = op.kv_dtype and gpu.arch == "gfx950" and triton.__version__.startswith("3.4.")
    return "Triton 3.4 miscompiles fp8 prefill for gfx950" if miscompiled else ""


def launches(
    op: Prefill,
    config: Config,
    gpu: Gpu,
    tensors: tuple[Tensor, ...],
    scalars: Scalars,
    *,
    k_strides: Sequence[int],
    v_strides: Sequence[int],
    v_offset: int = 0,
    write_lse: bool = True,
    room: tuple[int, int] | None = None,
) -> list[Launch]:
    """`tensors` are the kernels' first parameters, and any tensor does for one that is unused.

    Strides are those of a page, a token and a head, and `v_offset` is the distance from `v` to the
    first value. With `room`, each call supplies its lengths: up to so many requests and queries.
    """
    if op.kv_dtype == fp8.E4M3FNUZ and gpu.arch.startswith("sm"):
        raise Declined("NVIDIA GPUs have no e4m3fnuz")
    group, dim = op.num_qo_heads // op.num_kv_heads, op.value_dim
    config = _fitted(op, config)
    rows, part = config["rows"], min(dim, WIDEST_PART)
    per_worker, (requests, queries) = op.num_kv_heads * dim // part, room or scalars[:2]
    least = config.get("least_keys", prefill_sizes.LEAST_KEYS)
    fitting = min(len(tensors[4]), 2**31 - 1) // _floats_per_share(op, rows)
    wanted = max(gpu.compute_units * config["programs_per_unit"] // per_worker, 1)
    shares = min(wanted, fitting) if scalars.most_keys >= 4 * least else 0
    single = prefill_schedule.SINGLE if isinstance(op, SinglePrefill) else prefill_schedule.RAGGED
    constants = {
        "GROUP": group,
        "KV_HEADS": op.num_kv_heads,
        "DIM": dim,
        "EXTRA_DIM": op.head_dim - dim,
        "PART": part,
        "PAGE": op.page_size if isinstance(op, PagedPrefill) else single,
        **dict(zip(STRIDES, (*k_strides[:2], *v_strides[:2], v_offset), strict=True)),
        "CAUSAL": op.causal,
        "WINDOW": op.window_left,
        "CAP": op.soft_cap,
        "ALIBI": op.alibi,
        "MASKED": op.masked,
        "SCALE_FIRST": op.soft_cap > 0 or op.alibi or scalars.sm_scale <= 0,
        "LSE": write_lse and not op.sinks,
        "SINKS": op.sinks,
        "ROWS": rows,
        "TOKENS": config["tokens"],
        "EDGES": config["edges"],
        "CLAMPED": bool(config.get("clamped")) and isinstance(op, PagedPrefill),
        "SHARES": shares,
        "LEAST": least,
        "HELD": max(4 * gpu.lanes * MERGE_PER_LANE // dim, 8),
        "PDL": config.get("pdl", 0),
    }

    def launch(kernel: Any, programs: int, options: Config) -> Launch:
        own = {name: constants[name] for name in kernel.arg_names if name in constants}
        options = {**options, "pdl": config["pdl"]} if "pdl" in config else options
        return Launch(kernel, (programs, 1, 1), tensors, 5, scalars, own, options, bool(room))

    def workers(rows: int) -> int:
        return (queries * group + requests * (rows - 1)) // rows

    if "hopper_tokens" in config and not shares and scalars.sm_scale > 0:
        from fib_apply.kernels.attention.hopper import prefill as hopper

        constants["TOKENS"] = config["hopper_tokens"]
        jobs = workers(hopper.ROWS.value) * op.num_kv_heads
        return [launch(hopper.attend, min(jobs, gpu.compute_units), hopper.OPTIONS)]
    slots = min(prefill_sizes.FINER * shares, workers(rows) * (scalars.most_keys // least))
    steps = [launch(prefill_programs.attend, (slots + workers(rows)) * per_worker, config)]
    if shares:
        merge = prefill_programs.merge_splits
        steps.append(launch(merge, slots * op.num_kv_heads, {"num_warps": 4}))
    return steps


def _fitted(op: Prefill, config: Config) -> Config:
    """Configurations are for heads of 128. Larger ones get smaller tiles, in as much memory."""
    fitted = dict(config)
    if op.head_dim > 256 or op.alibi or op.masked or op.kv_dtype:
        fitted.pop("hopper_tokens", None)
    elif op.head_dim == 256 and "hopper_tokens" in config:
        fitted["hopper_tokens"] = 64
    if op.head_dim > 128:
        fitted.pop("maxnreg", None)
        fitted.pop("waves_per_eu", None)
        fitted["tokens"] = max(config["tokens"] * 128 // triton.next_power_of_2(op.head_dim), 16)
    if op.value_dim > 128:
        fitted["num_warps"] = min(config["num_warps"], 4 if op.value_dim > 256 else 8)
        fitted["rows"] = min(config["rows"], 16 * fitted["num_warps"])
    if op.masked:
        fitted["tokens"] = min(fitted["tokens"], MASK_TOKENS)
    # A window has two edges, and a custom mask leaves no block unmasked.
    if (op.window_left >= 0 or op.masked) and config["edges"] == prefill_programs.SECOND_LOOP:
        fitted["edges"] = prefill_programs.ALWAYS.value
    return fitted


def _floats_per_share(op: Prefill, rows: int) -> int:
    return prefill_sizes.FINER * op.num_kv_heads * rows * (op.value_dim + 1)


def from_inputs(
    op: Prefill, config: Config, gpu: Gpu, inputs: Mapping[str, Any]
) -> tuple[list[Launch], tuple[Tensor, ...]]:
    q, (k, v) = inputs["q"], (fp8.as_stored(inputs[name]) for name in op.cache_names)
    out = q.new_empty(*q.shape[:2], op.value_dim)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    unused = inputs.get("qo_indptr", lse)
    table = [inputs.get(name, unused) for name in ("qo_indptr", "kv_indptr", "kv_indices")]
    last, most_keys = inputs.get("kv_last_page_len", unused), k.shape[op.layout.index("N")]
    if isinstance(op, PagedPrefill):
        last = last if op.page_size > 1 else unused.new_ones(len(unused) - 1)
        most_keys = len(inputs["kv_indices"]) * op.page_size
    split = most_keys >= 4 * config.get("least_keys", prefill_sizes.LEAST_KEYS)
    shares = triton.cdiv(gpu.compute_units * config["programs_per_unit"], op.num_kv_heads)
    partials = lse.new_empty(shares * _floats_per_share(op, config["rows"]) if split else 4)
    masks = (inputs.get(name, unused) for name in ("packed_mask", "mask_indptr"))
    counter = lse.new_zeros(1, dtype=torch.int32) if "hopper_tokens" in config else unused
    tensors = (q, k, v, out, partials, inputs.get("sinks", lse), counter, *table, last, *masks)
    batch = len(inputs["qo_indptr"]) - 1 if "qo_indptr" in inputs else 1
    lengths = (batch, len(q), most_keys, most_keys)
    scalars = Scalars(*lengths, *op.wide_strides(q, k, v), inputs["sm_scale"])
    steps = launches(
        op, config, gpu, tensors, scalars, k_strides=op.strides(k), v_strides=op.strides(v)
    )
    return steps, (out,) if op.sinks else (out, lse)
