"""What ops share whose work is the same for each row, so that their size is a number of rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from fib_apply.ops.base import SMALL_ROWS, Op
from fib_apply.ops.sizes import Case, Size, rungs_around

MOST_ELEMENTS = 1 << 28
# A standard normal value passes this once in 10**10 draws.
LARGEST_NORMAL = 6.5


@dataclass(frozen=True)
class RowOp(Op):
    row_axis: ClassVar[str] = "num_tokens"
    foreseeable = True

    @property
    @abstractmethod
    def row_elements(self) -> int: ...

    def size(self, case: Case) -> Size:
        return Size(case.rows)

    def axes(self, case: Case) -> dict[str, int]:
        return {self.row_axis: case.rows}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        return Case(axes[self.row_axis])

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        ceiling = SMALL_ROWS if small else MOST_ELEMENTS // self.row_elements
        return [Case(rows) for rows in rungs_around((size.rows for size in traced), 16, ceiling)]

    def between(self, case: Case) -> Case:
        return Case(case.rows * 3 // 4 | 1, layout=case.layout)

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # Both sides round once, from float32 values that differ: two units in the last place.
        limits = torch.finfo(self.torch_dtype)
        return 2 * limits.eps * expected.abs().clamp(min=limits.smallest_normal)
