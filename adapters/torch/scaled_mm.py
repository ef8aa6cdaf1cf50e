"""`torch._scaled_mm`, whose kernel is overridden in torch's dispatcher.

So modes, subclasses and fake tensors have had their turn before a call arrives, and the calls in
torch.compile's generated code arrive too.
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fib_apply import torch_internals
from fib_apply.adapters.base import Arguments, Call, Form, Inputs, Reading, Tensors, require
from fib_apply.adapters.scaled_products import ScaledProduct, as_matrix, reading
from fib_apply.adapters.torch import dispatcher
from fib_apply.ops.scaled_gemm import ROW, TENSOR, ScaledGemm
from torch import Tensor

FAST = "fast_accum"
OVERLOADS = ("_scaled_mm", "_scaled_mm.out")
KEYS = ("CPU", "CUDA") if torch_internals.GPU_BUILD else ("CPU",)
PARAMETERS = (
    "Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, "
    "Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False, "
    "*, Tensor? out=None"
)


@functools.cache
def _own_kernels() -> dict[tuple[bool, bool], Callable[..., Tensor]]:
    """By whether a call is on a GPU, and whether it has `out`."""
    return {
        (key == "CUDA", name.endswith("out")): functools.partial(
            torch.library.get_kernel(f"aten::{name}", key).call_boxed,
            torch.DispatchKeySet(getattr(torch.DispatchKey, key)),
        )
        for key in KEYS
        for name in OVERLOADS
    }


def own_scaled_mm(
    self: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """What torch would have done with the call."""
    tensors = (self, mat2, scale_a, scale_b, bias, scale_result)
    on_gpu = self.is_cuda or any(x is not None and x.is_cuda for x in (*tensors, out))
    if out is None:
        return _own_kernels()[on_gpu, False](*tensors, out_dtype, use_fast_accum)
    return _own_kernels()[on_gpu, True](*tensors, out_dtype, use_fast_accum, out=out)


def override(function: Callable[..., Any]) -> Callable[[], None]:
    """Send every call to `function`. Returns what undoes that."""
    _own_kernels()
    with warnings.catch_warnings(record=True):  # torch's, that a kernel is overridden
        warnings.simplefilter("always")
        return dispatcher.override(function, OVERLOADS, KEYS)


class ScaledMm(ScaledProduct):
    name = "scaled_mm"
    target = "torch:_scaled_mm"
    scalings = (TENSOR, ROW)
    takes_bias = padded_weights = True
    backend = staticmethod(dispatcher.backend)

    @staticmethod
    def read(
        self: Tensor,
        mat2: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        bias: Tensor | None,
        scale_result: Tensor | None,
        out_dtype: torch.dtype | None,
        use_fast_accum: bool,
        out: Tensor | None,
    ) -> Reading:
        option = use_fast_accum, scale_result is None
        return reading((self, mat2, scale_a, scale_b), out_dtype, bias, out, option)

    def describe(self, key: Any) -> Call:
        call = super().describe(key)
        dispatcher.require_gpu(call.device)
        return call

    def sizes(self, a: torch.Size, b: torch.Size) -> tuple[int, int, int]:
        return super().sizes(a, b[::-1])

    def form_with(self, option: Any, flags: tuple[str, ...]) -> Form:
        fast, unscaled = option
        require(unscaled, "scale_result was given")
        return self.form(flags + (FAST,) * fast)

    def as_defined(self, op: ScaledGemm, tensors: Tensors) -> Sequence[Tensor]:
        a, b, a_scale, b_scale, *rest = tensors
        if op.scaling == TENSOR:
            return a, b.T, as_matrix(a_scale), as_matrix(b_scale), *rest
        require(b_scale.shape == (1, op.n), "the scales are neither by tensor nor by row")
        return a, b.T, a_scale, b_scale.T, *rest

    def arguments(self, op: ScaledGemm, form: Form, x: Inputs) -> Arguments:
        tensors = x["A"], x["B"].T, x["A_scale"], x["B_scale"].T, x.get("bias"), None
        return (*tensors, op.torch_dtype, FAST in form.flags), {"out": x["C"]} if "C" in x else {}

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function is own_scaled_mm:
            return pkgutil.resolve_name(self.target)  # type: ignore[no-any-return]
        return functools.partial(dispatcher.timed_detour(self.name, PARAMETERS), function)


ADAPTERS = (ScaledMm(),) if hasattr(torch.library, "get_kernel") else ()  # since torch 2.9
