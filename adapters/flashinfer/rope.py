"""The ten rotary embeddings of `flashinfer.rope`: five ways to find angles, in place or not.

Each `read` returns q, k, and then the op's other inputs in the order of its definition.
A call's details are its op.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    BindKernel,
    Call,
    CallSetup,
    Copies,
    Form,
    Function,
    Inputs,
    Reading,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    number,
    require,
    require_like,
)
from fib_apply.adapters.compilable import Compilable
from fib_apply.adapters.flashinfer import WITH_NATIVE
from fib_apply.adapters.heads import INDEX_DTYPES, check_heads, check_indices, require_head_dim
from fib_apply.adapters.layouts import allocator, laid_out, layout_of
from fib_apply.ops.rope import (
    CachedRope,
    ComputedRope,
    Llama31RaggedRope,
    Llama31Rope,
    RaggedRope,
    Rope,
)
from fib_apply.ops.sizes import Case, Size


class _Rope(Compilable):
    op_class: ClassVar[type[Rope]]
    in_place: ClassVar[bool]
    stateless = True
    result_count = 2

    def describe(self, key: Any) -> Call:
        q, k, dtype, device, rotary_dim, interleave, *spectrum = key
        require(len(q) == len(k) == 3, "q or k has an unexpected shape")
        require(math.prod(q) and math.prod(k), "q or k is empty")
        tokens, heads, head_dim = q
        require_head_dim(head_dim)
        rotary_dim = head_dim if rotary_dim is None else rotary_dim
        # Otherwise flashinfer's vectors straddle the halves, and most releases misread them.
        whole = type(rotary_dim) is int and rotary_dim % max(16, head_dim // 16) == 0
        require(whole and 0 < rotary_dim <= head_dim, "the rotary dimension is unusual")
        require(isinstance(interleave, int), "interleave is not a boolean")
        numbers = [number(value, "a frequency parameter") for value in spectrum]
        usable = all(0 < value < math.inf for value in numbers)
        rising = len(numbers) == 2 or not numbers or numbers[2] < numbers[3]  # Llama 3.1's ramp
        require(usable and rising, "a frequency parameter is out of range")
        sizes = (heads, k[1], head_dim, rotary_dim)
        op = self.op_class(dtype_name(dtype), *sizes, bool(interleave), *numbers)
        return Call(op, self.form(), Size(tokens), device, op)

    def check(self, call: Call, tensors: Tensors) -> None:
        op: Rope = call.details
        q, k = _by_head(op, tensors)
        check_heads(call, q, "q", op.num_qo_heads, op.head_dim)
        check_heads(call, k, "k", op.num_kv_heads, op.head_dim)
        # The ROCm port's 0.5.3 reads any index as int32.
        dtypes = INDEX_DTYPES[:1] if torch.version.hip else INDEX_DTYPES
        if isinstance(op, RaggedRope):
            indptr, offsets = tensors[2:]
            require(offsets.numel(), "there are no requests")
            check_indices(call, offsets, "offsets", offsets.numel(), dtypes)
            check_indices(call, indptr, "indptr", offsets.numel() + 1, [offsets.dtype])
        else:
            check_indices(call, tensors[-1], "positions", len(q), dtypes)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        op: Rope = call.details
        heads = _by_head(op, tensors)
        outputs = heads if self.in_place else [torch.empty_like(x) for x in tensors[:2]]
        # Where the kernel's cache, positions and offsets are. It ignores those that the op lacks.
        cache, positions = (2, 3) if isinstance(op, CachedRope) else (0, 2)
        angles = tensors[cache], tensors[positions], tensors[-1]
        launch = bind((*heads, *outputs, *angles), self.in_place)
        new_q, new_k = map(allocator, outputs)

        def overwrite(_: None, *given: Tensor) -> None:
            q, k = given[0], given[1]
            launch(q, k, q, k, given[cache], given[positions], given[-1])

        def allocate(_: None, *given: Tensor) -> tuple[Tensor, Tensor]:
            q, k = new_q(), new_k()
            launch(given[0], given[1], q, k, given[cache], given[positions], given[-1])
            return q, k

        return overwrite if self.in_place else allocate

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> Any:
            # Copies, which a solution may turn in place and still be fallen back from.
            heads = _by_head(call.details, tensors)
            q, k = (x.clone(memory_format=torch.contiguous_format) for x in heads)
            results = function(
                q, k, *(x if x.is_floating_point() else x.int() for x in tensors[2:])
            )
            if not self.in_place:
                pairs = zip(results, tensors, strict=False)
                return tuple(result.contiguous().view(like.shape) for result, like in pairs)
            for target, result in zip(heads, results, strict=True):
                target.copy_(result)
            return None

        return serve

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        q, k = _by_head(call.details, tensors)
        return Snapshot(layout_of(q=q, k=k), {"num_tokens": call.size.rows})

    def setup(self, op: Rope, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        laid = laid_out({"q": inputs["q"], "k": inputs["k"]}, case.layout)

        def results(returned: Any) -> dict[str, Tensor]:
            q, k = _by_head(op, tuple(laid.values()) if self.in_place else returned)
            return {"q_out": q, "k_out": k}

        return CallSetup([(self._arguments(op, {**inputs, **laid}), {})], laid, [], results)

    def _arguments(self, op: Any, inputs: Inputs) -> tuple[Any, ...]:
        return (*inputs.values(), *op.options.values())


class _Cached(_Rope):
    op_class, ignored = CachedRope, WITH_NATIVE

    @staticmethod
    def read(
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        head_size: int,
        cos_sin_cache: Tensor,
        is_neox: bool,
    ) -> Reading:
        call = (
            query.shape, key.shape, query.dtype, query.get_device(),
            cos_sin_cache.shape[-1], not is_neox, head_size,
        )  # fmt: skip
        return call, None, (query, key, cos_sin_cache, positions)

    def describe(self, key: Any) -> Call:
        q, k, *rest, head_size = key
        require_head_dim(head_size if type(head_size) is int else 0)
        # Rows of whole heads. A tensor that has an axis of heads is left as it is.
        q, k = (
            (shape[0], shape[1] // head_size, head_size)
            if len(shape) == 2 and shape[1] % head_size == 0
            else shape
            for shape in (q, k)
        )
        require(q[-1:] == k[-1:] == (head_size,), "q or k has an unexpected shape")
        return super().describe((q, k, *rest))

    def check(self, call: Call, tensors: Tensors) -> None:
        super().check(call, tensors)
        cache = tensors[2]
        shape = (len(cache), call.details.rotary_dim)
        require_like(cache, "cos_sin_cache", shape, torch.float32, call.device)
        require(cache.is_contiguous(), "cos_sin_cache is not contiguous")

    def _arguments(self, op: Any, inputs: Inputs) -> tuple[Any, ...]:
        q, k, cache, positions = inputs.values()
        q, k = (x.flatten(1) if x[0].is_contiguous() else x for x in (q, k))
        return positions, q, k, op.head_dim, cache, not op.interleave


class _ByPosition(_Rope):
    op_class = ComputedRope

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        pos_ids: Tensor,
        rotary_dim: int | None,
        interleave: bool,
        rope_scale: float,
        rope_theta: float,
    ) -> Reading:
        key = (q.shape, k.shape, q.dtype, q.get_device(), rotary_dim, interleave)
        return (*key, rope_scale, rope_theta), None, (q, k, pos_ids)


class _ByOffset(_Rope):
    op_class = RaggedRope

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        indptr: Tensor,
        offsets: Tensor,
        rotary_dim: int | None,
        interleave: bool,
        rope_scale: float,
        rope_theta: float,
    ) -> Reading:
        key = (q.shape, k.shape, q.dtype, q.get_device(), rotary_dim, interleave)
        return (*key, rope_scale, rope_theta), None, (q, k, indptr, offsets)


class _Llama31ByPosition(_Rope):
    op_class = Llama31Rope

    @staticmethod
    def read(
        q: Tensor, k: Tensor, pos_ids: Tensor, rotary_dim: int | None, interleave: bool,
        rope_scale: float, rope_theta: float,
        low_freq_factor: float, high_freq_factor: float, old_context_len: int,
    ) -> Reading:  # fmt: skip
        key = (q.shape, k.shape, q.dtype, q.get_device(), rotary_dim, interleave)
        spectrum = (rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len)
        return key + spectrum, None, (q, k, pos_ids)


class _Llama31ByOffset(_Rope):
    op_class = Llama31RaggedRope

    @staticmethod
    def read(
        q: Tensor, k: Tensor, indptr: Tensor, offsets: Tensor, rotary_dim: int | None,
        interleave: bool, rope_scale: float, rope_theta: float,
        low_freq_factor: float, high_freq_factor: float, old_context_len: int,
    ) -> Reading:  # fmt: skip
        key = (q.shape, k.shape, q.dtype, q.get_device(), rotary_dim, interleave)
        spectrum = (rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len)
        return key + spectrum, None, (q, k, indptr, offsets)


def _by_head(op: Rope, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of q and k as [tokens, heads, head_dim]."""
    return [x.view(len(x), -1, op.head_dim) if x.ndim == 2 else x for x in tensors[:2]]


def _adapter(family: type[_Rope], in_place: bool) -> Adapter:
    name = f"apply_{family.op_class.kind}" + ("_inplace" if in_place else "")
    fields = {"name": name, "target": f"flashinfer.rope:{name}", "in_place": in_place}
    written = ("query", "key") if family is _Cached else ("q", "k")
    fields["writes"] = written if in_place else ()
    adapter: Adapter = type(name, (family,), fields)()
    return adapter


# In place first: that is how servers call, and so how a workload without a form is measured.
ADAPTERS = tuple(
    _adapter(family, in_place)
    for family in (_Cached, _ByPosition, _ByOffset, _Llama31ByPosition, _Llama31ByOffset)
    for in_place in (True, False)
)
