"""Gets in front of torch's linear from inside its dispatcher, leaving `F.linear` the same object.

So `torch.jit.script`, `torch.compile` and tensor subclasses find the function that they know, and
autocast has acted before a call arrives.
"""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fib_apply import hardware, torch_internals
from fib_apply.adapters.base import require
from fib_apply.torch_internals import DispatchKey, linear_at_key
from torch import Tensor

NAME, PARAMETERS = "aten::linear", "Tensor input, Tensor weight, Tensor? bias=None"
# torch breaks linear up at the autograd keys, which inference mode skips. BackendSelect catches
# those calls. A kernel for CUDA itself would make torch.compile keep linear whole.
KEYS = ("AutogradCUDA", "AutogradCPU", "BackendSelect")
_COMPOSITE = getattr(DispatchKey, "CompositeImplicitAutograd", None)  # None if linear stays off
_PLAIN, _STRIDED = (Tensor, torch.nn.Parameter), torch.strided


def own_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What torch would have done with the call."""
    key = _COMPOSITE
    if input.is_nested or weight.is_nested:
        key = DispatchKey.NestedTensorCUDA if input.is_cuda else DispatchKey.NestedTensorCPU
    elif (
        type(input) is Tensor
        and type(weight) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and input.ndim == weight.ndim == 2
        and input.layout is _STRIDED
    ):  # what torch makes of matrices. Going back into the dispatcher costs 2 µs more
        return input.matmul(weight.t()) if bias is None else bias.addmm(input, weight.t())
    result: Tensor = linear_at_key(key, input, weight, bias)
    return result


def taken() -> bool:
    """Whether somebody else has given linear a kernel, which an override would hide."""
    return any(torch_internals.has_kernel_at_key(NAME, key) for key in (*KEYS, "CUDA"))


def override(
    function: Callable[..., Any], names: Sequence[str] = ("linear",), keys: Sequence[str] = KEYS
) -> Callable[[], None]:
    """Send every call of these operators to `function`. Returns what undoes that."""
    hide_from_dynamo(function)
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for key, name in itertools.product(keys, names):
        library.impl(name, function, key)  # type: ignore[no-untyped-call]
    return functools.partial(torch_internals.destroy_library, library)


def backend() -> str:
    tuned = torch.cuda.is_initialized() and torch.cuda.tunable.is_enabled()  # type: ignore[no-untyped-call]
    return "tunableop" if tuned else "torch"


def require_gpu(device: int) -> None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    require(device != hardware.CPU_INDEX or interpreted, "the tensors are not on a GPU")


@functools.cache
def timed_detour(name: str = "linear", parameters: str = PARAMETERS) -> Callable[..., Any]:
    """`call(function, *arguments)`, at no less cost than an override's, while linear stays stock.

    That is how one process times both. The call goes through an operator of our own.
    """
    thread = threading.local()
    library = torch.library.Library("fib_apply", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(f"{name}({parameters}) -> Tensor")  # type: ignore[no-untyped-call]
    library.impl(
        name, lambda *given, **named: thread.function(*given, **named), "CompositeImplicitAutograd"
    )  # type: ignore[no-untyped-call]
    operator = torch_internals.compiled_operator(getattr(torch.ops.fib_apply, name).default)

    def call(function: Any, *arguments: Any, keep_alive: Any = library, **named: Any) -> Any:
        thread.function = function
        return operator(*arguments, **named)

    return call


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Or the frames that torch.compile leaves to Python would have it compile `function`.

    `torch.compiler.disable` does that too, but imports the compiler and costs every call.
    """
    function.__code__ = function.__code__.replace()  # other sites' wrappers share the original
    skip = torch_internals.FrameAction.SKIP
    strategy = torch_internals.FrameExecStrategy(skip, skip)
    torch_internals.set_code_exec_strategy(function.__code__, strategy)
