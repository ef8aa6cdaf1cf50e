"""Block-sparse attention: paged prefill whose requests are rows of blocks, and pages blocks."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fib_apply.ops import attention_edges, prefill_ladder, prefill_sizes, sizes
from fib_apply.ops.base import SMALL_LENGTH, Op
from fib_apply.ops.edges import Edge
from fib_apply.ops.prefill import PagedPrefill
from fib_apply.ops.prefill_reference import paged_prefill
from fib_apply.ops.sizes import Case, Size


@dataclasses.dataclass(frozen=True)
class BlockSparse(PagedPrefill):
    """A block is `block_rows` queries by `page_size` keys. Each row of blocks is causal alone."""

    kind = "gqa_block_sparse"
    api = "BlockSparseAttentionWrapper"
    public_axes = ()

    block_rows: int
    _: dataclasses.KW_ONLY
    causal: bool = False

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        op = cls("bfloat16", 2, 1, 64, 8, 4)
        return [(op, op.pattern(7, [3, 1]))]

    def pattern(self, queries: int, blocks: Sequence[int]) -> Case:
        """With so many blocks in each row. The last count stands for all further rows."""
        rows = [min(self.block_rows, queries - n) for n in range(0, queries, self.block_rows)]
        counts = [*blocks, *[blocks[-1]] * len(rows)][: len(rows)]
        return Case(len(rows), tuple(n * self.page_size for n in counts), queries=tuple(rows))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        # What one block in each row adds to a size's length.
        unit = self.page_size * max(prefill_sizes.FEW / self.block_rows, 1)
        lengths = [size.length for size in traced]
        cases = []
        for queries in prefill_ladder.query_rungs(traced, small):
            affordable = SMALL_LENGTH if small else prefill_ladder.MOST_WORK // queries
            high = sizes.bucket(min(2 * max(lengths), affordable) / unit)
            low = min(sizes.bucket(min(lengths) / 2 / unit), high)
            counts = sizes.rungs(low, high, 2 if small else 3)
            cases += [self.pattern(queries, [count]) for count in counts]
            dense = min(queries // self.page_size, high * 8)  # as global tokens make a row
            cases.append(self.pattern(queries, [max(dense, high), low]))
        return list(dict.fromkeys(cases))

    def between(self, case: Case) -> Case:
        draw = random.Random(sum(case.lengths))
        blocks = [draw.randint(min(n, 1), n // self.page_size) for n in case.lengths]
        shorter = self.pattern(sum(case.queries) - case.queries[-1] // 3, blocks)
        return dataclasses.replace(shorter, scalars=case.scalars, layout=case.layout)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        """Made-up rows draw their blocks from one square matrix, or as wide a one as they need."""
        if case.pages is None:
            blocks = [length // self.page_size for length in case.lengths]
            columns = range(max(sum(case.queries) // self.page_size, *blocks))
            draw = random.Random(0)
            chosen = [column for n in blocks for column in sorted(draw.sample(columns, n))]
            case = dataclasses.replace(case, pages=torch.tensor(chosen))
        return super().index_tensors(case)

    def _batch_edges(self, case: Case) -> Sequence[Edge]:
        """Blocks are whole, so there are unused pages but no unused slots."""
        found = attention_edges.of_pages(case, self.cache_names, 1 + self.layout.index("N"))
        if any(case.lengths[1:]):
            empty = dataclasses.replace(case, lengths=(0, *case.lengths[1:]), pages=None)
            found.append(Edge("with a row of no blocks", empty))
        return found

    def _cache_axes(self, case: Case) -> dict[str, int]:
        used = torch.unique(self.index_tensors(case)["kv_indices"])
        return super()._cache_axes(case) | {"num_pages": len(used)}

    def _sizes_in_name(self) -> str:
        return f"{super()._sizes_in_name()}_r{self.block_rows}"

    def _definition(self) -> dict[str, Any]:
        fields = super()._definition()
        return fields | {"tags": [tag.replace(".prefill.", ".sparse.") for tag in fields["tags"]]}

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return paged_prefill, self._arguments


OPS = (BlockSparse,)
