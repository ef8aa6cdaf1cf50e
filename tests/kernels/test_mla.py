"""The MLA kernel's division of work, and the paths that the CPU's own configuration skips."""

import random

import pytest
import torch
import triton
import triton.language as tl

from fib_apply import hardware
from fib_apply.errors import Declined
from fib_apply.kernels.attention import mla, mla_pieces
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.mla import MlaDecode
from fib_apply.ops.sizes import Case
from tests.latent import Problem
from tests.substitution import DEVICE

GPU = hardware.identify(hardware.default_index())
CONFIG = kernels()["fib_apply.mla"].space("portable")[0]


@triton.jit
def _locate(blocks, tiles, found, units):
    each = tl.arange(0, 64)
    blocks, tiles = tl.load(blocks + each), tl.load(tiles + each)
    share = mla_pieces.share_of(blocks, tiles, units, 1, 256)
    pieces = blocks * mla_pieces.splits_of(tiles, share, 256)
    request, _, _ = mla_pieces.locate(tl.load(found), blocks, pieces)
    tl.store(found, request)
    tl.store(found + 1, share)


def division(blocks, tiles, units):
    """Each request's splits, and the request of the first piece beyond the grid."""
    blocks, tiles = (
        torch.tensor(x + [0] * (64 - len(x)), dtype=torch.int32) for x in (blocks, tiles)
    )
    found = blocks.new_tensor([mla_pieces.most_pieces(int(blocks.sum()), units), 0]).to(DEVICE)
    _locate[(1,)](blocks.to(DEVICE), tiles.to(DEVICE), found, units)
    request, share = found.tolist()
    return (-(-tiles // share)).clamp(1, 256) * (blocks > 0), request


@pytest.mark.parametrize(
    ("tiles", "splits"),
    [([16] * 64, [2] * 64), ([64] * 48, [2] * 48), ([8], [8]), ([512] + [2] * 63, [64] + [1] * 63)],
)
def test_pieces_fill_the_units_once(tiles, splits):
    assert division([1] * len(tiles), tiles, 132)[0].tolist()[: len(tiles)] == splits


def test_the_grid_and_the_slots_suffice_whatever_the_lengths():
    draw = random.Random(0)
    for _ in range(60):
        batch, units = draw.randint(1, 64), draw.choice([1, 3, 132, 608])
        blocks = [draw.choice([0, 1, 1, 1, draw.randint(1, 40)]) for _ in range(batch)]
        tiles = [int(2048 ** draw.random()) - 1 for _ in range(batch)]
        splits, beyond = division(blocks, tiles, units)
        split = [count * n for count, n in zip(blocks, splits.tolist(), strict=False) if n > 1]
        assert beyond == 64 and sum(split) <= mla_pieces.most_slots(units)


@pytest.mark.parametrize("launches", [1, 2])
@pytest.mark.parametrize("queries", [(), (5, 0, 1)], ids=["decode", "prefill"])
def test_either_merge(launches, queries):
    problem = Problem((170, 0, 3), queries, heads=6, page_size=7)
    config = {**CONFIG, "launches": launches, "min_tiles": 1, "programs_per_unit": 4}
    steps, outputs = mla.from_inputs(problem.op, config, GPU, problem.inputs)
    assert len(steps) == launches
    for step in steps:
        step.run()
    problem.assert_solved(*outputs)
    assert not steps[0].tensors[-1].any()


def test_strips_and_more_splits_than_are_merged_at_once():
    problem = Problem((18 * 16 + 1,), heads=3)
    config = {**CONFIG, "slices": 0, "strips": 4, "tokens": 16, "min_tiles": 1}
    steps, outputs = mla.from_inputs(
        problem.op, config | {"programs_per_unit": 19}, GPU, problem.inputs
    )
    for step in steps:
        step.run()
    problem.assert_solved(*outputs)


@pytest.mark.parametrize("sm_scale", [0.0, -0.07])
def test_queries_beyond_the_keys_see_nothing_at_any_scale(sm_scale):
    problem = Problem((40,), (43,), heads=1, sm_scale=sm_scale)
    config = {**CONFIG, "min_tiles": 1}
    steps, (out, lse) = mla.from_inputs(problem.op, config, GPU, problem.inputs)
    for step in steps:
        step.run()
    assert lse[:3].isneginf().all()
    problem.assert_solved(out, lse)


def test_scratch_memory_does_not_grow_with_the_context():
    op = MlaDecode("bfloat16", 16, 64)
    inputs = op.inputs(Case(1, (1,)), torch.device(DEVICE))
    tables = ({"kv_indices": inputs["kv_indices"].repeat(pages)} for pages in (2048, 16384))
    long, longer = (mla.from_inputs(op, CONFIG, GPU, inputs | each)[0][0] for each in tables)
    assert long.grid == longer.grid and long.tensors[5].shape == longer.tensors[5].shape


def test_too_large_a_batch_is_declined():
    op = MlaDecode("bfloat16", 1, 1)
    inputs = op.inputs(Case(2049, (1,) * 2049), torch.device(DEVICE))
    with pytest.raises(Declined, match="the batch is too large"):
        mla.from_inputs(op, CONFIG, GPU, inputs)
