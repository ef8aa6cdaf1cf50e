"""Latent attention over a cache in fp8. As for other attention, adapters apply its scales."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.fp8 import as_stored
from fib_apply.ops.mla import Mla, MlaDecode, MlaPrefill, mla_paged
from fib_apply.ops.prefill_ladder import batch_of
from fib_apply.ops.sizes import Case


def mla_paged_fp8(
    ckv_cache: torch.Tensor, kpe_cache: torch.Tensor, **rest: "Any"
) -> "tuple[torch.Tensor, torch.Tensor]":
    return mla_paged(ckv_cache=as_stored(ckv_cache), kpe_cache=as_stored(kpe_cache), **rest)


@dataclasses.dataclass(frozen=True)
class Fp8Mla(Mla):
    helpers = (as_stored, mla_paged)

    kv_dtype: str = fp8.E4M3FN

    def __post_init__(self) -> None:
        if not self.kv_dtype:
            raise ValueError("the cache is not fp8")

    @property
    def cache_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.kv_dtype)
        return dtype

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence[Op]:
        return []

    def _name(self) -> str:
        return super()._name().replace("_fp8", "") + fp8.suffix(self.kv_dtype)

    def _definition(self) -> dict[str, Any]:
        fields = super()._definition()
        for name in self.looked_up:
            fields["inputs"][name]["dtype"] = fp8.declared(self.dtype, self.kv_dtype)
        return fields

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return mla_paged_fp8, {}


@dataclasses.dataclass(frozen=True)
class Fp8MlaDecode(Fp8Mla, MlaDecode):
    kind = "mla_paged_decode_fp8"

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 16, 1), Case(2, (70, 0)))]


@dataclasses.dataclass(frozen=True)
class Fp8MlaPrefill(Fp8Mla, MlaPrefill):
    kind = "mla_paged_prefill_causal_fp8"

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 2, 16, kv_dtype=fp8.E4M3FNUZ), batch_of((9, 21), (0, 4)))]


OPS = (Fp8MlaDecode, Fp8MlaPrefill)


def with_cache(op: Mla, kv_dtype: str) -> Mla:
    """`op`, over a cache of that kind of fp8 if one is named."""
    kind = Fp8MlaPrefill if op.causal else Fp8MlaDecode
    return kind(**dataclasses.asdict(op), kv_dtype=kv_dtype) if kv_dtype else op
