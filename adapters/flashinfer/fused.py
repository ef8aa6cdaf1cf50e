"""The chains of flashinfer's calls, and of torch's linear among them, that one kernel replaces."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from fib_apply.adapters.base import Call, Tensors, require
from fib_apply.adapters.fused import Chain, Functions, Step, require_same
from fib_apply.ops.fused import (
    SCRATCH,
    Fused,
    GatedGemm,
    NormedGatedGemm,
    NormedGemm,
    QkNorm,
    QkNormRope,
)


class HeadNorms(Chain):
    name = "qk_rmsnorm"
    parts: ClassVar[tuple[str, ...]] = ("rmsnorm", "rmsnorm")
    target = "flashinfer.norm:rmsnorm"
    op_class: ClassVar[type[QkNorm]] = QkNorm

    def join(self, *steps: Step) -> tuple[Fused, Tensors]:
        first, second, *turns = steps
        for step in (first, second):
            in_place = "in_place" in step.call.form.flags and step.tensors[0].ndim == 3
            require(in_place, "a norm is not of heads, in place")
        (q, q_weight), (k, k_weight) = first.tensors, second.tensors
        norm: Any = first.call.op
        require(norm == second.call.op and len(q) == len(k), "the norms differ")
        op = self.op_class(norm.dtype, q.shape[1], k.shape[1], norm.hidden_size, norm.eps)
        for turn in turns:
            require(turn.call.op == op.rope, "the rotation is not of whole heads, by halves")
            for normed, turned in zip((q, k), turn.tensors, strict=False):
                require_same(normed, turned.view(len(turned), -1, op.head_dim))
        return op, (q, k, q_weight, k_weight, *(x for turn in turns for x in turn.tensors[2:]))

    def check(self, call: Call, tensors: Tensors) -> None:
        """The calls' own adapters have approved all that the kernel needs."""

    def separately(self, functions: Functions, op: QkNorm, inputs: Tensors) -> list[Tensor]:
        q, k, q_weight, k_weight, *angles = inputs
        functions[0](q, q_weight, op.eps, out=q)
        functions[1](k, k_weight, op.eps, out=k)
        if angles:
            functions[2](angles[1], q.flatten(1), k.flatten(1), op.head_dim, angles[0])
        return []

    def operands(self, op: Any, inputs: Tensors, new: Sequence[Tensor]) -> Tensors:
        return (*inputs, inputs[0], inputs[0])[:6]

    def returned(self, last: Step, results: Sequence[Tensor]) -> Tensor | None:
        return last.tensors[0] if last.adapter.name == "rmsnorm" else None


class HeadNormsAndRope(HeadNorms):
    name = "qk_rmsnorm_rope"
    parts = ("rmsnorm", "rmsnorm", "apply_rope_with_cos_sin_cache_inplace")
    op_class = QkNormRope


class GatedProduct(Chain):
    name = "linear_silu_and_mul"
    parts: ClassVar[tuple[str, ...]] = ("linear", "silu_and_mul")
    target = "flashinfer.activation:silu_and_mul"
    op_class: ClassVar[type[Fused]] = GatedGemm

    def join(self, *steps: Step) -> tuple[Fused, Tensors]:
        product, activation = steps
        op: Any = product.call.op
        require(product.tensors[0].ndim == 2 and not op.bias, "the product is not a plain one")
        gates = activation.tensors[0]
        fits = gates.shape == (product.call.size.rows, op.n) and gates.dtype == op.torch_dtype
        require(fits, "the calls do not feed one another")
        require_same(product.result, gates)
        return GatedGemm(op.dtype, op.n, op.k), product.tensors

    def existing(self, steps: Sequence[Step]) -> list[Tensor]:
        return [*steps[-1].tensors]  # the product, and any `out`

    def separately(self, functions: Functions, op: Any, inputs: Tensors) -> list[Tensor]:
        product = functions[0](*inputs, None)
        return [product, functions[1](product)]

    def operands(self, op: Any, inputs: Tensors, new: Sequence[Tensor]) -> Tensors:
        return (*inputs, *new)


class NormedProduct(Chain):
    name = "fused_add_rmsnorm_linear"
    parts: ClassVar[tuple[str, ...]] = ("fused_add_rmsnorm", "linear")
    target = "flashinfer.norm:fused_add_rmsnorm"
    op_class: ClassVar[type[Fused]] = NormedGemm
    scratch = SCRATCH

    def join(self, *steps: Step) -> tuple[Fused, Tensors]:
        norm, product = steps[:2]
        require_same(norm.tensors[0], product.tensors[0])
        first: Any = norm.call.op
        second: Any = product.call.op
        op = NormedGemm(second.dtype, second.n, second.k, first.eps, second.bias)
        return op, (*norm.tensors, *product.tensors[1:])

    def separately(self, functions: Functions, op: Any, inputs: Tensors) -> list[Tensor]:
        x, residual, weight, b, *bias = inputs
        functions[0](x, residual, weight, op.eps)
        product = functions[1](x, b, bias[0] if bias else None)
        return [product, *(activation(product) for activation in functions[2:])]

    def operands(self, op: Any, inputs: Tensors, new: Sequence[Tensor]) -> Tensors:
        return (*inputs[:4], inputs[-1], new[0], *new[-2:])


class NormedGatedProduct(NormedProduct):
    name = "fused_add_rmsnorm_linear_silu_and_mul"
    parts = ("fused_add_rmsnorm", "linear", "silu_and_mul")
    op_class = NormedGatedGemm

    def join(self, *steps: Step) -> tuple[Fused, Tensors]:
        GatedProduct().join(*steps[1:])
        op: Any
        op, inputs = super().join(*steps)
        return NormedGatedGemm(op.dtype, op.n, op.k, op.eps), inputs

    def existing(self, steps: Sequence[Step]) -> list[Tensor]:
        return GatedProduct().existing(steps)


ADAPTERS = (HeadNorms(), HeadNormsAndRope(), GatedProduct(), NormedProduct(), NormedGatedProduct())
