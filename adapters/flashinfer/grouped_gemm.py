"""`SegmentGEMMWrapper.run`, which `forward` is another name for."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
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
    require,
    require_like,
)
from fib_apply.adapters.flashinfer.attention import workspace
from fib_apply.adapters.heads import INDEX_DTYPES
from fib_apply.adapters.layouts import allocator, lay_out, layout_of
from fib_apply.errors import Declined
from fib_apply.ops import sizes
from fib_apply.ops.grouped_gemm import GroupedGemm
from fib_apply.ops.sizes import Case, Size


class SegmentGemm(Adapter):
    """A call's details are the names of its tensors."""

    name = "segment_gemm"
    target = "flashinfer.gemm:SegmentGEMMWrapper.run"
    op_class = GroupedGemm

    @staticmethod
    def read(
        self: Any,
        x: Tensor,
        weights: Tensor,
        batch_size: int,
        weight_column_major: bool,
        out: Tensor | None,
        seg_lens: Tensor | None,
        seg_indptr: Tensor | None,
        weight_indices: Tensor | None,
    ) -> Reading:
        lengths, indexed, given = seg_indptr is None, weight_indices is not None, out is not None
        tensors: Any = (x, weights, seg_lens if lengths else seg_indptr)
        if indexed:
            tensors += (weight_indices,)
        if given:
            tensors += (out,)
        if type(batch_size) is not int:  # a tensor would make a new key each time
            raise Declined("batch_size is not an int")
        key = (
            x.shape, weights.shape, x.dtype, x.get_device(), batch_size,
            bool(weight_column_major), lengths, indexed, given, self.backend,
        )  # fmt: skip
        return key, None, tensors

    def describe(self, key: Any) -> Call:
        shape, stack, dtype, device, batch, column_major, lengths, indexed, given, backend = key
        require(len(shape) == 2 and len(stack) == 3, "x or weights has an unexpected rank")
        require(shape.numel() and stack.numel() and batch > 0, "the call is empty")
        n, k = stack[1:] if column_major else stack[:0:-1]
        op, rows = GroupedGemm(dtype_name(dtype), n, k, column_major, indexed), shape[0]
        require(n % 8 == k % 8 == 0, "a row is not a multiple of 16 bytes")
        require(indexed or batch <= stack[0], "there are fewer matrices than segments")
        backend = _automatic(device) if backend == "auto" else backend
        require(backend in ("sm80", "sm90"), "the back end is unknown")
        require(not given or backend == "sm90", "the sm80 back end adds its result to out")
        if lengths and _rounds_lengths():
            exact = rows <= 2 / torch.finfo(dtype).eps
            require(exact, "this flashinfer rounds seg_lens to the dtype of x")
        flags = ("out",) * given + ("seg_lens",) * lengths
        bounds = "seg_lens" if lengths else "seg_indptr"
        names = ("x", "weights", bounds, *["weight_indices"] * indexed, *["out"] * given)
        size = Size(batch, sizes.bucket(rows))
        return Call(op, Form(self.name, flags, backend), size, device, names)

    def check(self, call: Call, tensors: Tensors) -> None:
        op: Any = call.op
        rows, named = len(tensors[0]), dict(zip(call.details, tensors, strict=True))
        shapes = {
            "x": (rows, op.in_features),
            "weights": named["weights"].shape,
            "out": (rows, op.out_features),
        }
        for name, tensor in named.items():
            require(tensor.is_contiguous(), f"{name} is not contiguous")  # flashinfer assumes it
            if name in shapes:
                require_like(tensor, name, shapes[name], op.torch_dtype, call.device)
            else:
                require(tensor.dtype in INDEX_DTYPES, f"{name} has an unexpected dtype")
                require_like(tensor, name, [tensor.numel()], tensor.dtype, call.device)
                require(len(tensor) >= _used(call, name), f"{name} is too short")

    def with_kernel(self, call: Call, bind: BindKernel, context: None, tensors: Tensors) -> Serve:
        op: Any = call.op
        x, weights, bounds = tensors[:3]
        given, indices_at = "out" in call.form.flags, 3 if op.indexed else 2
        example = tensors[-1] if given else x.new_empty(len(x), op.out_features)
        launch = bind(
            (x, weights, example, bounds, tensors[indices_at]),
            segments=call.size.rows,
            lengths="seg_lens" in call.form.flags,
            clear=not given,
        )
        new = allocator(example)

        def serve(_: None, *tensors: Tensor) -> Tensor:
            out = tensors[-1] if given else new()
            launch(tensors[0], tensors[1], out, tensors[2], tensors[indices_at])
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        def serve(_: None, *tensors: Tensor) -> Tensor:
            x, weights = tensors[:2]
            out = tensors[-1] if "out" in call.form.flags else None
            indptr, *indices = (each.long() for each in _indices(call, tensors).values())
            if "seg_lens" in call.form.flags:
                indptr = torch.nn.functional.pad(indptr.cumsum(0), (1, 0))
            weights = weights if indices else weights[: call.size.rows]
            result = function(x, weights, indptr, *indices)[0]
            if out is None:
                return result.contiguous()
            row = torch.arange(len(x), device=x.device)[:, None]
            return out.copy_(torch.where((row >= indptr[0]) & (row < indptr[-1]), result, out))

        return serve

    def snapshot(self, call: Call, context: None, tensors: Tensors) -> Snapshot:
        layout = layout_of(x=tensors[0], weights=tensors[1])
        return Snapshot(layout, {"num_rows": len(tensors[0])}, indices=_indices(call, tensors))

    def backend(self) -> str:
        return _automatic(hardware.default_index())

    def setup(
        self, op: GroupedGemm, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        """Later calls deal the same lengths to other matrices, so that each finds its own cold."""
        x, weights = lay_out(inputs["x"], case.layout.get("x", {}))[0], inputs["weights"]
        stacks = [weights]
        if "weights" in case.layout or copies(weights.nbytes) > 1:
            stacks = lay_out(weights, case.layout.get("weights", {}), copies(weights.nbytes))
        backend = form.backend if form.backend in ("sm80", "sm90") else "auto"
        wrapper = _wrapper_class()(workspace(x.device), backend)
        given = {"out": x.new_empty(len(x), op.out_features)} if "out" in form.flags else {}
        shared = given | {name: inputs[name] for name in inputs.keys() & {"weight_indices"}}
        name = "seg_lens" if "seg_lens" in form.flags else "seg_indptr"

        def bounds(lengths: Sequence[int], shift: int = 0) -> Tensor:
            dealt = torch.tensor(lengths[: case.rows]).roll(shift)
            if given:  # a row in no segment would keep what `out` held, which no check expects
                dealt[-1] += len(x) - dealt.sum()
            indptr = torch.nn.functional.pad(dealt.cumsum(0), (1, 0))
            return (dealt if name == "seg_lens" else indptr).to(x.device)

        busy = min(sum(map(bool, case.lengths)), len(weights))
        calls = [
            (
                (wrapper, x, stacks[turn % len(stacks)], case.rows, op.column_major),
                {**shared, name: bounds(case.lengths, turn * busy)},
            )
            for turn in range(copies(busy * weights[0].nbytes))
        ]

        def replan(shorter: Case) -> None:
            calls[0][1][name].copy_(bounds(shorter.lengths))

        operands = {"x": x, "weights": stacks[0]}
        return CallSetup(calls, operands, [*given.values()], lambda got: {"output": got}, replan)


def _used(call: Call, name: str) -> int:
    """How many entries of an index tensor flashinfer reads."""
    return call.size.rows + (name == "seg_indptr")


def _indices(call: Call, tensors: Tensors) -> dict[str, Tensor]:
    named = [*zip(call.details, tensors, strict=True)][2:]
    return {name: tensor[: _used(call, name)] for name, tensor in named if name != "out"}


def _wrapper_class() -> Any:
    return sys.modules["flashinfer.gemm"].SegmentGEMMWrapper


def _automatic(device: int) -> str:
    module = sys.modules[_wrapper_class().__module__]
    return str(module.determine_gemm_backend(hardware.torch_device(device)))


@functools.cache
def _rounds_lengths() -> bool:
    """0.5.3 casts the lengths to bfloat16 where it means to move them, so 257 becomes 256."""
    return "seg_lens.to(x)" in inspect.getsource(inspect.unwrap(_wrapper_class().run))


ADAPTERS = (SegmentGemm(),)
