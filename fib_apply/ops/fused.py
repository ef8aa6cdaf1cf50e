"""Chains of calls that one kernel can replace in a graph. Every call's result is an output."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.ops.activation import silu_and_mul
from fib_apply.ops.base import SMALL_ROWS, Op, axes_of, tensor_of
from fib_apply.ops.edges import Edge, of_rows
from fib_apply.ops.gemm import Gemm, gemm
from fib_apply.ops.rmsnorm import rmsnorm
from fib_apply.ops.rope import CachedRope, rope_from_cache, rotated
from fib_apply.ops.rows import RowOp
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import Traffic


def qk_rmsnorm(
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    **angles: torch.Tensor,
) -> "tuple[torch.Tensor, torch.Tensor]":
    q, k = rmsnorm(q, q_weight, eps), rmsnorm(k, k_weight, eps)
    return rope_from_cache(q, k, **angles, interleave=False) if angles else (q, k)


def gated_gemm(A: torch.Tensor, B: torch.Tensor) -> "tuple[torch.Tensor, torch.Tensor]":
    C = gemm(A, B)
    return C, silu_and_mul(C)


def add_rmsnorm_gemm(
    A: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    B: torch.Tensor,
    eps: float,
    gated: bool,
    bias: "torch.Tensor | None" = None,
) -> "tuple[torch.Tensor, ...]":
    normed = rmsnorm(A, weight, eps, residual)
    return normed, A + residual, *(gated_gemm(normed, B) if gated else [gemm(normed, B, bias)])


SCRATCH = 512  # float32 elements, in which the programs of a product that repeat a norm count


@dataclass(frozen=True)
class Fused(RowOp):
    op_type = "fused"
    # Beyond the last, launches are too small a share of the time to be worth saving.
    rungs: ClassVar[tuple[int, ...]]

    @property
    @abstractmethod
    def new_widths(self) -> Sequence[int]:
        """Of the matrices that the calls return. The other outputs replace `overwrites`."""

    @property
    def names(self) -> tuple[list[str], list[str]]:
        """Of its inputs, and of its outputs."""
        return _names(self)

    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        """From one row up, since an engine that captures one size captures the smaller ones."""
        most = SMALL_ROWS if small else max(size.rows for size in traced)
        count = 1 + sum(rung < most for rung in self.rungs)
        return [Case(rung) for rung in self.rungs[:count]]


@dataclass(frozen=True)
class QkNorm(Fused):
    kind = "qk_rmsnorm"
    magnitudes = (1.0, 2e-4, 300.0)
    helpers = (rmsnorm, rotated, rope_from_cache)
    overwrites = ("q", "k")
    rungs = (1, 8, 64, 512)

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float

    @property
    def rope(self) -> CachedRope:
        heads = (self.num_qo_heads, self.num_kv_heads)
        return CachedRope(self.dtype, *heads, self.head_dim, self.head_dim, False)

    @property
    def row_elements(self) -> int:
        return self.rope.row_elements

    @property
    def new_widths(self) -> Sequence[int]:
        return ()

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 16, 8, 128, 1e-6), Case(2)),
            (cls("float16", 7, 1, 64, 1e-5), Case(3)),
        ]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        drawn = self.rope.inputs(case, device, magnitude)
        drawn |= {name: self._normal(device, self.head_dim) for name in ("q_weight", "k_weight")}
        return {name: drawn[name] for name in self.names[0]}

    def edges(self, case: Case) -> Sequence[Edge]:
        return of_rows(case, "q", "k")

    @staticmethod
    def bytes_moved(traffic: Traffic) -> float | None:
        return traffic.total(max_seq_len=1)

    def _name(self) -> str:
        eps = "" if self.eps == 1e-6 else f"_eps{self.eps!r}"
        return f"{self.kind}_h{self.num_qo_heads}_kv{self.num_kv_heads}_d{self.head_dim}{eps}"

    def _definition(self) -> dict[str, Any]:
        q = tensor_of(self.dtype, "num_tokens", "num_qo_heads", "head_dim")
        k = tensor_of(self.dtype, "num_tokens", "num_kv_heads", "head_dim")
        weight = tensor_of(self.dtype, "head_dim")
        sizes = {name: getattr(self, name) for name in ("num_qo_heads", "num_kv_heads", "head_dim")}
        return {
            "description": f"An RMS norm of each head of q and of k, with eps {self.eps!r}.",
            "axes": axes_of(*self.axes(Case(1)), **sizes),
            "inputs": {"q": q, "k": k, "q_weight": weight, "k_weight": weight},
            "outputs": {"q_out": q, "k_out": k},
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return qk_rmsnorm, {"eps": self.eps}


@dataclass(frozen=True)
class QkNormRope(QkNorm):
    kind = "qk_rmsnorm_rope"

    def axes(self, case: Case) -> dict[str, int]:
        return self.rope.axes(case)

    def index_tensors(self, case: Case) -> dict[str, Tensor]:
        return self.rope.index_tensors(case)

    def edges(self, case: Case) -> Sequence[Edge]:
        return self.rope.edges(case)

    def tolerance(self, name: str, expected: Tensor) -> Tensor:
        # A norm's last place may differ in both halves of a pair, and the turn mixes them.
        radius = torch.hypot(*expected.chunk(2, -1))
        mixed = torch.finfo(self.torch_dtype).eps * torch.cat([radius, radius], -1)
        return self.rope.tolerance(name, expected) + mixed

    def _definition(self) -> dict[str, Any]:
        fields = super()._definition()
        fields["description"] += " Then a rotary embedding of whole heads, pairing their halves."
        fields["inputs"]["cos_sin_cache"] = tensor_of("float32", "max_seq_len", "head_dim")
        fields["inputs"]["positions"] = tensor_of("int32", "num_tokens")
        return fields


@dataclass(frozen=True)
class FusedGemm(Fused):
    row_axis = "M"
    helpers: ClassVar[tuple[Callable[..., Any], ...]] = (rmsnorm, gemm, silu_and_mul, gated_gemm)
    gated: ClassVar[bool] = True  # whether silu_and_mul follows the product
    bytes_moved = staticmethod(Traffic.total)

    n: int
    k: int

    @property
    def product(self) -> Gemm:
        return Gemm(self.dtype, self.n, self.k)

    @property
    def row_elements(self) -> int:
        return self.product.row_elements

    @property
    def weight_elements(self) -> int:
        return self.n * self.k

    @property
    def new_widths(self) -> Sequence[int]:
        return (self.n, self.n // 2) if self.gated else (self.n,)

    def tolerance(self, name: str, expected: Tensor) -> Tensor:
        if name not in ("C", "gated"):
            return super().tolerance(name, expected)
        # Each of its two factors has a product's error.
        return self.product.tolerance(name, expected) * (2 if name == "gated" else 1)

    def _name(self) -> str:
        return f"{self.kind}_n{self.n}_k{self.k}"

    def _definition(self) -> dict[str, Any]:
        product = self.product.definition()
        fields = {name: product[name] for name in ("description", "axes", "inputs", "outputs")}
        if self.gated:
            fields["description"] += " Then silu_and_mul of C."
            fields["axes"] |= axes_of(half=self.n // 2)
            fields["outputs"]["gated"] = tensor_of(self.dtype, "M", "half")
        return fields


@dataclass(frozen=True)
class GatedGemm(FusedGemm):
    kind = "gemm_silu_and_mul"
    magnitudes = (1.0, 8.0)
    helpers = (gemm, silu_and_mul)
    rungs = (1, 8, 16, 32, 64)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [(cls("bfloat16", 128, 512), Case(3)), (cls("float16", 208, 328), Case(19))]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        return self.product.inputs(case, device, magnitude)

    def edges(self, case: Case) -> Sequence[Edge]:
        # The activation squares an outlier, which must still fit float16.
        return of_rows(case, "A", outlier=32 * math.sqrt(self.k) * (self.dtype == "float16"))

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return gated_gemm, {}


@dataclass(frozen=True)
class NormedGatedGemm(FusedGemm):
    kind = "add_rmsnorm_gemm_silu_and_mul"
    magnitudes = (1.0, 2e-4, 300.0)
    overwrites = ("A", "residual")
    rungs = (1, 2, 4)  # every program repeats the norm

    eps: float

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 64, 1024, 1e-6), Case(1)),
            (cls("float16", 32, 896, 1e-5), Case(3)),
        ]

    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        scales = dict.fromkeys(self.overwrites, magnitude)
        return self._normal_inputs(case, device, scales, B=self.product.inputs(case, device)["B"])

    def edges(self, case: Case) -> Sequence[Edge]:
        return of_rows(case, "A", "residual")

    def _name(self) -> str:
        return super()._name() + ("" if self.eps == 1e-6 else f"_eps{self.eps!r}")

    def _definition(self) -> dict[str, Any]:
        fields = super()._definition()
        rows, weight = fields["inputs"]["A"], tensor_of(self.dtype, "K")
        first = f"A becomes the RMS norm of A + residual, with eps {self.eps!r}. "
        return fields | {
            "description": first + fields["description"],
            "inputs": {"A": rows, "residual": rows, "weight": weight} | fields["inputs"],
            "outputs": {"normed": rows, "total": rows} | fields["outputs"],
        }

    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        return add_rmsnorm_gemm, {"eps": self.eps, "gated": self.gated}


@dataclass(frozen=True)
class NormedGemm(NormedGatedGemm):
    kind = "add_rmsnorm_gemm"
    gated = False

    bias: bool = False

    @property
    def product(self) -> Gemm:
        return Gemm(self.dtype, self.n, self.k, self.bias)

    @classmethod
    def samples(cls) -> Sequence[tuple[Op, Case]]:
        return [
            (cls("bfloat16", 32, 4096, 1e-5), Case(1)),
            (cls("float16", 64, 1536, 1e-6, True), Case(2)),
        ]

    def _name(self) -> str:
        return super()._name() + "_bias" * self.bias


@functools.lru_cache(maxsize=256)
def _names(op: Fused) -> tuple[list[str], list[str]]:
    fields = op._definition()
    return [*fields["inputs"]], [*fields["outputs"]]


OPS = (QkNorm, QkNormRope, GatedGemm, NormedGatedGemm, NormedGemm)
