"""On seeded random evidence, the choice is the one that docs/usage.md describes."""

import itertools
import random

import pytest

from fib_apply.ops.sizes import UNKNOWN_LENGTH
from tests.evidence.measured import DECODE, NORM, chooser, names_in

SPEEDUPS = (0.5, 0.9, 1.0, 1.3, 1.3, 2.0, 2.0, 3.0)  # none is near the noise or the margin
SEEDS = range(20)


def measure_in_any_order(dataset, draw, clocks, subject):
    for (name, size), (device, host) in draw.sample([*clocks.items()], len(clocks)):
        dataset.measure(name, size, device=device, host=host, **subject)


def neighbours(sizes, size):
    """The nearest on each side, or none if it lies beyond them."""
    below, above = [n for n in sizes if n <= size], [n for n in sizes if n >= size]
    return [max(below), min(above)] if below and above else []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_solution_serves_exactly_between_two_sizes_that_it_wins(dataset, seed):
    draw = random.Random(seed)
    ladders = {name: draw.sample(range(1, 40), draw.randint(1, 8)) for name in "abc"}
    clocks = {(n, rows): draw.choices(SPEEDUPS, k=2) for n in ladders for rows in ladders[n]}
    measure_in_any_order(dataset, draw, clocks, NORM)
    dataset.measure("wrong", 1, 41, device=9, host=9)
    dataset.measure("wrong", draw.randint(1, 50), device=None)
    choose = chooser(dataset)
    for rows in range(1, 42):
        around = {n: [clocks[n, at] for at in neighbours(ladders[n], rows)] for n in ladders}
        around = {name: ends for name, ends in around.items() if ends}
        eager, captured = names_in(choose(rows))

        on_device = {n: e[0][0] * e[1][0] for n, e in around.items() if min(e)[0] > 1}
        assert on_device.get(captured, 0) == pytest.approx(max(on_device.values(), default=0))
        assert captured in (None, *on_device)

        allowed = [n for n, e in around.items() if all(min(c) >= 1 and max(c) > 1 for c in e)]
        assert eager in (None, *allowed)
        # Serving beside another solution under capture costs host time, which a tie cannot pay.
        assert eager or not [name for name in allowed if all(h > 1 for _, h in around[name])]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_graph_never_gets_a_solution_that_loses_at_a_length_it_can_hold(dataset, seed):
    draw, batches = random.Random(seed), (2, 8, 24)
    lengths = [1 << power for power in range(0, 13, 2)]
    grid = [size for size in itertools.product(batches, lengths) if draw.random() < 0.9]
    clocks = {("a", size): (0.5 if draw.random() < 0.08 else 2, 2) for size in grid}
    measure_in_any_order(dataset, draw, clocks, DECODE)
    choose = chooser(dataset, **DECODE)
    for rows, capacity in itertools.product(range(1, 27), (64, 1024, 4096, 1 << 16)):
        chosen = choose(rows, UNKNOWN_LENGTH, capacity).eager, choose(rows, 16, capacity).captured
        nearest = neighbours({n for n, _ in grid}, rows)
        held = [(n, length) for n, length in grid if n in nearest and n * length <= capacity]
        lost = any(clocks["a", size][0] < 1 for size in held)
        if lost or not nearest or capacity > max(lengths):
            assert names_in(chosen) == (None, None)
        elif all(clocks.get(("a", (n, at))) == (2, 2) for n in nearest for at in lengths):
            assert names_in(chosen) == ("a", "a")
