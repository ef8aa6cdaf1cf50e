"""Grouped-query attention of one new token over one request's contiguous keys and values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fib_apply.ops import attention_edges, fp8, sizes
from fib_apply.ops.base import SMALL_LENGTH, Op, axes_of, in_layout, scale_of, tensor_of
from fib_apply.ops.edges import Edge
from fib_apply.ops.gqa_decode import GqaDecode, attend_one, check_soft_cap, suffixes_of
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import ragged_attention

MOST_SPLITS = 256


def gqa_single_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sm_scale: float,
    layout: str,
    **variant: "Any",
) -> "tuple[torch.Tensor, torch.Tensor]":
    if layout == "HND":
        k, v = k.transpose(0, 1), v.transpose(0, 1)
    return attend_one(q, k, v, sm_scale, **variant)


@dataclasses.dataclass(frozen=True)
class SingleDecode(Op):
    kind = "gqa_single_decode"
    op_type = "gqa_single"
    bytes_moved = staticmethod(ragged_attention)
    public_axes = ("num_qo_heads", "num_kv_heads", "head_dim")
    magnitudes = GqaDecode.magnitudes
    helpers = GqaDecode.helpers

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    layout: str = "NHD"
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    kv_dtype: str = ""

    def __post_init__(self) -> None:
        check_soft_cap(self.soft_cap)

    @property
    def paged(self) -> GqaDecode:
        """The same maths over a paged cache."""
        return GqaDecode(page_size=1, **dataclasses.asdict(self))

    @property
    def token_axis(self) -> int:
        return self.layout.index("N")

    @property
    def scratch_floats(self) -> int:
        """Room for the LSE and the output of every split."""
        return MOST_SPLITS * self.num_qo_heads * (1 + self.head_dim)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 4, 1, 128), Case(1, (301,))),
            (cls("float16", 6, 2, 64, "HND", alibi=True, kv_dtype=fp8.E4M3FN), Case(1, (33,))),
            (cls("bfloat16", 20, 1, 512, window_left=70, soft_cap=30.0), Case(1, (91,))),
        ]

    def size(self, case: Case) -> Size:
        return Size(1, sizes.bucket(case.lengths[0]))

    def axes(self, case: Case) -> dict[str, int]:
        return {"kv_len": case.lengths[0]}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        if not axes["kv_len"]:
            raise ValueError("there are no keys")
        return Case(1, (axes["kv_len"],), scalars=scale_of(stored))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        longest = max(size.length for size in traced)
        high = max(min(longest * 4, sizes.LONGEST_REQUEST), longest)
        high = min(high, SMALL_LENGTH) if small else high
        low = min(max(min(size.length for size in traced) // 2, 1), high)
        return [Case(1, (length,)) for length in sizes.rungs(low, high, 3 if small else 8)]

    def between(self, case: Case) -> Case:
        return dataclasses.replace(case, lengths=(case.lengths[0] * 3 // 4 | 1,))

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        sm_scale = case.scalars.get("sm_scale", self.head_dim**-0.5)
        return self._normal_inputs(case, device, {"q": magnitude}, sm_scale=sm_scale)

    def edges(self, case: Case) -> Sequence[Edge]:
        return [attention_edges.low_scores(case, "q", "k"), attention_edges.outliers(case, "v")]

    def cache_shape(self, length: int) -> tuple[int, ...]:
        return (*in_layout(self.layout, length, self.num_kv_heads), self.head_dim)

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        return self.paged.tolerance(name, expected)

    def _name(self) -> str:
        heads = f"h{self.num_qo_heads}_kv{self.num_kv_heads}_d{self.head_dim}"
        return f"{self.kind}_{heads}{suffixes_of(self)}"

    def _definition(self) -> dict[str, Any]:
        heads = tensor_of(self.dtype, "num_qo_heads", "head_dim")
        leading = in_layout(self.layout, "kv_len", "num_kv_heads")
        cache = tensor_of(fp8.declared(self.dtype, self.kv_dtype), *leading, "head_dim")
        scale = {"shape": None, "dtype": "float32"}
        return {
            "description": "Decode attention for one request. The LSE is in base 2.",
            "tags": ["stage:decode", "fi_api:flashinfer.decode.single_decode_with_kv_cache"],
            "axes": axes_of(
                "kv_len",
                num_qo_heads=self.num_qo_heads,
                num_kv_heads=self.num_kv_heads,
                head_dim=self.head_dim,
            ),
            "inputs": {"q": heads, "k": cache, "v": cache, "sm_scale": scale},
            "outputs": {"output": heads, "lse": tensor_of("float32", "num_qo_heads")},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return gqa_single_decode, self.paged.variant


OPS = (SingleDecode,)
