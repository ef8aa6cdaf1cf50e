"""Solutions with the faults that kernels really have. Each alters a right solution in one way.

A fault is a function of an op, a right solution and the inputs by name. None of them looks at
whether it is being given an edge.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fib_apply.ops import fp8
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.expert_layer import ExpertLayer
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.grouped_gemm import GroupedGemm
from fib_apply.ops.merge import Merge
from fib_apply.ops.mla import Mla
from fib_apply.ops.prefill import PagedPrefill, Prefill, RaggedPrefill, SinglePrefill
from fib_apply.ops.rope import CachedRope
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sampling import Sampling
from fib_apply.ops.scaled_gemm import ScaledGemm
from fib_apply.ops.single_decode import SingleDecode

SPECIAL, OUTLIER, DEGENERATE = "Special and extreme values", "Outliers", "Degenerate sizes"
STALE, FAR, UNASKED = "Stale memory", "Large offsets", "Outputs that were not asked for"
PAGED = (GqaDecode, Mla, PagedPrefill)
ATTENTION = (GqaDecode, Mla, Prefill, SingleDecode)
BLOCK = 64


class Fault(NamedTuple):
    kind: str
    fits: Callable  # whether an op can have it
    run: Callable


FAULTS = {}


def fault(kind, *types, when=lambda op: True):
    def register(run):
        FAULTS[run.__name__] = Fault(kind, lambda op: isinstance(op, types) and when(op), run)
        return run

    return register


def solution_of(op, run=lambda op, right, inputs: right(inputs)):
    """A function of the definition's inputs. Without a fault, it is right."""
    names = op.definition()["inputs"]

    def right(inputs):
        return append(op, inputs) if isinstance(op, AppendPagedKV) else op.reference(inputs)

    return lambda *values: tuple(run(op, right, dict(zip(names, values, strict=True))))


