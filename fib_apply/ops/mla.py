"""Multi-head latent attention (DeepSeek's) over a paged cache: decode and causal prefill.

All heads share one cache. A score is `q_nope . ckv + q_pe . kpe`, and the values are `ckv`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from fib_apply.ops import attention_edges, prefill_ladder, prefill_sizes
from fib_apply.ops.base import Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import paged_attention

CKV_DIM, KPE_DIM = 512, 64
USUAL_SCALE = (128 + KPE_DIM) ** -0.5  # by the head size before the projections are absorbed


class Scratch:
    """The sizes of the kernel's bookkeeping, which the adapter keeps with a wrapper."""

    COUNTERS = 2048  # of finished splits, one for each slot
    NOTED_ROWS = 8192  # outputs whose splits are noted for a second launch
    SPLIT_STATE = COUNTERS + NOTED_ROWS  # it holds zeros between calls
    PARTIAL_LSE = 64 * COUNTERS


def mla_paged(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor,
    ckv_cache: torch.Tensor,
    kpe_cache: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    sm_scale: float,
    qo_indptr: "torch.Tensor | None" = None,
    kv_last_page_len: "torch.Tensor | None" = None,
) -> "tuple[torch.Tensor, torch.Tensor]":
    heads, page_size = q_nope.shape[1], ckv_cache.shape[1]
    output = q_nope.new_zeros(q_nope.shape)
    lse = q_nope.new_full(q_nope.shape[:2], -math.inf, dtype=torch.float32)
    starts = kv_indptr.tolist()
    rows = range(len(starts)) if qo_indptr is None else qo_indptr.tolist()
    filled = [1] * len(starts) if kv_last_page_len is None else kv_last_page_len.tolist()
    for request in range(len(starts) - 1):
        pages = kv_indices[starts[request] : starts[request + 1]].long()
        length = (len(pages) - 1) * page_size + filled[request] if len(pages) else 0
        ckv, kpe = (cache[pages].flatten(0, 1)[:length].float() for cache in (ckv_cache, kpe_cache))
        position = torch.arange(length, device=ckv.device)
        stop = rows[request + 1]
        step = max(2**26 // (heads * max(length, 1)), 1)  # keeps memory linear in the keys
        # The mask aligns bottom-right, so queries beyond the number of keys see none.
        for first in range(max(rows[request], stop - length), stop, step):
            some = slice(first, min(first + step, stop))
            scores = (q_nope[some].float() @ ckv.T + q_pe[some].float() @ kpe.T) * sm_scale
            own = position[length - stop + first :][: len(scores), None, None]
            scores.masked_fill_(position > own, -math.inf)
            output[some] = scores.softmax(-1) @ ckv
            lse[some] = scores.logsumexp(-1) / math.log(2)
    return output, lse


@dataclasses.dataclass(frozen=True)
class Mla(Op):
    op_type = "mla_paged"
    bytes_moved = staticmethod(paged_attention)
    # These scale the scores: flat attention shows a dropped token, and sharp an overflow.
    magnitudes = (1.0, 0.05, 6.0)
    query_axis: ClassVar[str]
    causal: ClassVar[bool]

    num_qo_heads: int
    page_size: int
    head_dim_ckv: int = CKV_DIM
    head_dim_kpe: int = KPE_DIM

    @property
    def paging(self) -> GqaDecode:
        """Page tables, their sizes and the rounding errors are those of this ordinary decode."""
        return GqaDecode(self.dtype, self.num_qo_heads, 1, self.head_dim_ckv, self.page_size)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.torch_dtype

    @property
    def looked_up(self) -> Mapping[str, str]:
        return dict.fromkeys(("ckv_cache", "kpe_cache"), "kv_indices")

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        names = {field.name for field in dataclasses.fields(cls)} - {"dtype"}
        return [cls(dtype, **axes)] if set(axes) == names else []

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        return self.paging.case(axes, stored)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        return self.paging.index_tensors(case)

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        scales = {"q_nope": magnitude, "q_pe": magnitude}
        sm_scale = case.scalars.get("sm_scale", USUAL_SCALE)
        return self._normal_inputs(case, device, scales, sm_scale=sm_scale)

    def edges(self, case: Case) -> Sequence[Edge]:
        uneven = attention_edges.with_unused_slots(case, self.page_size)
        short = (
            attention_edges.short_prefills(case, causal=True)
            if self.causal
            else attention_edges.short_decodes(case, self.page_size)
        )
        return [
            attention_edges.low_scores(case, "q_pe", "kpe_cache"),
            attention_edges.outliers(case, "ckv_cache", blind="q_nope"),
            *short,
            *attention_edges.of_pages(uneven, [*self.looked_up], 1),
        ]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        return self.paging.tolerance(name, expected)

    def _name(self) -> str:
        return (
            f"{self.kind}_h{self.num_qo_heads}_ckv{self.head_dim_ckv}"
            f"_kpe{self.head_dim_kpe}_ps{self.page_size}"
        )

    def _definition(self) -> dict[str, Any]:
        heads, tokens = (self.query_axis, "num_qo_heads"), ("num_pages", "page_size")
        queries = {"qo_indptr": tensor_of("int32", "len_indptr")} if self.causal else {}
        last = {"kv_last_page_len": tensor_of("int32", "batch_size")} if self.page_size > 1 else {}
        stage = "prefill" if self.causal else "decode"
        return {
            "description": f"Latent attention {stage} over a paged cache. The LSE is in base 2.",
            "tags": [f"stage:{stage}", "fi_api:flashinfer.mla.BatchMLAPagedAttentionWrapper"],
            "axes": axes_of(
                *self.axes(Case(0)),
                num_qo_heads=self.num_qo_heads,
                head_dim_ckv=self.head_dim_ckv,
                head_dim_kpe=self.head_dim_kpe,
                page_size=self.page_size,
            ),
            "inputs": {
                "q_nope": tensor_of(self.dtype, *heads, "head_dim_ckv"),
                "q_pe": tensor_of(self.dtype, *heads, "head_dim_kpe"),
                "ckv_cache": tensor_of(self.dtype, *tokens, "head_dim_ckv"),
                "kpe_cache": tensor_of(self.dtype, *tokens, "head_dim_kpe"),
                **queries,
                "kv_indptr": tensor_of("int32", "len_indptr"),
                "kv_indices": tensor_of("int32", "num_kv_indices"),
                **last,
                "sm_scale": {"shape": None, "dtype": "float32"},
            },
            "outputs": {
                "output": tensor_of(self.dtype, *heads, "head_dim_ckv"),
                "lse": tensor_of("float32", *heads),
            },
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return mla_paged, {}


@dataclasses.dataclass(frozen=True)
class MlaDecode(Mla):
    kind = "mla_paged_decode"
    query_axis, causal = "batch_size", False

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 16, 1), Case(2, (70, 0))),
            (cls("float16", 24, 16), Case(1, (33,))),
        ]

    def size(self, case: Case) -> Size:
        return self.paging.size(case)

    def axes(self, case: Case) -> dict[str, int]:
        return self.paging.axes(case)

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        return self.paging.ladder(traced, small)

    def between(self, case: Case) -> Case:
        return self.paging.between(case)


