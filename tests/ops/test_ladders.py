"""A ladder must let a solution that wins all over it serve everything that was traced."""

import random

import pytest

from fib_apply.evidence.ranges import Curve
from fib_apply.evidence.records import Evidence
from fib_apply.ops import sizes
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.prefill import PagedPrefill, SinglePrefill
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.rmsnorm import RMSNorm
from fib_apply.ops.sizes import Case, Size

PAGED = PagedPrefill("bfloat16", 32, 8, 128, 1)


def curve(op, cases):
    """As `run` measures them."""
    return Curve(
        Evidence.model_construct(**op.size(case)._asdict(), longest=max(case.lengths))
        for case in cases
    )


def spread(generator, most):
    return int(most ** generator.random())


@pytest.mark.parametrize(
    ("length", "bucket"), [(0, 1), (1, 1), (1.4, 1), (3, 4), (724, 512), (725, 1024), (1024, 1024)]
)
def test_a_bucket_is_the_nearest_power_of_two(length, bucket):
    assert sizes.bucket(length) == bucket


def test_rungs_keep_their_ends_and_thin_out_evenly():
    assert sizes.rungs(3, 20, 9) == [3, 4, 8, 16, 20]
    assert sizes.rungs(1, 256, 5) == [1, 4, 16, 64, 256]
    assert sizes.rungs(5, 5, 3) == [5]
    assert sizes.rungs(1, 1000, 1) == [1, 1000]


def test_a_norms_ladder_reaches_past_what_was_traced():
    op, generator = RMSNorm("bfloat16", 4096, 1e-5), random.Random(0)
    assert op.ladder([Size(24)], small=False) == [Case(16), Case(32)]
    for _ in range(300):
        traced = [spread(generator, 30000) for _ in range(generator.randint(1, 5))]
        rows = [case.rows for case in op.ladder([*map(Size, traced)], small=False)]
        assert rows == sorted(set(rows)) and len(rows) <= 16
        assert 1 <= rows[0] <= min(traced) and max(traced) < rows[-1] <= 2 * max(traced)


@pytest.mark.exhaustive
@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize("graph", [False, True])
def test_a_decode_ladder_covers_what_was_traced(page_size, graph):
    op, generator = GqaDecode("bfloat16", 32, 8, 128, page_size), random.Random(page_size)
    for _ in range(100):
        capacity = 1 << generator.randint(15, 24)
        batches = [spread(generator, 256) for _ in range(generator.randint(1, 8))]
        most = min(capacity, sizes.MOST_TOKENS) // 2
        cases = [Case(n, (spread(generator, min(most // n, 30000)),) * n) for n in batches]
        traced = [op.size(case)._replace(capacity=capacity * graph) for case in cases]
        ladder = op.ladder(traced, small=False)
        assert len(ladder) <= 64
        assert all(len(case.lengths) == case.rows for case in ladder)
        assert max(sum(case.lengths) for case in ladder) <= 2 * sizes.MOST_TOKENS
        measured = curve(op, ladder + cases)
        for size in traced:
            assert measured.support(size, captured=True).whole_range == graph, size
            # Requests grow, and the ladder follows them for as long as the largest batch fits.
            longer = size._replace(length=size.length * 2)
            fits = longer.length * max(batches) <= most
            assert measured.support(longer, captured=False) or not fits, size
        rows = generator.randint(min(batches), max(batches))
        between = Size(rows, min(size.length for size in traced), capacity * graph)
        assert measured.support(between, captured=graph), (between, traced)


def test_a_decode_ladder_has_a_skewed_batch():
    ladder = GqaDecode("bfloat16", 32, 8, 128, 1).ladder([Size(16, 1024)], small=False)
    assert any(max(case.lengths) >= 100 * min(case.lengths) for case in ladder)


@pytest.mark.parametrize("op", [RMSNorm("bfloat16", 128, 1e-6), GqaDecode("float16", 4, 2, 64, 16)])
def test_a_small_ladder_suits_an_interpreter_whatever_was_traced(op):
    ladder = op.ladder([Size(1, 16), Size(512, 8192)], small=True)
    assert 1 <= len(ladder) <= 10
    assert all(case.rows <= 4 and max(case.lengths, default=0) <= 64 for case in ladder)


def test_the_check_off_the_ladder_is_awkward():
    assert RMSNorm("bfloat16", 128, 1e-6).between(Case(64)).rows == 49
    lengths = GqaDecode("float16", 4, 2, 64, 16).between(Case(8, (512,) * 8)).lengths
    assert len(set(lengths)) == 8 and min(lengths) == 0 and max(lengths) <= 512


def random_batch(draw, requests):
    queries = [int(2000 ** draw.random()) for _ in range(requests)]
    return batch_of(*[(n, n + draw.choice((0, int(4000 ** draw.random())))) for n in queries])


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [0, 1 << 17])
def test_a_batch_ladder_covers_what_was_traced_without_its_help(capacity):
    draw = random.Random(0)
    for _ in range(50):
        cases = [random_batch(draw, draw.randint(1, 4)) for _ in range(draw.randint(1, 6))]
        traced = [PAGED.size(case)._replace(capacity=capacity) for case in cases]
        ladder = PAGED.ladder(traced, small=False)
        assert len(ladder) <= 50
        assert all(
            q <= k for case in ladder for q, k in zip(case.queries, case.lengths, strict=True)
        )
        for size in traced:
            support = curve(PAGED, ladder).support(size, captured=True)
            assert support.whole_range == bool(capacity) if support else size.length > 4096, size


def test_a_single_ladder_covers_every_prompt_between_those_traced():
    op = SinglePrefill("bfloat16", 32, 8, 128)
    traced = [op.size(batch_of((n, n))) for n in (30, 5000)]
    measured = curve(op, op.ladder(traced, small=False))
    assert all(measured.support(op.size(batch_of((n, n))), False) for n in range(30, 5000, 7))


def test_a_ladder_mixes_prompts_with_one_token_requests():
    ladder = PAGED.ladder([PAGED.size(batch_of((512, 512)))], small=False)
    assert any(case.queries.count(1) > 100 and max(case.queries) > 100 for case in ladder)


def test_the_check_off_the_ladder_fits_the_same_graph():
    case = batch_of(*[(100, 500)] * 8)
    uneven = PAGED.between(case)
    assert (uneven.rows, sum(uneven.queries), min(uneven.queries)) == (8, 800, 0)
    assert sum(uneven.lengths) <= 4000 and len(set(uneven.lengths)) == 8
    assert all(q <= k for q, k in zip(uneven.queries, uneven.lengths, strict=True))