def append(op, inputs, write=lambda old, new: new):
    """In place, since the reference would copy a whole far cache."""
    positions, size = inputs["positions"], op.page_size
    pages = inputs["kv_indices"][inputs["kv_indptr"][inputs["batch_indices"]] + positions // size]
    for cache, new in (("k_cache", "append_key"), ("v_cache", "append_value")):
        slots, at = inputs[cache].movedim(1 + op.layout.index("N"), 1), (pages, positions % size)
        slots[at] = write(slots[at], inputs[new])
    return inputs["k_cache"], inputs["v_cache"]


def first(inputs):
    """An input in fp8 has its special values in its scales."""
    return "hidden_scale" if "hidden_scale" in inputs else next(iter(inputs))


def values_of(inputs):
    return next(inputs[name] for name in ("v_cache", "ckv_cache", "v") if name in inputs)


def times_zero(results, tensor):
    """What is left of loading `tensor` and giving it a weight of zero."""
    return results[0] + (0 * fp8.as_stored(tensor).float()).sum().to(results[0]), *results[1:]


def computes_rows(op):
    return not isinstance(op, AppendPagedKV | Sampling) or getattr(op, "function", "") == "softmax"


def takes_16_bits(op):
    return not isinstance(op, ScaledGemm) and not getattr(op, "quantised", False)


@fault(OUTLIER, RowOp, GroupedGemm, ExpertLayer, *ATTENTION, when=takes_16_bits)
def saturates_at_the_range_of_float16(op, right, inputs):
    caches = op.overwrites if isinstance(op, AppendPagedKV) else ()
    wide = [n for n, x in inputs.items() if getattr(x, "dtype", None) == torch.bfloat16]
    return right(inputs | {n: inputs[n].clamp(-65280, 65280) for n in wide if n not in caches})


@fault(STALE, RowOp, GroupedGemm, ExpertLayer, Sampling, when=computes_rows)
def masks_other_rows_by_multiplying(op, right, inputs):
    return times_zero(right(inputs), inputs[first(inputs)])


@fault(SPECIAL, RowOp, GroupedGemm, ExpertLayer, when=lambda op: not isinstance(op, AppendPagedKV))
def divides_each_row_by_its_greatest_element(op, right, inputs):
    x = inputs[name := first(inputs)]
    scale = x.double().abs().amax(-1, keepdim=True)
    return right(inputs | {name: (x.double() / scale * scale).to(x.dtype)})


@fault(SPECIAL, CachedRope)
def takes_position_zero_for_padding(op, right, inputs):
    skipped = (inputs["positions"] == 0)[:, None, None]
    return [inputs[n].where(skipped, x) for n, x in zip("qk", right(inputs), strict=True)]


@fault(STALE, AppendPagedKV)
def blends_with_the_old_slot(op, right, inputs):
    return append(op, inputs, lambda old, new: old * 0 + new)


@fault(SPECIAL, AppendPagedKV)
def replaces_infinities(op, right, inputs):
    return append(op, inputs, lambda old, new: new.nan_to_num())


@fault(FAR, *PAGED, AppendPagedKV, GroupedGemm, when=lambda op: bool(op.looked_up))
def has_32_bit_offsets(op, right, inputs):
    cache, table = next(iter(op.looked_up.items()))
    page = inputs[cache].stride(0)
    return right(inputs | {table: (inputs[table].long() * page).int() // page})


@fault(STALE, *PAGED, when=lambda op: op.page_size > 1 and op.kind != "gqa_block_sparse")
def gives_unused_slots_a_weight_of_zero(op, right, inputs):
    return times_zero(right(inputs), values_of(inputs)[inputs["kv_indices"].long()])


@fault(STALE, *PAGED)
def reads_page_zero_for_masked_tokens(op, right, inputs):
    return times_zero(right(inputs), values_of(inputs)[0])


@fault(STALE, RaggedPrefill)
def reads_a_tile_past_the_last_key(op, right, inputs):
    last = inputs["qo_indptr"].diff().nonzero().max()
    return times_zero(right(inputs), inputs["v"][inputs["kv_indptr"][last + 1] :][:BLOCK])


@fault(SPECIAL, *ATTENTION)
def starts_the_running_maximum_at_zero(op, right, inputs):
    output, lse = right(inputs)
    vanished = (lse.exp2() == 0) & lse.isfinite()
    return output.masked_fill(vanished[..., None], 0), lse.masked_fill(vanished, -math.inf)


@fault(DEGENERATE, *PAGED, RaggedPrefill, when=lambda op: "causal" not in op.name)
def divides_by_the_sum_of_no_weights(op, right, inputs):
    output, lse = right(inputs)
    return output.masked_fill(lse.isinf()[..., None], math.nan), lse


@fault(DEGENERATE, Mla, PagedPrefill, RaggedPrefill, when=lambda op: "causal" in op.name)
def stops_at_a_request_without_queries(op, right, inputs):
    output, lse = right(inputs)
    starts = inputs["qo_indptr"]
    output[min(starts[:-1][starts.diff() == 0].tolist(), default=len(output)) :] = 0
    return output, lse


@fault(SPECIAL, SinglePrefill, when=lambda op: op.masked)
def masks_with_a_finite_score(op, right, inputs):
    output, lse = right(inputs)
    mean = inputs["v"].float().mean(0).to(output.dtype)
    return mean.where(lse.isinf()[..., None], output), lse


@fault(UNASKED, *ATTENTION)
def gives_a_natural_lse(op, right, inputs):
    output, lse = right(inputs)
    return output, lse * math.log(2)


@fault(DEGENERATE, Merge)
def subtracts_infinity_from_itself(op, right, inputs):
    v, s = right(inputs)
    return (v.float() * (s - s).exp2()[..., None]).to(v.dtype), s


@fault(SPECIAL, Merge)
def clamps_the_lse(op, right, inputs):
    return right({n: x.clamp(min=-1e4) if n[0] == "s" else x for n, x in inputs.items()})


@fault(STALE, GroupedGemm)
def multiplies_rows_in_no_segment(op, right, inputs):
    indptr = inputs["seg_indptr"].clone()
    indptr[-1] = len(inputs["x"])
    return right(inputs | {"seg_indptr": indptr})


@fault(DEGENERATE, GroupedGemm)
def launches_too_few_tiles_for_one_long_segment(op, right, inputs):
    (output,), indptr = right(inputs), inputs["seg_indptr"].tolist()
    most = 2 * len(output) // (len(indptr) - 1)
    for start, end in itertools.pairwise(indptr):
        output[start + most : end] = 0
    return [output]


@fault(STALE, ExpertLayer)
def gives_other_experts_a_weight_of_zero(op, right, inputs):
    return times_zero(right(inputs), inputs["down_weights"])


@fault(SPECIAL, ExpertLayer)
def clamps_ids(op, right, inputs):
    return right(inputs | {"topk_ids": inputs["topk_ids"].clamp(0, op.num_experts - 1)})


@fault(DEGENERATE, ExpertLayer)
def counts_a_repeated_expert_once(op, right, inputs):
    ids = inputs["topk_ids"]
    return right(inputs | {"topk_ids": ids.masked_fill((ids == ids.cummax(1)[0].roll(1, 1)), -1)})


@fault(SPECIAL, Sampling, when=lambda op: op.function == "softmax")
def rescales_each_block_by_its_own_maximum(op, right, inputs):
    blocks = (inputs["logits"].double() / inputs["temperature"]).split(BLOCK, 1)
    tops = [block.amax(1, keepdim=True) for block in blocks]
    top = torch.stack(tops).amax(0)
    parts = torch.cat(
        [(x - t).exp() * (t - top).exp() for x, t in zip(blocks, tops, strict=True)], 1
    )
    return [(parts / parts.sum(1, keepdim=True)).float()]


@fault(SPECIAL, Sampling, when=lambda op: op.source == "logits")
def pads_rows_with_a_finite_logit(op, right, inputs):
    wider = torch.nn.functional.pad(inputs["logits"], (0, 1), value=-100)
    (result,) = right(inputs | {"logits": wider})
    return [result if op.draws else result[:, :-1]]


@fault(SPECIAL, Sampling, when=lambda op: "top_p" in op.thresholds or "min_p" in op.thresholds)
def bounds_its_threshold(op, right, inputs):
    if "min_p" in inputs:
        return right(inputs | {"min_p": min(inputs["min_p"], 0.1)})
    return right(inputs | {"top_p": torch.as_tensor(inputs["top_p"]).clamp(min=0.5)})


@fault(DEGENERATE, Sampling, when=lambda op: op.source == "probs")
def needs_two_tokens(op, right, inputs):
    """As a search for a pivot between the least and the greatest chance does."""
    (result,) = right(inputs)
    result[(inputs["probs"] > 0).sum(1) < 2] = 0
    return [result]