@dataclasses.dataclass(frozen=True)
class MlaPrefill(Mla):
    kind = "mla_paged_prefill_causal"
    query_axis, causal = "total_q", True

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 2, 5), prefill_ladder.batch_of((9, 11), (0, 4))),
            (cls("bfloat16", 16, 1), prefill_ladder.batch_of((3, 40))),
        ]

    def size(self, case: Case) -> Size:
        return Size(sum(case.queries), prefill_sizes.length_bucket(case.queries, case.lengths))

    def axes(self, case: Case) -> dict[str, int]:
        axes = self.paging.axes(case)
        if self.page_size == 1:  # no input has this axis then
            del axes["batch_size"]
        return {"total_q": sum(case.queries), **axes}

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        case, queries = super().case(axes, stored), tuple(stored["qo_indptr"].diff().tolist())
        if len(queries) != case.rows or min(queries, default=0) < 0:
            raise ValueError("qo_indptr does not describe the requests of kv_indptr")
        return dataclasses.replace(case, queries=queries)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        qo_indptr = torch.tensor([0, *itertools.accumulate(case.queries)], dtype=torch.int32)
        return {"qo_indptr": qo_indptr, **super().index_tensors(case)}

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        return prefill_ladder.batches(traced, small)

    def between(self, case: Case) -> Case:
        return prefill_ladder.uneven(case)


OPS = (MlaDecode, MlaPrefill)
