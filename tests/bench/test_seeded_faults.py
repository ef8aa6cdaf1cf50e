"""Faults of each kind, seeded into each op. The page on benchmarking gives the counts."""

import collections
import functools

import pytest
import torch

from fib_apply import ops
from fib_apply.bench.checks.checker import Checker, guarded
from fib_apply.bench.checks.judging import Mismatch
from fib_apply.bench.harness import on_edges
from fib_apply.bench.harness.by_definition import OpHarness
from fib_apply.bench.harness.inputs import start_from
from fib_apply.bench.harness.suites import trials
from fib_apply.ops.block_sparse import BlockSparse
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.grouped_gemm import GroupedGemm
from fib_apply.ops.merge import MergeStates
from fib_apply.ops.mla import MlaDecode, MlaPrefill
from fib_apply.ops.mla_fp8 import Fp8Mla
from fib_apply.ops.prefill import PagedPrefill, RaggedPrefill, SinglePrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sampling import Draw, Filter
from fib_apply.ops.single_decode import SingleDecode
from fib_apply.ops.sizes import Case
from tests.bench.faults import FAR, FAULTS, UNASKED, solution_of
from tests.conftest import CHECKOUT
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end

BF16, DECODES, PROMPTS = "bfloat16", Case(4, (16,) * 4), batch_of((8, 8), (8, 16))
SPARSE = BlockSparse(BF16, 2, 1, 64, 8, 4)
# As on a ladder, these are even: nothing is awkward about them but what the edges add.
CHOSEN = [
    (GqaDecode(BF16, 2, 1, 64, 4), DECODES),
    (MlaDecode(BF16, 2, 4), DECODES),
    (MlaPrefill(BF16, 2, 4), PROMPTS),
    (SingleDecode(BF16, 2, 1, 64), Case(1, (16,))),
    (SinglePrefill(BF16, 2, 1, 64, causal=False, masked=True), batch_of((8, 32))),
    (RaggedPrefill(BF16, 2, 1, 64), PROMPTS),
    (PagedPrefill(BF16, 2, 1, 64, 4), PROMPTS),
    (SPARSE, SPARSE.pattern(8, [2])),
    (GroupedGemm(BF16, 32, 32, indexed=True), Case(4, (4,) * 4)),
    (MergeStates(BF16, 2, 64, 3), Case(4)),
    *((Filter("float32", name, 256), Case(8)) for name in ("softmax", "top_k_mask_logits")),
    (Filter("float32", "top_p_renorm_probs", 256), Case(8)),
    *(
        (Draw("float32", f"{name}_sampling_from_probs", 256), Case(8))
        for name in ("top_p", "min_p")
    ),
    (Draw("float32", "sampling_from_logits", 256), Case(8)),
]
PROBLEMS = CHOSEN + [
    (ops.from_constants(kind.samples()[0][0].constants | {"dtype": BF16}), Case(4))
    for kind in ops.kinds().values()
    if kind not in {type(op) for op, _ in CHOSEN}
    and not getattr(kind, "sinks", False)
    and not issubclass(kind, Fp8Mla)
]
SEEDED = [(op, case, name) for op, case in PROBLEMS for name in FAULTS if FAULTS[name].fits(op)]


def fails(harness, bands, function):
    harness.take(function)
    try:
        Checker().check(harness, harness.ours[0], given=bands)
    except Mismatch:
        return True
    return False


def fails_on_edges(op, case, function, far):
    """The far edge is kept from the faults that would touch all of a huge cache."""
    start_from(0)
    for edge in (edge for edge in op.edges(case) if far or not edge.far):
        with on_edges.harness_on(op, edge) as (harness, bands):
            if fails(harness, bands, function):
                return True
    return False


def fails_without_edges(op, case, function):
    start_from(0)
    makers = (functools.partial(OpHarness, op, op.reference, *x) for _, *x in trials(op, case, 3))
    return any(fails(*guarded(make), function) for make in makers)


@pytest.mark.parametrize(("op", "case"), PROBLEMS, ids=[op.name for op, _ in PROBLEMS])
def test_a_right_solution_passes_every_edge(op, case, room_for_far_pages):
    assert len(op.edges(case)) >= 2
    assert not fails_on_edges(op, case, solution_of(op), far=True)


@pytest.mark.slow
def test_the_published_counts(room_for_far_pages):
    counts, missed = collections.defaultdict(lambda: torch.zeros(3, dtype=torch.int64)), []
    for op, case, name in SEEDED:
        kind, function = FAULTS[name].kind, solution_of(op, FAULTS[name].run)
        # A call that drops an output shows nothing of it.
        before = kind != UNASKED and fails_without_edges(op, case, function)
        caught = fails_on_edges(op, case, function, far=kind == FAR)
        missed += [] if caught else [f"{op.name} {name}"]
        for row in (kind, "All"):
            counts[row] += torch.tensor([1, before, caught])
    # Lower logits would show it, but rounding them would then exceed the tolerance.
    assert missed == ["softmax_v256 pads_rows_with_a_finite_logit"]
    assert {op for op, _, _ in SEEDED} == {op for op, _ in PROBLEMS}
    page = (CHECKOUT / "docs" / "benchmark.md").read_text()
    rows = ["| {} | {} | {} | {} |".format(kind, *row.tolist()) for kind, row in counts.items()]
    assert all(row in page for row in rows), "\n".join(rows)
