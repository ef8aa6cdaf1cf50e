"""What the adapters of `flashinfer.sampling` share. They differ only in their parameters."""

import dataclasses
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, cast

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
    number,
    require,
    require_like,
)
from fib_apply.adapters.flashinfer.host_generator import HostGenerator
from fib_apply.adapters.layouts import allocators, lay_out, layout_of
from fib_apply.errors import Declined
from fib_apply.ops.sampling import JOINT, SMALL_K, SUFFIXES, TOP_K_FIRST, USUAL, Filter, Sampling
from fib_apply.ops.sizes import Case, Size, power_above

MOST_ROWS = 65535  # a grid's second axis
WIDE_P = 0.8  # from here up, fewer than 3 rows in a million see all eight proposals miss
Scalars = Callable[..., tuple[int, float, int, int]]
_NO_GENERATOR = object()
_signature_of = functools.cache(inspect.signature)  # which each new batch size would pay for


class _Stock(threading.local):
    running = False


_stock = _Stock()


def reading(
    x: Tensor, k: Any, p: Any, indices: Any = None, generator: Any = None, order: Any = None
) -> Reading:
    """`p` is whichever threshold is a fraction. None stands for one that the function lacks."""
    if indices is not None:
        raise Declined("indices was given")
    if _stock.running:
        raise Declined("called by another of flashinfer's samplers")
    tensors: Tensors = (x,)
    k_key, p_type, tenths = k, type(p), None
    if k is not None and type(k) is not int and isinstance(k, Tensor):  # the last is slow
        tensors, k_key, k = (x, k), Tensor, -1
    if isinstance(p, float):
        tenths = p * 10 // 1 if 0 < p < WIDE_P else None
    elif p is not None and isinstance(p, Tensor):
        tensors, p_type, p = (*tensors, p), Tensor, 1.0
    _require_one_for_each_row(*tensors)
    key: Any = (x.shape, x.dtype, x.get_device(), k_key, type(k), p_type, tenths, order)
    return key, (-1 if k is None else k, 1.0 if p is None else p, generator), tensors


def _require_one_for_each_row(x: Tensor, *thresholds: Tensor) -> None:
    for each in thresholds:
        if each.shape != x.shape[:1]:
            raise Declined("a threshold has an unexpected shape")


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules["flashinfer"].__version__)[:2]))


def stock_module() -> Any:
    return sys.modules["flashinfer.sampling"]


