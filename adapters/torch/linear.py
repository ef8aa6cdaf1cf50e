"""torch's linear."""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from fib_apply.adapters.base import Call, Reading, Tensors, require
from fib_apply.adapters.products import Product, product_call
from fib_apply.adapters.torch import dispatcher
from fib_apply.errors import Declined
from fib_apply.torch_internals import dispatch_mode_count, forward_ad_level
from torch import Tensor


class Linear(Product):
    name = "linear"
    target = "torch.nn.functional:linear"
    backend = staticmethod(dispatcher.backend)

    @staticmethod
    def read(input: Tensor, weight: Tensor, bias: Tensor | None) -> Reading:
        if type(input) is not Tensor:  # torch.compile's fake tensors must leave no key behind
            raise Declined("an argument is not a plain tensor")
        if forward_ad_level() >= 0:
            raise Declined("gradients are needed")
        dense = input.layout is weight.layout is torch.strided
        device, thread = input.get_device(), get_ident()
        key = (input.shape, weight.shape, input.dtype, device, bias is None, dense, thread)
        return key, None, (input, weight) if bias is None else (input, weight, bias)

    def describe(self, key: Any) -> Call:
        shape, weights, dtype, device, plain, dense, _ = key
        dispatcher.require_gpu(device)
        require(dense, "an argument is sparse")
        return product_call(self.form(), shape, weights, dtype, device, plain)

    def check(self, call: Call, tensors: Tensors) -> None:
        # A guard compares the thread's dispatch keys too, so this verdict lasts as the mode does.
        require(not dispatch_mode_count(), "a dispatch mode is watching")
        super().check(call, tensors)

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function is dispatcher.own_linear:
            return torch.nn.functional.linear
        return functools.partial(dispatcher.timed_detour(), function)


ADAPTERS = (Linear(),)
