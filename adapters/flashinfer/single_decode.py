"""`single_decode_with_kv_cache`. Its cache grows with every token, so no guard holds its length."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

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
    number,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer import attention
from fib_apply.adapters.flashinfer.run_setup import flag_keywords, named_results, variant_keywords
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.ops import fp8
from fib_apply.ops.single_decode import SingleDecode
from fib_apply.ops.sizes import Case, Size

# The others are refused by flashinfer's CUDA-core kernel.
CUDA_CORE_GROUPS = (1, 2, 3, 4, 6, 8, 16)


class Scaling(NamedTuple):
    sm_scale: float
    v_scale: float
    return_lse: bool


class OneDecode(Adapter):
    """A call's context is its length."""

    name = "single_decode"
    target = "flashinfer.decode:single_decode_with_kv_cache"
    op_class = SingleDecode
    ignored = ()

    @staticmethod
    def read(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv_layout: str,
        pos_encoding_mode: str,
        use_tensor_cores: bool,
        q_scale: float | None,
        k_scale: float | None,
        v_scale: float | None,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
        rope_scale: float | None,
        rope_theta: float | None,
        return_lse: bool = False,
    ) -> Reading:
        shape = k.shape
        length, kv_heads, _ = shape
        if kv_layout == "HND":
            length, kv_heads = kv_heads, length
        dense = shape == v.shape and k.is_contiguous() and v.is_contiguous()
        options = (
            kv_layout, pos_encoding_mode, window_left, logits_soft_cap, use_tensor_cores,
            return_lse, sm_scale, q_scale, k_scale, v_scale,
        )  # fmt: skip
        key = (
            (length * length).bit_length() >> 1 if length else -1,  # log2 of its bucket
            q.shape, q.dtype, q.get_device(), kv_heads, k.dtype, dense, options,
        )  # fmt: skip
        return key, length, (q, k, v)

    def describe(self, key: Any) -> Call:
        power, shape, dtype, device, kv_heads, kv_dtype, dense, given = key
        layout, encoding, window, cap, tensor_cores, return_lse, *scales = given
        require(len(shape) == 2, "q has an unexpected shape")
        require(power >= 0 and all(shape) and kv_heads, "the input is empty")
        require(power < 30, "the request is too long")
        require(dense, "keys and values are not contiguous and alike")
        require(layout in ("NHD", "HND"), "the layout is unknown")
        cap = number(cap or 0, "logits_soft_cap")
        heads, dim = shape
        variant = (encoding, window, cap)
        fields = attention.op_fields(dim, (heads, kv_heads), (dtype, kv_dtype), *variant)
        usual = tensor_cores or heads // kv_heads in CUDA_CORE_GROUPS
        require(usual, "flashinfer has no CUDA-core kernel for this group size")
        require(heads > 1 or not (tensor_cores and return_lse), "the LSE would lose its one axis")
        op = SingleDecode(**fields, layout=layout)
        options = Scaling(*attention.scales(dim, *scales), bool(return_lse))
        flags = ("lse",) * options.return_lse + ("v_scale",) * (options.v_scale != 1)
        form = Form(self.name, flags, "fa2" if tensor_cores else "cuda-cores")
        return Call(op, form, Size(1, 1 << power), device, options)

    def free_axes(self, call: Call) -> Mapping[int, int]:
        return dict.fromkeys((1, 2), cast(SingleDecode, call.op).token_axis)

    def check(self, call: Call, tensors: Tensors) -> None:
        op, (q, *cache) = cast(SingleDecode, call.op), tensors
        require(q.is_contiguous(), "q is not contiguous")
        shape = op.cache_shape(cache[0].shape[op.token_axis])
        for half in cache:
            require_like(half, "the cache", shape, op.paged.cache_dtype, call.device)

    def with_kernel(self, call: Call, bind: BindKernel, length: int, tensors: Tensors) -> Serve:
        sm_scale, v_scale, return_lse = call.details
        op, q = cast(SingleDecode, call.op), tensors[0]
        floats = (op.scratch_floats, op.num_qo_heads)
        written = q.new_empty(q.shape), *(q.new_empty(n, dtype=torch.float32) for n in floats)
        launch = bind(
            (*tensors, *written),
            longest=math.isqrt(2 * call.size.length**2),  # of its bucket
            sm_scale=sm_scale,
            v_scale=v_scale,
            write_lse=return_lse,
        )
        new_out, new_partials, new_lse = map(allocator, written)

        def serve(length: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            out, partials = new_out(), new_partials()
            lse = new_lse() if return_lse else partials
            launch(q, k, v, out, partials, lse, supply=lambda: (length, sm_scale, v_scale))
            return (out, lse) if return_lse else out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        sm_scale, v_scale, return_lse = call.details

        def serve(length: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
            out, lse = function(q, fp8.as_declared(k), fp8.as_declared(v), sm_scale)
            out = (out if v_scale == 1 else out * v_scale).contiguous()
            return (out, lse.contiguous()) if return_lse else out

        return serve

    def snapshot(self, call: Call, length: int, tensors: Tensors) -> Snapshot:
        layout = layout_of(k=tensors[1])
        return Snapshot(layout, {"kv_len": length}, {"sm_scale": call.details.sm_scale})

    def usual_forms(self) -> Sequence[Form]:
        return [Form(self.name, (), backend) for backend in ("cuda-cores", "fa2")]

    def setup(
        self, op: SingleDecode, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        q, facts = inputs["q"].clone(), case.layout.get("k", {})
        count = copies(2 * inputs["k"].nbytes)
        keys, values = (lay_out(fp8.as_stored(inputs[name]), facts, count) for name in "kv")
        keywords = {
            "kv_layout": op.layout,
            "use_tensor_cores": form.backend == "fa2",
            **variant_keywords(op.paged, inputs["sm_scale"]),
            **flag_keywords(form),
        }
        calls = [((q, k, v), keywords) for k, v in zip(keys, values, strict=True)]
        return CallSetup(calls, {"q": q, "k": keys[0], "v": values[0]}, [], named_results)


ADAPTERS = (OneDecode(),)
