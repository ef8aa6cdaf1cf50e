"""How large a call is, and the ladders of sizes on which solutions are measured."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

UNKNOWN_LENGTH = 0
USUAL_LENGTH = 64  # a graph must not lose on shorter contexts, but it is seldom replayed on them
# Where lengths can change unseen, evidence must reach this far, or to the buffer's capacity.
LONGEST_REQUEST = 128 << 10
# Past this many tokens in a batch every kernel is bound by memory, and its time is linear.
MOST_TOKENS = 512 << 10


class Size(NamedTuple):
    """What the host knows of a call's size."""

    rows: int
    length: int = 1  # the bucket of the mean context length, or UNKNOWN_LENGTH
    capacity: int = 0  # if lengths can change unseen: the most tokens that the batch can hold


@dataclass(frozen=True)
class Case:
    """One concrete problem, from which test inputs are made."""

    rows: int
    lengths: tuple[int, ...] = ()
    pages: torch.Tensor | None = field(default=None, compare=False)  # a recorded page table
    scalars: Mapping[str, float] = field(default_factory=dict, compare=False)
    layout: Mapping[str, Any] = field(default_factory=dict, compare=False)
    queries: tuple[int, ...] = ()  # of each request, where there can be more than one


def bucket(length: float) -> int:
    """The power of two nearest to `length`."""
    return 1 << round(math.log2(max(length, 1)))


def power_above(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def longest_mean(rows: int, capacity: int) -> int:
    """The longest mean length that evidence must cover for `rows` requests in a buffer."""
    return bucket(min(min(capacity, MOST_TOKENS) / rows, LONGEST_REQUEST))


def rungs(low: int, high: int, most: int) -> list[int]:
    """`low`, `high` and evenly spread powers of two between them: at most `most` sizes."""
    step = 1
    while True:
        powers = (1 << power for power in range(0, high.bit_length(), step))
        sizes = sorted({low, high, *(size for size in powers if low < size < high)})
        if len(sizes) <= max(most, 2):
            return sizes
        step += 1


def batch_rungs(low: int, high: int) -> list[int]:
    """`low`, `high` and those of 3, 8, 24, 64, 192... between them.

    Powers of two fill a GPU's waves of programs unusually well, so a range with one at each end
    would flatter the sizes inside it.
    """
    rungs = (factor << power for power in range(0, high.bit_length(), 3) for factor in (1, 3))
    return sorted({low, high, *(size for size in rungs if low < size < high)})


def rungs_around(traced: Iterable[int], most: int, ceiling: int) -> list[int]:
    """A ladder from half the least traced size to twice the greatest."""
    sizes = [min(size, ceiling) for size in traced]
    low = max(power_above(min(sizes)) // 2, 1)
    return rungs(low, min(power_above(max(sizes) + 1), ceiling), most)
