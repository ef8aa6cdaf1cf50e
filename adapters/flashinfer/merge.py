"""`flashinfer.cascade.merge_state`, `merge_state_in_place` and `merge_states`."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    BindKernel,
    Call,
    Function,
    Reading,
    Serve,
    Tensors,
    dtype_name,
    require,
    require_like,
)
from fib_apply.adapters.heads import require_head_dim
from fib_apply.adapters.layers import Layer
from fib_apply.adapters.layouts import allocator
from fib_apply.ops.merge import Merge, MergeState, MergeStates
from fib_apply.ops.sizes import Size

MOST_THREADS = 1024  # flashinfer gives a token one block, and fails if its heads need more


class _Merge(Layer):
    """A call's tensors are each state's `v` and `s`, and its details the shape of a `v`."""

    op_class: ClassVar[type[Merge]]
    tensor_names: ClassVar[tuple[str, ...]] = MergeState.names
    result_names = ("v_merged", "s_merged")

    def describe(self, key: Any) -> Call:
        shape, dtype, device = key
        stacked = self.op_class is MergeStates
        require(len(shape) == 3 + stacked, "v has an unexpected shape")
        require(shape.numel(), "v is empty")
        rows, *states, heads, head_dim = shape
        require_head_dim(head_dim)
        by_head = stacked and states[0] >= rows  # it then has a block for each head
        threads = min(head_dim // 8, 32) * (1 if by_head else heads)
        require(threads <= MOST_THREADS, "there are too many heads for flashinfer's kernel")
        op = self.op_class(dtype_name(dtype), heads, head_dim, *states)
        return Call(op, self.form(), Size(rows), device, shape)

    def check(self, call: Call, tensors: Tensors) -> None:
        for v, s in zip(tensors[::2], tensors[1::2], strict=True):
            require_like(v, "v", call.details, call.op.torch_dtype, call.device)
            require_like(s, "s", call.details[:-1], torch.float32, call.device)
            require(v.is_contiguous() and s.is_contiguous(), "a state is not contiguous")

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        v = tensors[0].new_empty(call.size.rows, *call.details[-2:])
        s = tensors[1].new_empty(v.shape[:2])
        launch = bind(tensors[0], tensors[-2], v, tensors[1], tensors[-1], s)
        new_v, new_s = allocator(v), allocator(s)

        def serve(_: None, *tensors: Tensor) -> Tensors:
            v, s = new_v(), new_s()
            launch(tensors[0], tensors[-2], v, tensors[1], tensors[-1], s)
            return v, s

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        return lambda _, *tensors: tuple(result.contiguous() for result in function(*tensors))


class Pair(_Merge):
    name = "merge_state"
    target = f"flashinfer.cascade:{name}"
    op_class = MergeState

    @staticmethod
    def read(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> Reading:
        return (v_a.shape, v_a.dtype, v_a.get_device()), None, (v_a, s_a, v_b, s_b)


class PairInPlace(_Merge):
    name = "merge_state_in_place"
    target = f"flashinfer.cascade:{name}"
    op_class = MergeState
    writes = ("v", "s")

    @staticmethod
    def read(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor) -> Reading:
        return (v.shape, v.dtype, v.get_device()), None, (v, s, v_other, s_other)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        v, s, v_other, s_other = tensors
        launch = bind(v, v_other, v, s, s_other, s)
        return lambda _, v, s, v_other, s_other: launch(v, v_other, v, s, s_other, s)

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> None:
            for tensor, result in zip(tensors, function(*tensors), strict=False):
                tensor.copy_(result)

        return serve


class Stack(_Merge):
    name = "merge_states"
    target = f"flashinfer.cascade:{name}"
    op_class = MergeStates
    tensor_names = ("v", "s")

    @staticmethod
    def read(v: Tensor, s: Tensor) -> Reading:
        return (v.shape, v.dtype, v.get_device()), None, (v, s)


ADAPTERS = (Pair(), PairInPlace(), Stack())
