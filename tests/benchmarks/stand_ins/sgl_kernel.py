"""Stand-ins, of one launch each, for the two compiled functions that mini-sglang's experts need."""

import triton
import triton.language as tl


@triton.jit
def _choose(shares, ids, logits, EXPERTS: tl.constexpr, K: tl.constexpr, NORMALISE: tl.constexpr):
    token, experts, choices = tl.program_id(0), tl.arange(0, EXPERTS), tl.arange(0, K)
    left = tl.softmax(tl.load(logits + token * EXPERTS + experts), 0)
    chances, chosen = tl.zeros([K], tl.float32), tl.zeros([K], tl.int32)
    for choice in tl.static_range(K):
        chance, best = tl.max(left, 0, return_indices=True)
        chances = tl.where(choices == choice, chance, chances)
        chosen = tl.where(choices == choice, best, chosen)
        left = tl.where(experts == best, -1.0, left)
    tl.store(shares + token * K + choices, chances / tl.sum(chances) if NORMALISE else chances)
    tl.store(ids + token * K + choices, chosen)


def topk_softmax(topk_weights, topk_ids, gating_output, renormalize):
    sizes = gating_output.shape[1], topk_ids.shape[1]
    _choose[len(topk_ids),](topk_weights, topk_ids, gating_output, *sizes, renormalize, num_warps=1)


@triton.jit(do_not_specialize=["pairs"])
def _align(
    ids, order, owners, total, pairs, BINS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr
):
    """A program for each expert lists its pairs, and pads them to whole blocks."""
    expert, step, bins = tl.program_id(0), tl.arange(0, STEP), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, pairs, STEP):
        counts += tl.histogram(tl.load(ids + start + step, start + step < pairs, BINS - 1), BINS)
    padded = tl.cdiv(counts, BLOCK) * BLOCK
    first, last = (
        tl.sum(tl.where(bins < expert, padded, 0)),
        tl.sum(tl.where(bins <= expert, padded, 0)),
    )
    end = first
    for start in range(0, pairs if last > first else 0, STEP):
        mine = (tl.load(ids + start + step, start + step < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, start + step, mine > 0)
        end += tl.sum(mine)
    tl.store(order + end + tl.arange(0, BLOCK), pairs, end + tl.arange(0, BLOCK) < last)
    for block in range(first // BLOCK, last // BLOCK, STEP):
        tl.store(owners + block + step, expert, block + step < last // BLOCK)
    if expert == tl.num_programs(0) - 1:
        tl.store(total, last)


def moe_align_block_size(topk_ids, bins, block, sorted_ids, expert_ids, total, cumsum, pad):
    """`bins` is one more than the experts."""
    pairs = topk_ids.numel()
    sizes = triton.next_power_of_2(bins), block, 128 if pairs <= 512 else 2048
    _align[bins - 1,](topk_ids, sorted_ids, expert_ids, total, pairs, *sizes)