class Sampler(Adapter):
    op_class: ClassVar[type[Sampling]] = Filter
    ignored = ("enable_pdl", "deterministic")
    stateless = any_rows = True
    called_by_stock = staticmethod(functools.partial(getattr, _stock, "running"))
    # The generator's advance for each row. None for the size of the vocabulary.
    increment: ClassVar[int | None] = 32

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.target = f"flashinfer.sampling:{cls.name}"

    def rule(self, vocabulary: int, k: Any, order: Any) -> str:
        return ""

    def describe(self, key: Any) -> Call:
        shape, dtype, device, k, k_type, p_type, tenths, order = key
        require(len(shape) == 2, "the input is not a matrix")
        require(shape.numel(), "the input is empty")
        require(shape[0] <= MOST_ROWS, "the batch is too large")
        name = str(dtype).removeprefix("torch.")
        require(name in SUFFIXES, "the dtype is not float32, bfloat16 or float16")
        require(hasattr(stock_module(), "get_seed_and_offset"), "this release cannot sample")
        per_row, flags = [], []
        for threshold in self.op_class(name, self.name, shape[1]).thresholds:
            if (k if threshold == "top_k" else p_type) is Tensor:
                per_row.append(threshold)
            elif threshold == "top_k":
                require(k_type is int and 0 < k < 2**31, "top_k is not a positive integer")
                # The time grows with k, so evidence holds only for one of its size.
                flags += [f"k{power_above(min(k, shape[1]))}"] if k > SMALL_K else []
            else:
                optional = (type(None),) if threshold == "temperature" else ()
                require(issubclass(p_type, (int, float, *optional)), f"{threshold} is not a number")
                require(p_type is not bool, f"{threshold} is not a number")
                # The time of a draw grows as p falls, unless a small k bounds it.
                bounded = k_type is int and k is not Tensor and k <= SMALL_K
                if threshold == "top_p" and tenths is not None and not bounded:
                    flags.append(f"p{tenths / 10}")
        rule = self.rule(shape[1], k, order)
        op = self.op_class(name, self.name, shape[1], rule, " ".join(per_row))
        return Call(op, self.form(flags), Size(shape[0]), device)

    def rows_apart(self, key: Any) -> tuple[int, Hashable] | None:
        """A server's batch changes with most steps. One row alone may have any stride."""
        shape = key[0]
        if len(shape) != 2 or not 1 < shape[0] <= MOST_ROWS:
            return None
        return shape[0], (shape[1], key[1:])

    def free_axes(self, call: Call) -> Mapping[int, int]:
        return dict.fromkeys(range(1 + len(cast(Sampling, call.op).per_row.split())), 0)

    def check(self, call: Call, tensors: Tensors) -> None:
        x, *thresholds = tensors
        require(x.is_contiguous(), "the input is not contiguous")
        for name, tensor in zip(cast(Sampling, call.op).per_row.split(), thresholds, strict=True):
            usual = (torch.int32, torch.int64) if name == "top_k" else (torch.float32,)
            dtype = tensor.dtype if tensor.dtype in usual else usual[0]
            require_like(tensor, name, x.shape[:1], dtype, call.device)

    def with_kernel(self, call: Call, bind: BindKernel, context: Any, tensors: Tensors) -> Serve:
        from fib_apply.kernels.sampling.row_summary import scratch_words

        op, x = cast(Sampling, call.op), tensors[0]
        if isinstance(op, Filter):
            out = torch.empty_like(x, dtype=op.result_dtype)
        else:
            out = x.new_empty(len(x), dtype=torch.int32)
        scratch = x.new_empty(len(x), scratch_words(op, 1), dtype=torch.int32)
        # A threshold that is a scalar leaves a place that any tensor can fill.
        k_at = int("top_k" in op.per_row)
        p_at = len(tensors) - 1
        launch = bind((x, scratch, out, tensors[k_at], tensors[p_at]), (context[0], 1.0, 0, 0))
        new_out, new_scratch = allocators(out), allocators(scratch)
        scalars_at, vocabulary = self._scalars(call), op.vocab_size
        sized = functools.cache(lambda rows: (new_out(rows), new_scratch(rows), scalars_at(rows)))

        def serve(context: Any, *tensors: Tensor) -> Tensor:
            x, ks, ps = tensors[0], tensors[k_at], tensors[p_at]
            rows = x.numel() // vocabulary  # which is quicker than asking for its shape
            if p_at and not tensors[1].numel() == ps.numel() == rows:  # a repeat is not read
                _require_one_for_each_row(*tensors)
            new, scratch, scalars = sized(rows)
            launch(x, scratch(), out := new(), ks, ps, supply=functools.partial(scalars, *context))
            return out

        return serve

    def with_function(self, call: Call, function: Function) -> Serve:
        op, scalars = cast(Sampling, call.op), self._scalars(call)(call.size.rows)

        def serve(context: Any, x: Tensor, *per_row: Tensor) -> Tensor:
            _require_one_for_each_row(x, *per_row)
            k, p, *state = scalars(*context)
            given = dict(zip(op.per_row.split(), per_row, strict=True))
            if "top_k" in given:
                given["top_k"] = given["top_k"].int()
            thresholds = [given.get(name, k if name == "top_k" else p) for name in op.thresholds]
            if op.draws:  # a copy, since checking cannot see whether the solution reuses its own
                return function(x, *thresholds, *state)[0].clone()
            return function(x, *thresholds)[0].contiguous()

        return serve

    def _scalars(self, call: Call) -> Callable[[int], Scalars]:
        """For so many rows, and from a context: k, p, and the generator's next seed and offset."""
        op = cast(Sampling, call.op)
        is_free = op.function == "softmax"
        is_bounded = "min_p" in op.thresholds
        advance, device = self._advance(call) if op.draws else (None, ())
        each_row = self.increment or op.vocab_size

        def scalars(
            increment: int, k: int, p: float, generator: Any
        ) -> tuple[int, float, int, int]:
            if not (is_free or (0 <= p <= 1 if is_bounded else p > 0)):
                raise Declined(f"{op.thresholds[-1]} is out of range")
            if advance is None or generator is _NO_GENERATOR:
                return k, float(p), 0, 0
            try:
                seed, offset = advance(increment, generator, *device)
            except Exception:  # so will flashinfer's own call, and that is the error to show
                raise Declined("the generator gives no seed") from None
            return k, float(p), seed, offset

        return lambda rows: functools.partial(scalars, rows * each_row)

    def _advance(self, call: Call) -> tuple[Any, tuple[torch.device, ...]]:
        """flashinfer's own function, which differs by release, and any last argument of it."""
        installed = stock_module().get_seed_and_offset
        if "device" not in _signature_of(installed).parameters:
            return installed, ()
        return installed, (hardware.torch_device(call.device),)

    def snapshot(self, call: Call, context: Any, tensors: Tensors) -> Snapshot:
        op, (k, p, _) = cast(Sampling, call.op), context
        per_row = dict(zip(op.per_row.split(), tensors[1:], strict=True))
        scalars = {
            name: k if name == "top_k" else number(p, name)
            for name in op.thresholds
            if name not in per_row
        }
        layout = layout_of(**{op.source: tensors[0]})
        return Snapshot(layout, {"batch_size": len(tensors[0])}, scalars, per_row)

    def inert(self, context: Any) -> Any:
        return (*context[:2], _NO_GENERATOR)

    def backend(self) -> str:
        return ""

    def serves(self, op: Any) -> bool:
        return isinstance(op, Sampling) and op.function == self.name

    def nearest(self, op: Sampling) -> Sampling:
        k = Tensor if "top_k" in op.per_row else USUAL["top_k"]
        order = JOINT if op.rule == JOINT else TOP_K_FIRST
        return dataclasses.replace(op, rule=self.rule(op.vocab_size, k, order))

    def setup(
        self, op: Sampling, form: Form, case: Case, inputs: Inputs, copies: Copies
    ) -> CallSetup:
        x = lay_out(inputs[op.source], case.layout.get(op.source, {}))[0]
        keywords: dict[str, Any] = {"filter_apply_order": JOINT} if op.rule == JOINT else {}
        k = Tensor if "top_k" in op.per_row else inputs.get("top_k")
        rule = self.rule(op.vocab_size, k, JOINT if keywords else TOP_K_FIRST)
        require(rule == op.rule, f"this release's {self.name} is not the one that was traced")
        if op.draws and x.is_cuda and torch.__version__ < "2.10":
            keywords["generator"] = HostGenerator(inputs["seed"])
        calls = [((x, *(inputs[name] for name in op.thresholds)), keywords)]
        (output,) = op.definition()["outputs"]

        def results(returned: Tensor) -> dict[str, Tensor]:
            return {output: op.comparable({**inputs, op.source: x}, [returned])[0]}

        return CallSetup(
            calls, {op.source: x}, [], results, settle=lambda: x.copy_(op.shaped(x, case))
        )


def noting_stock(original: Callable[..., Any]) -> Callable[..., Any]:
    """`original`, with the samplers that it calls left alone, so that a call is traced once."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before, _stock.running = _stock.running, True
        try:
            return original(*args, **kwargs)
        finally:
            _stock.running = before

    return call
