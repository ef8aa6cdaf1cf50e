"""`flashinfer.page.append_paged_kv_cache`.

The page table grows at every step. So it travels as a call's context, where no guard fixes its
shape, and each call checks it. A call's details are its op.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters import paged_cache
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
    Region,
    Serve,
    Snapshot,
    Tensors,
    dtype_name,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer import WITH_NATIVE
from fib_apply.adapters.heads import INDEX_DTYPES, check_heads, check_indices, require_head_dim
from fib_apply.adapters.layouts import guard_of, laid_out, layout_of
from fib_apply.ops.append import AppendPagedKV
from fib_apply.ops.sizes import Case, Size

TABLE = ("kv_indices", "kv_indptr", "kv_last_page_len")
MOST_THREADS = 1024  # flashinfer gives each token one block, so more heads fail to launch


class Append(Adapter):
    name = "append_paged_kv_cache"
    target = f"flashinfer.page:{name}"
    op_class, ignored = AppendPagedKV, WITH_NATIVE
    stateless = True

    @staticmethod
    def read(
        append_key: Tensor,
        append_value: Tensor,
        batch_indices: Tensor,
        positions: Tensor,
        paged_kv_cache: Any,
        kv_indices: Tensor,
        kv_indptr: Tensor,
        kv_last_page_len: Tensor,
        kv_layout: str,
    ) -> Reading:
        tensors: Tensors
        if type(paged_kv_cache) is tuple:
            k, v = paged_kv_cache
            page, tensors = k.shape[1:], (append_key, append_value, batch_indices, positions, k, v)
        else:
            page = paged_kv_cache.shape[2:]
            tensors = (append_key, append_value, batch_indices, positions, paged_kv_cache)
        key = (append_key.shape, append_key.dtype, append_key.get_device(), page, kv_layout)
        return key, (kv_indices, kv_indptr, kv_last_page_len), tensors

    def describe(self, key: Any) -> Call:
        shape, dtype, device, page, layout = key
        require(layout in ("NHD", "HND"), "the layout is unknown")
        require(len(shape) == 3, "append_key has an unexpected shape")
        require(shape.numel(), "append_key is empty")
        require(len(page) in (2, 3) and page.numel(), "the cache has an unexpected shape")
        tokens, heads, head_dim = shape
        require_head_dim(head_dim)
        require(heads * min(head_dim // 8, 32) <= MOST_THREADS, "there are too many heads")
        page_size = page[layout.index("N")] if len(page) == 3 else 1
        op = AppendPagedKV(dtype_name(dtype), heads, head_dim, page_size, layout)
        return Call(op, self.form(), Size(tokens), device, op)

    def check(self, call: Call, tensors: Tensors) -> None:
        op: AppendPagedKV = call.details
        keys, values, requests, positions, *cache = tensors
        check_heads(call, keys, "append_key", op.num_kv_heads, op.head_dim)
        check_heads(call, values, "append_value", op.num_kv_heads, op.head_dim)
        check_indices(call, requests, "batch_indices", len(keys), INDEX_DTYPES)
        check_indices(call, positions, "positions", len(keys), INDEX_DTYPES)
        paged_cache.check(cache, op, call.device)

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        return not paged_cache.halves(tensors[4:], call.details.layout)[0].is_contiguous()

    def written(self, call: Call, arguments: Mapping[str, Any]) -> Sequence[Region]:
        op, cache = call.details, arguments["paged_kv_cache"]
        k, v = paged_cache.halves(cache if type(cache) is tuple else [cache], op.layout)
        return [*op.written({**arguments, "k_cache": k, "v_cache": v})]

    def with_kernel(self, call: Call, bind: BindKernel, table: Tensors, tensors: Tensors) -> Serve:
        _check_table(call, table)
        keys, values, requests, positions, *cache = tensors
        operands = (keys, values, cache[0], cache[-1], requests, positions, *table)
        strides, tokens = paged_cache.strides(cache, call.details.layout), call.size.rows
        in_general, one_each = bind(operands, strides), bind(operands, strides, one_each=True)
        # All but their lengths, in half the time that Python would take.
        as_before = guard_of(table, dict.fromkeys(range(len(table)), 0))

        def serve(
            table: Tensors,
            keys: Tensor,
            values: Tensor,
            requests: Tensor,
            positions: Tensor,
            *cache: Tensor,
        ) -> None:
            indices, indptr, last = table
            if not as_before(indices, indptr, last):
                _check_table(call, table)
            if indptr.numel() != (batch := last.numel()) + 1:
                _check_table(call, table)
            launch = one_each if batch == tokens else in_general
            launch(keys, values, cache[0], cache[-1], requests, positions, indices, indptr, last)

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        # Appending twice does no harm, so flashinfer can take over from a solution that fails.
        def serve(table: Tensors, *tensors: Tensor) -> None:
            _check_table(call, table)
            keys, values, requests, positions, *cache = tensors
            halves = paged_cache.halves(cache, call.details.layout)
            new = (keys.contiguous(), values.contiguous(), requests.int(), positions.int())
            results = function(*new, *halves, *table[:2])
            if any(a.data_ptr() != b.data_ptr() for a, b in zip(results, halves, strict=True)):
                raise ValueError("it must update k_cache and v_cache in place, and return them")

        return serve

    def snapshot(self, call: Call, table: Tensors, tensors: Tensors) -> Snapshot:
        layout = layout_of(append_key=tensors[0], append_value=tensors[1])
        layout |= paged_cache.outline(tensors[4:], call.details.layout)
        return Snapshot(layout, {"num_tokens": call.size.rows})

    def setup(
        self, op: AppendPagedKV, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        new = laid_out({name: inputs[name] for name in ("append_key", "append_value")}, case.layout)
        k, v, indptr = inputs["k_cache"], inputs["v_cache"], inputs["kv_indptr"]
        caches = paged_cache.rebuilt(k, v, case.layout, copies(2 * k.nbytes))
        before = (*new.values(), inputs["batch_indices"], inputs["positions"])
        after = (inputs["kv_indices"], indptr, torch.full_like(indptr[1:], op.page_size), op.layout)
        calls: list[Any] = [((*before, cache, *after), {}) for cache in caches]
        k, v = caches[0].unbind(1) if "kv_cache" in case.layout else caches[0]
        operands = {**new, "k_cache": k, "v_cache": v}
        return CallSetup(calls, operands, [], lambda _: {"k_cache_out": k, "v_cache_out": v})


def _check_table(call: Call, table: Tensors) -> None:
    is_plain = all(type(each) is Tensor and not each.is_nested for each in table)
    require(is_plain, "an argument is not a plain tensor")
    indices, _, last = table
    lengths = (indices.numel(), last.numel() + 1, last.numel())
    for name, tensor, length in zip(TABLE, table, lengths, strict=True):
        require_like(tensor, name, (length,), torch.int32, call.device)


ADAPTERS = (Append(),)
