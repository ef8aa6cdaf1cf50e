"""Grouped-query attention of one new token per request over a paged KV cache."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from fib_apply.errors import Declined
from fib_apply.ops import attention_edges, fp8, sizes
from fib_apply.ops.base import (
    SMALL_LENGTH,
    SMALL_ROWS,
    Op,
    axes_of,
    in_layout,
    scale_of,
    tensor_of,
    typical_of,
)
from fib_apply.ops.edges import Edge
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import paged_attention

MOST_SPARE_PROGRAMS = 2048
# The kernels' tanh is 1 - 2 / (e + 1), so a score is off by up to 2**-22 of the cap: at the upper
# end, a quarter of fp16's epsilon. The lower end keeps 2 / cap far from overflow.
SOFT_CAPS = (2.0**-10, 2.0**10)
LARGEST_SCORE = 64  # of the test inputs: over five deviations at their greatest magnitude


class CapOutOfRange(Declined, ValueError):
    """No op has such a cap, so neither a call, a name nor older evidence leads to a kernel."""


def check_soft_cap(cap: float) -> None:
    if cap and not SOFT_CAPS[0] <= cap <= SOFT_CAPS[1]:
        raise CapOutOfRange("the soft cap is not between 1/1024 and 1024")


def suffixes_of(op: Any, masked: bool = False) -> str:
    """What a name says of a variant of attention."""
    return (
        ("_hnd" if op.layout == "HND" else "")
        + (f"_window{op.window_left}" if op.window_left >= 0 else "")
        + (f"_cap{op.soft_cap!r}" if op.soft_cap else "")
        + ("_alibi" if op.alibi else "")
        + ("_masked" if masked else "")
        + fp8.suffix(op.kv_dtype)
    )


def attend_one(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sm_scale: float,
    window_left: int,
    soft_cap: float,
    alibi: bool,
) -> "tuple[torch.Tensor, torch.Tensor]":
    if keys.dtype == torch.int8:  # the bits of a dtype that definitions cannot name
        keys, values = keys.view(torch.float8_e4m3fnuz), values.view(torch.float8_e4m3fnuz)
    length, kv_heads, head_dim = keys.shape
    start = max(length - 1 - window_left, 0) if window_left >= 0 else 0
    queries = q.float().reshape(kv_heads, -1, head_dim)
    scores = queries @ keys[start:].float().permute(1, 2, 0) * sm_scale
    if soft_cap > 0:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if alibi:
        whole = 1 << (len(q).bit_length() - 1)
        head = torch.arange(len(q), device=q.device).reshape(kv_heads, -1, 1)
        steps = torch.where(head < whole, 2 * head + 2, 2 * (head - whole) + 1)
        scores += torch.exp2(steps * (-4 / whole)) * torch.arange(start, length, device=q.device)
    output = scores.softmax(-1) @ values[start:].float().transpose(0, 1)
    return output.flatten(0, 1).to(q.dtype), scores.logsumexp(-1).flatten() / math.log(2)


def gqa_paged_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    sm_scale: float,
    layout: str,
    kv_last_page_len: "torch.Tensor | None" = None,
    **variant: "Any",
) -> "tuple[torch.Tensor, torch.Tensor]":
    if layout == "HND":
        k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    output = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    lse = torch.full(q.shape[:2], -math.inf, dtype=torch.float32, device=q.device)
    starts = kv_indptr.tolist()
    filled = [1] * len(q) if kv_last_page_len is None else kv_last_page_len.tolist()
    for request in range(len(q)):
        pages = kv_indices[starts[request] : starts[request + 1]].long()
        end = (len(pages) - 1) * k_cache.shape[1] + filled[request]
        if len(pages) == 0 or end == 0:
            continue
        keys, values = k_cache[pages].flatten(0, 1)[:end], v_cache[pages].flatten(0, 1)[:end]
        output[request], lse[request] = attend_one(q[request], keys, values, sm_scale, **variant)
    return output, lse


@dataclasses.dataclass(frozen=True)
class GqaDecode(Op):
    kind = "gqa_paged_decode"
    op_type = "gqa_paged"
    bytes_moved = staticmethod(paged_attention)
    public_axes = ("num_qo_heads", "num_kv_heads", "head_dim", "page_size")
    # These scale the scores: flat attention shows a dropped token, large scores show the cap.
    magnitudes = (1.0, 0.05, 12.0)
    helpers: ClassVar[tuple[Callable[..., Any], ...]] = (attend_one,)
    sinks: ClassVar[bool] = False

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    layout: str = "NHD"
    window_left: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    kv_dtype: str = ""

    def __post_init__(self) -> None:
        check_soft_cap(self.soft_cap)

    @property
    def cache_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.kv_dtype or self.dtype)
        return dtype

    @property
    def looked_up(self) -> Mapping[str, str]:
        return dict.fromkeys(("k_cache", "v_cache"), "kv_indices")

    @property
    def variant(self) -> dict[str, Any]:
        """The constants that a reference takes."""
        names = ("layout", "window_left", "soft_cap", "alibi")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 4, 1, 128, 1), Case(3, (601, 0, 5))),
            (cls("float16", 6, 2, 64, 16, "HND", soft_cap=30.0), Case(2, (33, 16))),
            (cls("bfloat16", 20, 1, 256, 5, window_left=70), Case(1, (91,))),
            (cls("bfloat16", 6, 1, 64, 1), Case(33, (1,) * 32 + (1030,))),
            (cls("bfloat16", 6, 1, 512, 2, alibi=True), Case(2, (70, 3))),
            (cls("bfloat16", 4, 2, 128, 16, kv_dtype=fp8.E4M3FN), Case(1, (150,))),
            (cls("float16", 4, 1, 128, 1, kv_dtype=fp8.E4M3FNUZ), Case(2, (1, 150))),
        ]

    def counters(self, rows: int) -> int:
        """The most that the shipped kernel needs: two for a request's head, one for a spare."""
        return 2 * rows * self.num_qo_heads + MOST_SPARE_PROGRAMS

    def pages_of(self, case: Case) -> list[int]:
        return [-(-length // self.page_size) for length in case.lengths]

    def length_bucket(self, pages: int, rows: int) -> int:
        # From pages alone: the fill of each last page may be known only on the device.
        return sizes.bucket(pages * self.page_size / rows)

    def size(self, case: Case) -> Size:
        return Size(case.rows, self.length_bucket(sum(self.pages_of(case)), case.rows))

    def axes(self, case: Case) -> dict[str, int]:
        pages = sum(self.pages_of(case))
        return {
            "batch_size": case.rows,
            "num_pages": max(pages, 1),
            "len_indptr": case.rows + 1,
            "num_kv_indices": pages,
        }

    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        indptr = stored["kv_indptr"]
        pages = indptr.diff()
        last = stored.get("kv_last_page_len", torch.ones_like(pages))
        lengths = torch.where(pages > 0, (pages - 1) * self.page_size + last, 0)
        table = stored["kv_indices"][indptr[0] : indptr[-1]]
        if len(table) != pages.sum() or (pages < 0).any() or (lengths < 0).any():
            raise ValueError("kv_indptr does not describe kv_indices")
        return Case(len(pages), tuple(lengths.tolist()), table, scale_of(stored))

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        capacity = max(size.capacity for size in traced)
        batches = sorted({size.rows for size in traced})
        if small:
            batches = sorted({min(rows, SMALL_ROWS) for rows in (batches[0], batches[-1])})
        else:  # a graph's batch size never changes, so a few such are measured exactly
            exact = batches if capacity and len(batches) <= 4 else []
            batches = sorted({*exact, *sizes.batch_rungs(batches[0], batches[-1])})
        longest = max(size.length for size in traced) * 4
        shortest = max(min(size.length for size in traced) // 2, 1)
        cases = []
        for rows in batches:
            high = sizes.longest_mean(rows, capacity or longest * rows)
            high = min(high, SMALL_LENGTH) if small else high
            low = 1 if capacity else min(shortest, high)
            lengths = sizes.rungs(low, high, 3 if small else max(24 // len(batches), 5))
            cases += [Case(rows, (length,) * rows) for length in lengths]
            # One long request among short ones: as long as fits, and a moderate one.
            tail = min(
                capacity or high * rows // 2, SMALL_LENGTH if small else sizes.LONGEST_REQUEST
            )
            for long in (tail, tail // 16) if rows > 1 else (tail,) if capacity else ():
                cases.append(Case(rows, (max(long // 256, 1),) * (rows - 1) + (max(long, 1),)))
        return list(dict.fromkeys(cases))

    def between(self, case: Case) -> Case:
        draw = torch.Generator().manual_seed(sum(case.lengths))
        shares = torch.rand(case.rows, generator=draw).tolist()
        lengths = [math.ceil(n * share) for n, share in zip(case.lengths, shares, strict=True)]
        if case.rows > 2:
            lengths[1] = 0
        return dataclasses.replace(case, lengths=tuple(lengths), pages=None)

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        sm_scale = case.scalars.get("sm_scale", self.head_dim**-0.5)
        return self._normal_inputs(case, device, {"q": magnitude}, sm_scale=sm_scale)

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        pages = self.pages_of(case)
        tensors = {
            "kv_indptr": torch.tensor([0, *itertools.accumulate(pages)]),
            "kv_indices": torch.randperm(sum(pages)) if case.pages is None else case.pages,
        }
        if self.page_size > 1:
            last = [(length - 1) % self.page_size + 1 if length else 0 for length in case.lengths]
            tensors["kv_last_page_len"] = torch.tensor(last)
        return {name: tensor.int() for name, tensor in tensors.items()}

    def edges(self, case: Case) -> Sequence[Edge]:
        uneven = attention_edges.with_unused_slots(case, self.page_size)
        return [
            attention_edges.low_scores(case, "q", "k_cache"),
            attention_edges.outliers(case, "v_cache"),
            *attention_edges.short_decodes(case, self.page_size),
            *attention_edges.of_pages(uneven, [*self.looked_up], 1 + self.layout.index("N")),
        ]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        # flashinfer's tanh is a hardware approximation, good to 2**-11 of the capped score.
        # Its ALiBi bias grows with the position: at 128K, float32 rounds a score by 2**-7.
        score_error = min(self.soft_cap, LARGEST_SCORE) * 2**-11 + self.alibi * 2**-7
        error = torch.finfo(self.torch_dtype).eps + score_error
        if name == "lse":  # its tensor-core kernel sums probabilities rounded to the dtype
            # An empty request's may be -5e4 plus a few, where that stands for minus infinity.
            return torch.where(expected < -4.9e4, 16, error + score_error + 1e-5 * expected.abs())
        # Probabilities and partial results are rounded to the dtype before they are summed,
        # so an element's error goes with the size of its whole row. The two sides' roundings
        # add up to a deviation of about 0.4 eps of it; 3 eps is seven such deviations.
        return error * (2 * expected.abs() + 3 * typical_of(expected))

    def _name(self) -> str:
        return (
            f"{self.kind}_h{self.num_qo_heads}_kv{self.num_kv_heads}"
            f"_d{self.head_dim}_ps{self.page_size}{suffixes_of(self)}"
        )

    def _definition(self) -> dict[str, Any]:
        heads = tensor_of(self.dtype, "batch_size", "num_qo_heads", "head_dim")
        page = in_layout(self.layout, "page_size", "num_kv_heads")
        cache = tensor_of(fp8.declared(self.dtype, self.kv_dtype), "num_pages", *page, "head_dim")
        last = {"kv_last_page_len": tensor_of("int32", "batch_size")} if self.page_size > 1 else {}
        return {
            "description": "Decode attention over a paged cache. The LSE is in base 2.",
            "tags": ["stage:decode", "fi_api:flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper"],
            "axes": axes_of(
                *("batch_size", "num_pages", "len_indptr", "num_kv_indices"),
                num_qo_heads=self.num_qo_heads,
                num_kv_heads=self.num_kv_heads,
                head_dim=self.head_dim,
                page_size=self.page_size,
            ),
            "constraints": ["len_indptr == batch_size + 1"],
            "inputs": {
                "q": heads,
                "k_cache": cache,
                "v_cache": cache,
                "kv_indptr": tensor_of("int32", "len_indptr"),
                "kv_indices": tensor_of("int32", "num_kv_indices"),
                **last,
                "sm_scale": {"shape": None, "dtype": "float32"},
            },
            "outputs": {"output": heads, "lse": tensor_of("float32", "batch_size", "num_qo_heads")},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return gqa_paged_decode, self.variant


OPS = (GqaDecode,)
