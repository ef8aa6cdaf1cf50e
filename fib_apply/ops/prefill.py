"""Grouped-query attention of many queries per request: alone, ragged, or over a paged cache."""

import dataclasses
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.ops import (
    attention_edges,
    fp8,
    prefill_ladder,
    prefill_reference,
    prefill_sizes,
    sizes,
)
from fib_apply.ops.base import Op, axes_of, in_layout, scale_of, tensor_of
from fib_apply.ops.edges import Edge, Values, make_stale
from fib_apply.ops.gqa_decode import GqaDecode, check_soft_cap, suffixes_of
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import paged_attention, ragged_attention

MLA_DIMS = (192, 128)  # of keys and of values. Otherwise the two are equal


@dataclasses.dataclass(frozen=True)
class Prefill(Op):
    magnitudes = GqaDecode.magnitudes
    helpers: ClassVar[tuple[Callable[..., Any], ...]] = (fp8.as_stored, prefill_reference.attend)
    sinks: ClassVar[bool] = False
    api: ClassVar[str]
    cache_names: ClassVar[tuple[str, str]] = ("k", "v")

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    _: dataclasses.KW_ONLY
    causal: bool = True
    layout: str = "NHD"
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    masked: bool = False  # by a custom mask, a bit for each query and key
    kv_dtype: str = ""  # an fp8 type, if keys and values are not of `dtype`

    def __post_init__(self) -> None:
        check_soft_cap(self.soft_cap)

    @property
    def value_dim(self) -> int:
        return MLA_DIMS[1] if self.head_dim == MLA_DIMS[0] else self.head_dim

    @property
    def cache_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.kv_dtype or self.dtype)
        return dtype

    def strides(self, half: Tensor) -> tuple[int, int, int]:
        """Of a page, a token and a head of the keys or the values."""
        *page, token, head, _ = (half if self.layout == "NHD" else half.transpose(-3, -2)).stride()
        return sum(page), token, head

    def wide_strides(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int, int]:
        """In units of 16 bytes: of a token and a head of q, and of a head of k and of v."""
        token, head = (step * q.itemsize // 16 for step in q.stride()[:2])
        k_head, v_head = (self.strides(half)[2] * half.itemsize // 16 for half in (k, v))
        return token, head, k_head, v_head

    def worth_splitting(self, queries: Sequence[int], lengths: Sequence[int], units: int) -> bool:
        if max(lengths) < 4 * prefill_sizes.LEAST_KEYS:
            return False
        reaches = []
        for count, keys in zip(queries, lengths, strict=True):
            reach = keys - min(count, keys) // 2 if self.causal else keys
            window = self.window_left + 1 + (0 if self.causal else count // 2)
            reaches.append(reach if self.window_left < 0 else min(reach, window))
        shares = max(units // self.num_kv_heads, 1)
        group = self.num_qo_heads // self.num_kv_heads
        return prefill_sizes.worth_splitting(queries, reaches, group, shares)

    def size(self, case: Case) -> Size:
        return prefill_sizes.size_of(case.queries, case.lengths)

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        return prefill_ladder.batches(traced, small)

    def between(self, case: Case) -> Case:
        return prefill_ladder.uneven(case)

    def axes(self, case: Case) -> dict[str, int]:
        masks = {"mask_bytes": sum(_mask_bytes(case))} if self.masked else {}
        return {"total_q": sum(case.queries), **self._cache_axes(case), **masks}

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        masks = {"mask_indptr": _indptr(_mask_bytes(case))} if self.masked else {}
        return {"qo_indptr": _indptr(case.queries), "kv_indptr": _indptr(case.lengths), **masks}

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        given: dict[str, Any] = {"sm_scale": case.scalars.get("sm_scale", self.head_dim**-0.5)}
        if self.masked:
            count = (sum(_mask_bytes(case)),)
            given["packed_mask"] = torch.randint(-128, 128, count, dtype=torch.int8, device=device)
        return self._normal_inputs(case, device, {"q": magnitude}, **given)

    def edges(self, case: Case) -> Sequence[Edge]:
        def hide(values: Values) -> None:
            values["packed_mask"][: -(-len(values["packed_mask"]) // 2)] = 0

        k, v = self.cache_names
        return [
            attention_edges.low_scores(case, "q", k),
            attention_edges.outliers(case, v),
            *[Edge("with queries whose mask hides every key", case, hide)] * self.masked,
            *self._batch_edges(case),
        ]

    def _batch_edges(self, case: Case) -> Sequence[Edge]:
        return ()

    def tolerance(self, name: str, expected: Tensor) -> Tensor:
        alike = GqaDecode(self.dtype, 1, 1, self.head_dim, 1, soft_cap=self.soft_cap)
        return alike.tolerance(name, expected)

    def _name(self) -> str:
        suffixes = suffixes_of(self, self.masked)
        return f"{self.kind}{'_causal' * self.causal}{self._sizes_in_name()}{suffixes}"

    def _sizes_in_name(self) -> str:
        return f"_h{self.num_qo_heads}_kv{self.num_kv_heads}_d{self.head_dim}"

    def _definition(self) -> dict[str, Any]:
        qk, vo = ("qk_dim", "vo_dim") if self.head_dim != self.value_dim else ("head_dim",) * 2
        constant = {"num_qo_heads": self.num_qo_heads, "num_kv_heads": self.num_kv_heads}
        constant |= {qk: self.head_dim, vo: self.value_dim}
        cache, table, more = self._cache_definition()
        stored = fp8.declared(self.dtype, self.kv_dtype)
        masks = {"packed_mask": tensor_of("int8", "mask_bytes")} if self.masked else {}
        if masks and table:
            masks["mask_indptr"] = tensor_of("int32", "len_indptr")
        return {
            "description": "Prefill attention. Masks align bottom-right, and the LSE is in base 2.",
            "tags": ["stage:prefill", f"fi_api:flashinfer.prefill.{self.api}"],
            "axes": axes_of(*self.axes(batch_of((1, 1))), **constant, **more),
            "inputs": {
                "q": tensor_of(self.dtype, "total_q", "num_qo_heads", qk),
                self.cache_names[0]: tensor_of(stored, *cache, qk),
                self.cache_names[1]: tensor_of(stored, *cache, vo),
                **{name: tensor_of("int32", axis) for name, axis in table.items()},
                **masks,
                "sm_scale": {"shape": None, "dtype": "float32"},
            },
            "outputs": {
                "output": tensor_of(self.dtype, "total_q", "num_qo_heads", vo),
                "lse": tensor_of("float32", "total_q", "num_qo_heads"),
            },
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return getattr(prefill_reference, self.kind.removeprefix("gqa_")), self._arguments

    @property
    def _arguments(self) -> dict[str, Any]:
        variant = (self.causal, self.window_left, self.soft_cap, self.alibi)
        return {"layout": self.layout, "variant": variant}

    @abstractmethod
    def _cache_axes(self, case: Case) -> dict[str, int]: ...

    @abstractmethod
    def _cache_definition(self) -> tuple[list[str], dict[str, str], dict[str, int]]:
        """The keys' leading axes, each index tensor's axis, and further constant axes."""


@dataclasses.dataclass(frozen=True)
class SinglePrefill(Prefill):
    kind = "gqa_single_prefill"
    op_type = "gqa_ragged"
    bytes_moved = staticmethod(ragged_attention)
    api = "single_prefill_with_kv_cache"

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        op = cls("float16", 3, 1, 64, causal=False, masked=True)
        return [(op, batch_of((5, 43)))]

    def size(self, case: Case) -> Size:
        """Its length is the keys for each query, so that all whole prompts share one."""
        (queries,), (keys,) = case.queries, case.lengths
        return Size(prefill_sizes.rows_bucket(queries), sizes.bucket(keys / max(queries, 1)))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        ratios = [size.length for size in traced]
        cases = []
        for rows in prefill_ladder.query_rungs(traced, small):
            most = min(prefill_ladder.MOST_WORK // rows, sizes.LONGEST_REQUEST) // rows
            high = 2 if small else sizes.bucket(min(2 * max(ratios), most))
            low = min(max(min(ratios) // 2, 1), 1 if small else high)
            cases += [batch_of((rows, rows * ratio)) for ratio in sizes.rungs(low, high, 3)]
        return cases

    def between(self, case: Case) -> Case:
        queries, lengths = ((n - n // 7,) for n in (*case.queries, *case.lengths))
        return dataclasses.replace(case, queries=queries, lengths=lengths)

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        return _case([axes["total_q"]], [axes["total_kv"]], stored)

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        return {}

    def _cache_axes(self, case: Case) -> dict[str, int]:
        return {"total_kv": case.lengths[0]}

    def _cache_definition(self) -> tuple[list[str], dict[str, str], dict[str, int]]:
        return in_layout(self.layout, "total_kv", "num_kv_heads"), {}, {}


@dataclasses.dataclass(frozen=True)
class RaggedPrefill(Prefill):
    kind = "gqa_ragged_prefill"
    op_type = "gqa_ragged"
    related_types = ("mla_ragged",)
    bytes_moved = staticmethod(ragged_attention)
    api = "BatchPrefillWithRaggedKVCacheWrapper"

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        heads = {"num_qo_heads", "num_kv_heads"}
        if set(axes) not in ({*heads, "head_dim"}, {*heads, "qk_dim", "vo_dim"}):
            return []
        dim = axes.get("head_dim", MLA_DIMS[0])
        return [cls(dtype, axes["num_qo_heads"], axes["num_kv_heads"], dim)]

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 4, 1, 128), batch_of((35, 70), (0, 0), (1, 1))),
            (cls("bfloat16", 1, 1, 192, window_left=40, soft_cap=30.0), batch_of((20, 90))),
        ]

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        queries, lengths = (stored[name].diff().tolist() for name in ("qo_indptr", "kv_indptr"))
        return _case(queries, lengths, stored)

    def _batch_edges(self, case: Case) -> Sequence[Edge]:
        def stale(values: Values) -> None:
            for name in self.cache_names:
                make_stale(values[name].movedim(self.layout.index("N"), 0), slice(-3, None))

        # A graph's buffers go on after the last real key. Here a request without queries has them.
        queries, lengths = (*case.queries, 0), (*case.lengths, 3)
        padded = dataclasses.replace(case, rows=case.rows + 1, queries=queries, lengths=lengths)
        short = attention_edges.short_prefills(case, self.causal)
        return [*short, Edge("with NaN after the last request's keys", padded, stale)]

    def _name(self) -> str:
        name, heads = super()._name(), self.num_qo_heads
        public = f"mla_ragged_prefill_causal_h{heads}_qk192_vo128"
        return name.replace(f"{RaggedPrefill.kind}_causal_h{heads}_kv{heads}_d192", public)

    def _cache_axes(self, case: Case) -> dict[str, int]:
        return {"total_kv": sum(case.lengths), "len_indptr": case.rows + 1}

    def _cache_definition(self) -> tuple[list[str], dict[str, str], dict[str, int]]:
        table = dict.fromkeys(("qo_indptr", "kv_indptr"), "len_indptr")
        return in_layout(self.layout, "total_kv", "num_kv_heads"), table, {}


@dataclasses.dataclass(frozen=True)
class PagedPrefill(Prefill):
    kind = "gqa_paged_prefill"
    op_type = "gqa_paged"
    bytes_moved = staticmethod(paged_attention)
    api = "BatchPrefillWithPagedKVCacheWrapper"
    cache_names = ("k_cache", "v_cache")
    public_axes: ClassVar[tuple[str, ...]] = GqaDecode.public_axes

    page_size: int

    @property
    def looked_up(self) -> Mapping[str, str]:
        return dict.fromkeys(self.cache_names, "kv_indices")

    @property
    def _paging(self) -> GqaDecode:
        """Decode's page table is the same."""
        return GqaDecode(self.dtype, 1, 1, self.head_dim, self.page_size)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        odd = cls("bfloat16", 6, 1, 256, 5, layout="HND", alibi=True, kv_dtype=fp8.E4M3FN)
        return [
            (cls("bfloat16", 4, 1, 128, 1), batch_of((3, 1030), (2, 2))),
            (odd, batch_of((4, 37))),
            (cls("float16", 2, 1, 512, 16, causal=False, kv_dtype=fp8.E4M3FNUZ), batch_of((3, 20))),
        ]

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        keys = self._paging.case(axes, stored)
        case = _case(stored["qo_indptr"].diff().tolist(), keys.lengths, stored)
        return dataclasses.replace(case, pages=keys.pages)

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        return super().index_tensors(case) | self._paging.index_tensors(case)

    def _batch_edges(self, case: Case) -> Sequence[Edge]:
        uneven = attention_edges.with_unused_slots(case, self.page_size)
        return [
            *attention_edges.short_prefills(case, self.causal),
            *attention_edges.of_pages(uneven, self.cache_names, 1 + self.layout.index("N")),
        ]

    def _sizes_in_name(self) -> str:
        return f"{super()._sizes_in_name()}_ps{self.page_size}"

    def _cache_axes(self, case: Case) -> dict[str, int]:
        axes = self._paging.axes(case)
        return {name: n for name, n in axes.items() if name != "batch_size" or self.page_size > 1}

    def _cache_definition(self) -> tuple[list[str], dict[str, str], dict[str, int]]:
        table = dict.fromkeys(("qo_indptr", "kv_indptr"), "len_indptr")
        table["kv_indices"] = "num_kv_indices"
        if self.page_size > 1:
            table["kv_last_page_len"] = "batch_size"
        cache = ["num_pages", *in_layout(self.layout, "page_size", "num_kv_heads")]
        return cache, table, {"page_size": self.page_size}


def _case(queries: Sequence[int], lengths: Sequence[int], stored: Mapping[str, Any]) -> Case:
    if len(queries) != len(lengths) or min((*queries, *lengths), default=0) < 0:
        raise ValueError("qo_indptr and kv_indptr do not describe one batch")
    if not sum(queries):
        raise ValueError("there are no queries")
    return Case(len(queries), tuple(lengths), scalars=scale_of(stored), queries=tuple(queries))


def _mask_bytes(case: Case) -> list[int]:
    return [-(-count * keys // 8) for count, keys in zip(case.queries, case.lengths, strict=True)]


def _indptr(counts: Iterable[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)


OPS = (SinglePrefill, RaggedPrefill, PagedPrefill)
