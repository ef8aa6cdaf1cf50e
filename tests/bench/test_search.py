"""Which configurations go on from the quick timings, and to which sizes."""

import itertools
import random

from fib_apply.bench.harness.search import finalists
from fib_apply.ops.sizes import Size

ROWS = [Size(rows) for rows in (1, 2, 4, 8)]
GRID = [Size(*size) for size in itertools.product((1, 8, 64), (16, 256, 4096))]


def chosen(sizes, *times, host=None, replayed=False, stock=100):
    costs = dict(enumerate(host or [1] * len(times)))
    return finalists(sizes, [stock] * len(sizes), dict(enumerate(times)), costs, replayed)


def test_one_that_is_best_or_nearly_best_everywhere_goes_alone():
    assert chosen(ROWS, [11] * 4, [10] * 4, [9.9, 12, 12, 12]) == {1: [0, 1, 2, 3]}


def test_a_specialist_is_measured_where_it_gains_without_holes():
    sizes = [*ROWS, Size(16)]
    assert chosen(sizes, [10] * 5, [30, 30, 8, 11, 8]) == {0: [0, 1, 2, 3, 4], 1: [1, 2, 3, 4]}


def test_a_specialists_region_is_a_box_that_begins_one_size_early():
    assert chosen(GRID, [10] * 9, [30] * 8 + [5])[1] == [4, 5, 7, 8]
    assert chosen(GRID, [10] * 9, [30, 5, 30, 5, 30, 30, 30, 30, 30])[1] == [0, 1, 3, 4]


def test_the_cost_of_launching_counts_only_for_eager_calls():
    two_launches, one = [10.0] * 4, [10.2] * 4
    assert list(chosen(ROWS, two_launches, one, host=[14, 10])) == [1]
    assert list(chosen(ROWS, two_launches, one, host=[14, 10], replayed=True)) == [0]


def test_one_launch_earns_its_place_where_the_host_would_hold_back_two():
    two_launches, one = [10, 20, 40, 80], [12, 30, 60, 120]
    assert chosen(ROWS, two_launches, one, host=[15, 11]) == {0: [0, 1, 2, 3], 1: [0]}


def test_for_a_graph_never_losing_beats_a_better_mean():
    erratic, steady = [21, 8, 8] * 3, [15] * 9
    assert list(chosen(GRID, erratic, steady, stock=20, replayed=True)) == [1]
    assert next(iter(chosen(GRID, erratic, steady, stock=20))) == 0


def test_for_a_graph_a_win_on_a_few_tokens_counts_for_nothing():
    quick_start, quick_later = [5, 11, 11] * 3, [15, 10, 10] * 3
    assert list(chosen(GRID, quick_start, quick_later, replayed=True)) == [1]


def test_for_a_graph_a_specialist_gets_all_lengths_and_the_batch_size_below():
    specialist = [30] * 6 + [10, 5, 10]
    assert chosen(GRID, [10] * 9, specialist, replayed=True)[1] == [3, 4, 5, 6, 7, 8]


def test_for_a_graph_the_batches_between_two_sizes_get_one_that_loses_at_neither():
    small, large, steady = [5] * 6 + [30] * 3, [30] * 6 + [5] * 3, [30] * 3 + [15] * 6
    regions = chosen(GRID, small, large, steady, stock=20, replayed=True)
    assert {*regions[2]} >= {3, 4, 5, 6, 7, 8}


def test_for_a_graph_one_that_nearly_ties_has_a_safer_one_measured_beside_it():
    quick, safe = [10, 10, 10] * 2 + [10, 10, 20.1], [15] * 6 + [12, 12, 19.5]
    assert chosen(GRID, quick, safe, stock=20, replayed=True)[1] == [3, 4, 5, 6, 7, 8]
    quick[-1] = 19.6
    assert list(chosen(GRID, quick, safe, stock=20, replayed=True)) == [0]


def test_any_timings_give_at_most_six_and_the_first_covers_everything():
    generator = random.Random(0)
    for replayed in [False, True] * 20:
        times = [[generator.uniform(5, 50) for _ in GRID] for _ in range(16)]
        regions = list(chosen(GRID, *times, replayed=replayed, stock=40).values())
        assert 1 <= len(regions) <= 6 and all(regions)
        assert regions[0] == list(range(len(GRID)))
