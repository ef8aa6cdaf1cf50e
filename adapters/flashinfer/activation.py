"""`flashinfer.activation.silu_and_mul`, `gelu_and_mul` and `gelu_tanh_and_mul`."""

from collections.abc import Sequence
from typing import Any, ClassVar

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
from fib_apply.adapters.compilable import Compilable
from fib_apply.adapters.flashinfer import WITH_NATIVE
from fib_apply.adapters.layers import Layer
from fib_apply.adapters.layouts import allocator
from fib_apply.ops.activation import Activation, GeluAndMul, GeluTanhAndMul, SiluAndMul
from fib_apply.ops.sizes import Size


class _Gated(Layer, Compilable):
    """A call's details are the shape of its output."""

    op_class: ClassVar[type[Activation]]
    stateless = True
    tensor_names = ("input", "out")

    @staticmethod
    def read(input: Tensor, out: Tensor | None) -> Reading:
        if out is None:
            return (input.shape, input.dtype, input.get_device(), ()), None, (input,)
        return (input.shape, input.dtype, input.get_device(), ("out",)), None, (input, out)

    def result_shapes(self, tensors: Tensors) -> Sequence[Sequence[int]]:
        return [(*tensors[0].shape[:-1], tensors[0].shape[-1] // 2)]

    def describe(self, key: Any) -> Call:
        shape, dtype, device, flags = key
        require(shape and shape.numel(), "input is empty")
        # For such a row, most releases raise an error or fault.
        require(shape[-1] % 16 == 0, "half a row is not a multiple of 16 bytes")
        op = self.op_class(dtype_name(dtype), shape[-1] // 2)
        size, result = Size(shape[:-1].numel()), (*shape[:-1], op.intermediate_size)
        return Call(op, self.form(flags), size, device, result)

    def check(self, call: Call, tensors: Tensors) -> None:
        # flashinfer ignores strides.
        for name, tensor in self.named(tensors).items():
            require(tensor.is_contiguous(), f"{name} is not contiguous")
        for out in tensors[1:]:
            require_like(out, "out", call.details, call.op.torch_dtype, call.device)

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        x, *given = tensors
        example = given[0] if given else x.new_empty(call.details)
        launch, new = bind(x, example), allocator(example)

        def serve(_: None, x: Tensor, out: Tensor | None = None) -> Tensor:
            if out is None:
                out = new()
            launch(x, out)
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, x: Tensor, out: Tensor | None = None) -> Tensor:
            result = function(x.view(call.size.rows, -1))[0].reshape(call.details)
            return result.contiguous() if out is None else out.copy_(result)

        return serve

    def like_result(self, x: Tensor) -> Tensor:
        return x.chunk(2, -1)[0]


class Silu(_Gated):
    name = "silu_and_mul"
    target = f"flashinfer.activation:{name}"
    op_class, ignored = SiluAndMul, WITH_NATIVE


class Gelu(_Gated):
    name = "gelu_and_mul"
    target = f"flashinfer.activation:{name}"
    op_class = GeluAndMul


class GeluTanh(_Gated):
    name = "gelu_tanh_and_mul"
    target = f"flashinfer.activation:{name}"
    op_class = GeluTanhAndMul


ADAPTERS = (Silu(), Gelu(), GeluTanh())
