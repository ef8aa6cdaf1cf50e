"""What the adapters of expert layers share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from fib_apply.adapters.base import (
    Adapter,
    Arguments,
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
    fp8_name,
    require,
    require_like_but_for_strides,
)
from fib_apply.adapters.layers import IN_PLACE, NEW, OUT
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.ops import fp8
from fib_apply.ops.base import Op
from fib_apply.ops.fused_experts import PLAIN, FusedExperts
from fib_apply.ops.scaled_gemm import BLOCK_SIZE
from fib_apply.ops.sizes import Case, Size

WEIGHTS = ("gate_up_weights", "down_weights")
BLOCK_SHAPE = [BLOCK_SIZE, BLOCK_SIZE]


def reading(
    inputs: Tensors,
    scales: Sequence[Tensor | None],
    out: Tensor | None,
    dtype: torch.dtype,
    activation: str = "silu",
    factor: float = 1.0,
) -> Reading:
    """`inputs` are the definition's first five, and `scales` the rest, or None."""
    x, ids, _, _, down = inputs
    given = [each for each in scales if each is not None]
    flags = NEW if out is None else IN_PLACE if out is x else OUT
    problem = x.shape, x.dtype, ids.shape, down.shape, down.dtype, len(given)
    key = problem, dtype, activation, factor, flags, x.get_device()
    return key, None, (*inputs, *given, *([out] if out is not None and out is not x else ()))


class Experts(Adapter):
    op_class = FusedExperts
    layout: ClassVar[str] = PLAIN
    quantised: ClassVar[bool] = False  # whether the input of weights in fp8 comes in fp8
    activations: ClassVar[Sequence[str]] = ("silu",)
    takes_factor: ClassVar[bool] = False
    padded_weights: ClassVar[bool] = False  # whether the host heeds the stride between their rows

    def serves(self, op: Op) -> bool:
        return (
            isinstance(op, FusedExperts)
            and (op.weights, op.quantised) == (self.layout, self.quantised and bool(op.fp8_dtype))
            and op.activation in self.activations
            and (self.takes_factor or op.factor == 1)
        )

    def describe(self, key: Any) -> Call:
        (shape, given, ids, down, stored, scales), dtype, activation, factor, flags, device = key
        packed = stored.itemsize != 2 and "float8" not in str(stored)
        require(not packed or stored == torch.float32, "the weights are MXFP4, or integers")
        kind = "" if stored.itemsize > 1 else fp8_name(stored)
        quantised = bool(kind) and self.quantised
        require(given == (stored if quantised else dtype), "the input has an unexpected dtype")
        require(scales == 2 * bool(kind) + quantised, "the scales are not those of blocks in fp8")
        require((len(shape), len(ids), len(down)) == (2, 2, 3), "an argument has unexpected axes")
        require(ids.numel() and down.numel(), "an argument is empty")
        require(activation in self.activations, f"the activation is {activation}")
        sizes = down[0], ids[1], down[1], down[2]
        op = FusedExperts(
            dtype_name(dtype), *sizes, activation, self.layout, kind, quantised, float(factor)
        )
        return Call(op, self.form(flags), Size(shape[0]), device)

    def operands(self, call: Call, tensors: Tensors) -> dict[str, Tensor]:
        return dict(zip(call.op.shapes(call.size.rows), tensors, strict=False))

    def check(self, call: Call, tensors: Tensors) -> None:
        op = cast(FusedExperts, call.op)
        shapes, stored = op.shapes(call.size.rows), getattr(torch, op.fp8_dtype or op.dtype)
        dtypes = dict.fromkeys(WEIGHTS, stored)
        dtypes |= {"topk_ids": torch.int32, "output": op.torch_dtype}
        dtypes["hidden_states"] = stored if op.quantised else op.torch_dtype
        for name, tensor in self.operands(call, tensors).items():
            dtype = dtypes.get(name, torch.float32)
            require_like_but_for_strides(tensor, name, shapes[name], dtype, call.device)
            dense = tensor.is_contiguous()
            if name in WEIGHTS and self.padded_weights and not dense:
                rows, pitch = tensor.shape[1], tensor.stride(1)
                dense = tensor.stride() == (rows * pitch, pitch, 1) and rows * pitch < 2**31
                dense = dense and pitch * tensor.itemsize % 16 == 0
            require(dense, f"{name} is not contiguous")

    def returned(self, out: Tensor) -> Any:
        return out

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        op, flags, returned = cast(FusedExperts, call.op), call.form.flags, self.returned
        x, ids, shares, gate_up, down, *scales = tensors[: -1 if flags == OUT else None]
        shapes = (ids.numel(), op.intermediate_size), (ids.numel(), op.hidden_size), x.shape
        examples = [x.new_empty(shape, dtype=op.torch_dtype) for shape in shapes]
        order = ids.new_empty(ids.numel() + 2 * op.num_experts)
        launch = bind((x, gate_up, down, *examples, ids, shares, order, *scales))
        inner, results, new, new_order = map(allocator, (*examples, order))

        def serve(_: None, *given: Tensor) -> Any:
            x, ids, shares, gate_up, down, *rest = given
            # Only the last launch writes it, and by then the input has been read.
            out = rest.pop() if flags == OUT else x if flags == IN_PLACE else new()
            launch(x, gate_up, down, inner(), results(), out, ids, shares, new_order(), *rest)
            return returned(out)

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> Any:
            operands = self.operands(call, tensors)
            out = operands.pop("output", tensors[0] if call.form.flags == IN_PLACE else None)
            dense = all(operands[name].is_contiguous() for name in WEIGHTS)
            require(dense, "a solution would need a copy of the weights")
            (result,) = function(*map(fp8.as_declared, operands.values()))
            return self.returned(result.contiguous() if out is None else out.copy_(result))

        return serve

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        layout = layout_of(**dict(zip(WEIGHTS, tensors[3:5], strict=True)))
        return Snapshot(layout, {"num_tokens": call.size.rows}, indices={"topk_ids": tensors[1]})

    def setup(
        self, op: FusedExperts, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        held = {name: fp8.as_stored(each) for name, each in inputs.items()}
        held |= {n: lay_out(held[n], case.layout[n])[0] for n in WEIGHTS if n in case.layout}
        x, flags = held["hidden_states"], tuple(form.flags)
        given = [x.new_empty(x.shape, dtype=op.torch_dtype)] if flags == OUT else []
        out = given[0] if given else x if flags == IN_PLACE else None
        # Other experts stand in for other layers' weights.
        routings = [held, *(op.rotations(held) if copies(1) > 1 else ())]
        calls = [self.arguments(op, each, out) for each in routings]

        def settle() -> None:
            scaled = ("gate_up_scale", "down_scale") if op.fp8_dtype else WEIGHTS
            for name, terms in zip(scaled, (op.hidden_size, op.intermediate_size), strict=True):
                held[name].mul_(terms**-0.5)

        values = {name: each for name, each in held.items() if name != "topk_ids"}
        return CallSetup(
            calls, values, given, lambda new: {"output": new if out is None else out}, settle=settle
        )

    @abstractmethod
    def arguments(self, op: FusedExperts, x: Inputs, out: Tensor | None) -> Arguments:
        """Of the host's call, from the definition's inputs."""


def in_usual_order(x: Inputs) -> Tensors:
    """Of the definition's inputs, those with which vLLM's, SGLang's and aiter's calls begin."""
    return tuple(x[name] for name in ("hidden_states", *WEIGHTS, "topk_weights", "topk_ids"))
