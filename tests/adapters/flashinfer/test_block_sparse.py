"""Block-sparse calls, against dense float64 attention under the pattern's mask."""

import math
from dataclasses import dataclass, field

import pytest
import torch

from tests.attention import attend_many, workspace
from tests.substitution import DEVICE, assert_declined, normal

pytestmark = pytest.mark.usefixtures("flashinfer")
DTYPE, DIM = torch.bfloat16, 128


@dataclass
class Sparse:
    queries: int
    block: tuple
    heads: tuple = (4, 2)
    columns: int = 6
    masked: bool = False
    options: dict = field(default_factory=dict)
    backend: str = "fa2"

    def __post_init__(self):
        import flashinfer.sparse

        (rows, width), keys = self.block, self.columns * self.block[1]
        chosen = torch.rand(math.ceil(self.queries / rows), self.columns) < 0.4
        chosen[:, 1] = True
        self.seen = chosen.repeat_interleave(rows, 0).repeat_interleave(width, 1)
        mask = None
        if self.masked:
            self.seen &= (torch.rand(self.seen.shape) < 0.5) | (torch.arange(keys) == width)
            by_block = self.seen.view(-1, rows, self.columns, width).transpose(1, 2)
            mask = by_block[chosen].to(DEVICE)
        self.q = normal(self.queries, self.heads[0], DIM)
        self.k, self.v = normal(keys, 2, self.heads[1], DIM).unbind(1)  # as of a fused projection
        pattern = (torch.cat([torch.zeros(1), chosen.sum(1).cumsum(0)]), chosen.nonzero()[:, 1])
        self.wrapper = flashinfer.sparse.BlockSparseAttentionWrapper(workspace(), self.backend)
        self.wrapper.plan(
            *(each.to(DEVICE, torch.int32).contiguous() for each in pattern),
            *(self.queries, keys, *self.block, *self.heads, DIM, mask),
            **{"q_data_type": DTYPE, "o_data_type": DTYPE} | self.options,
        )

    def run(self, **options):
        return self.wrapper.run(self.q, self.k, self.v, **options)

    def assert_solved(self, out, lse=None, scale=None):
        seen = self.seen[: self.queries].to(DEVICE)
        exact, exact_lse = attend_many(self.q, self.k, self.v, scale, mask=seen)
        eps = torch.finfo(DTYPE).eps
        allowed = 2 * eps * (exact.abs() + exact.square().mean(-1, keepdim=True).sqrt())
        assert out.dtype == DTYPE and ((out - exact).abs() <= allowed).all()
        if lse is not None:
            torch.testing.assert_close(lse.double(), exact_lse, atol=eps, rtol=0)


@pytest.mark.parametrize(
    ("queries", "block", "masked"),
    [(40, (16, 16), False), (3, (1, 5), False), (9, (4, 1), False), (8, (4, 8), True)],
)
def test_patterns(one_call, queries, block, masked):
    problem = Sparse(queries, block, masked=masked)
    problem.assert_solved(*problem.run(return_lse=True))


def test_a_causal_mask_is_each_row_of_blocks_own(one_call):
    problem = Sparse(8, (4, 4), options={"causal": True})
    for row, seen in enumerate(problem.seen):
        seen[seen.nonzero()[int(seen.sum()) - 3 + row % 4 :]] = False
    out = torch.empty_like(problem.q)
    assert problem.run(out=out) is out
    problem.assert_solved(out)


def test_forward_sets_the_scale(one_call):
    problem = Sparse(4, (4, 4), options={"sm_scale": 1.0})
    out = problem.wrapper.forward(problem.q, problem.k, problem.v, sm_scale=0.02)
    problem.assert_solved(out, scale=0.02)


@pytest.mark.skipif(DEVICE == "cuda", reason="each would need another build of flashinfer")
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"options": {"o_data_type": "float16"}}, "query and output differ in dtype"),
        ({"options": {"pos_encoding_mode": "ALIBI"}}, "positions are encoded inside attention"),
        ({"options": {"use_fp16_qk_reduction": True}}, "use_fp16_qk_reduction was given"),
        (
            {"block": (2, 4), "heads": (2, 2)},
            "flashinfer's decode kernel was planned for blocks of several queries",
        ),
    ],
)
def test_declined_plans(changes, reason):
    assert_declined(lambda: Sparse(4, **{"block": (4, 4)} | changes).run(), reason)


def test_keys_that_end_inside_a_block_are_declined():
    def scenario():
        problem = Sparse(4, (4, 4))
        problem.k, problem.v = problem.k[:-1], problem.v[:-1]
        return problem.run()

    assert_declined(scenario, "k or v is not [tokens, heads, head_dim] in whole blocks")
