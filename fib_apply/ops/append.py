"""Copies new tokens' keys and values into their slots of a paged KV cache."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fib_apply.ops.base import Op, axes_of, in_layout, tensor_of
from fib_apply.ops.edges import Edge, Values, far_pages, make_stale
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sizes import Case
from fib_apply.ops.traffic import Traffic

MOST_REQUESTS = 64  # in a test problem


def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    batch_indices: torch.Tensor,
    positions: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    layout: str,
) -> "tuple[torch.Tensor, torch.Tensor]":
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    for cache, new in ((k_cache, append_key), (v_cache, append_value)):
        slots = cache if layout == "NHD" else cache.transpose(1, 2)
        page_size = slots.shape[1]
        pages = kv_indices[kv_indptr[batch_indices] + positions // page_size]
        slots[pages, positions % page_size] = new
    return k_cache, v_cache


@dataclass(frozen=True)
class AppendPagedKV(RowOp):
    kind = "append_paged_kv_cache"
    op_type = "page_append"
    magnitudes = (1.0,)
    overwrites = ("k_cache", "v_cache")
    foreseeable = False  # the cache's strides are constants

    num_kv_heads: int
    head_dim: int
    page_size: int
    layout: str = "NHD"

    @property
    def row_elements(self) -> int:
        return 4 * self.num_kv_heads * self.head_dim  # with their slots

    @property
    def looked_up(self) -> Mapping[str, str]:
        return dict.fromkeys(self.overwrites, "kv_indices")

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 8, 128, 1), Case(3)),
            (cls("float16", 3, 64, 5, "HND"), Case(70)),
        ]

    def written(self, inputs: Mapping[str, Any]) -> list[tuple[torch.Tensor, Any]]:
        """The new tokens' slots. Padding tokens may share one, and any of them may end up in it."""
        positions, size = inputs["positions"], self.page_size
        entries = inputs["kv_indptr"][inputs["batch_indices"]] + positions // size
        slots = inputs["kv_indices"][entries].long() * size + positions % size
        slots, tokens = slots.unique(return_counts=True)
        index = slots[tokens == 1] // size, slots[tokens == 1] % size
        halves = (inputs[name] for name in self.overwrites)
        return [(x if self.layout == "NHD" else x.transpose(1, 2), index) for x in halves]

    def axes(self, case: Case) -> dict[str, int]:
        requests, pages = self._table_shape(case)
        sizes = dict.fromkeys(["num_pages", "num_kv_indices"], requests * pages)
        return {"num_tokens": case.rows, "len_indptr": requests + 1, **sizes}

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        """Each request gets a run of tokens, which starts anywhere in its first two pages."""
        requests, pages = self._table_shape(case)
        tokens = torch.arange(case.rows)
        owners = tokens * requests // case.rows
        starts = torch.randint(self.page_size + 1, (requests,))
        tensors = {
            "batch_indices": owners,
            "positions": starts[owners] + tokens - torch.searchsorted(owners, owners),
            "kv_indices": torch.randperm(requests * pages),
            "kv_indptr": torch.arange(requests + 1) * pages,
        }
        return {name: tensor.int() for name, tensor in tensors.items()}

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        scales = dict.fromkeys(["append_key", "append_value"], magnitude)
        return self._normal_inputs(case, device, scales)

    def edges(self, case: Case) -> Sequence[Edge]:
        def stale(values: Values) -> None:
            for name in self.overwrites:
                make_stale(values[name])

        def extremes(values: Values) -> None:
            limits = torch.finfo(self.torch_dtype)
            for name in ("append_key", "append_value"):
                for n, value in enumerate((limits.max, -math.inf, limits.smallest_normal, 0.0)):
                    values[name][..., n::8] = value

        return [
            Edge("with NaN in the slots that it fills", case, stale),
            Edge("with the greatest and least values", case, extremes),
            far_pages(case),
        ]

    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        return expected.new_zeros(())

    def _table_shape(self, case: Case) -> tuple[int, int]:
        """Requests, and the pages of each."""
        requests = min(case.rows, MOST_REQUESTS)
        return requests, 1 + -(-case.rows // (requests * self.page_size))

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        """What is appended is read and written. The cache is not read."""
        inputs = traffic.definition.inputs.items()
        return 2 * sum(traffic.nbytes(spec) for name, spec in inputs if name.startswith("append_"))

    def _name(self) -> str:
        sizes = f"kv{self.num_kv_heads}_d{self.head_dim}_ps{self.page_size}"
        return f"{self.kind}_{sizes}" + ("_hnd" if self.layout == "HND" else "")

    def _definition(self) -> dict[str, Any]:
        new = tensor_of(self.dtype, "num_tokens", "num_kv_heads", "head_dim")
        page = in_layout(self.layout, "page_size", "num_kv_heads")
        cache = tensor_of(self.dtype, "num_pages", *page, "head_dim")
        return {
            "description": (
                "Writes each token's key and value to its slot. To serve flashinfer's call, a "
                "solution updates k_cache and v_cache in place and returns them."
            ),
            "tags": ["fi_api:flashinfer.page.append_paged_kv_cache"],
            "axes": axes_of(
                *("num_tokens", "num_pages", "len_indptr", "num_kv_indices"),
                num_kv_heads=self.num_kv_heads,
                head_dim=self.head_dim,
                page_size=self.page_size,
            ),
            "inputs": {
                **dict.fromkeys(["append_key", "append_value"], new),
                **dict.fromkeys(["batch_indices", "positions"], tensor_of("int32", "num_tokens")),
                **dict.fromkeys(["k_cache", "v_cache"], cache),
                "kv_indices": tensor_of("int32", "num_kv_indices"),
                "kv_indptr": tensor_of("int32", "len_indptr"),
            },
            "outputs": dict.fromkeys(["k_cache_out", "v_cache_out"], cache),
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return append_paged_kv_cache, {"layout": self.layout}


OPS = (AppendPagedKV,)
