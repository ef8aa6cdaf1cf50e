"""The interface of an adapter, which translates between one call of a host and an op.

A call is understood in three steps, of which only the first is paid every time:

1. `read` makes a cheap key of everything that selects the op, the form and the size.
2. `describe` turns a new key into a `Call`.
3. `check` approves a new combination of the tensors' types, shapes and strides.

Each step may raise `Declined`. None of them writes to a tensor or waits for the device.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from fib_apply.adapters.hosts import Host, hosts
from fib_apply.discovery import modules_of
from fib_apply.errors import Declined
from fib_apply.ops import fp8
from fib_apply.ops.base import DTYPES, Op
from fib_apply.ops.sizes import Case, Size

Tensors = tuple[torch.Tensor, ...]
Reading = tuple[Hashable, Any, Tensors]  # the key, the adapter's own context, distinct tensors
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional ones, and keywords
Region = tuple[torch.Tensor, Any]  # a tensor, and an index into it
Serve = Callable[..., Any]  # (context, *tensors) -> what the host would return
BindKernel = Callable[..., Callable[..., None]]  # a kernel's operands -> its launcher
Inputs = Mapping[str, Any]  # a definition's, by name
Copies = Callable[[int], int]  # how many copies of a cache of so many bytes to rotate through
Function = Callable[..., Tensors]  # a definition's inputs -> its outputs


class Form(NamedTuple):
    """How the host is called. Evidence for one form says nothing of another."""

    adapter: str
    flags: tuple[str, ...]
    backend: str


@dataclass(frozen=True)
class Call:
    op: Op
    form: Form
    size: Size
    device: int
    details: Any = None  # the adapter's own


@dataclass(frozen=True)
class Snapshot:
    """What a workload records of a call. The index tensors are still on the device."""

    layout: Mapping[str, Any]
    axes: Mapping[str, int] = field(default_factory=dict)
    scalars: Mapping[str, float] = field(default_factory=dict)
    indices: Mapping[str, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class CallSetup:
    """A stock call, rebuilt from a workload."""

    # Later entries differ only in a copy of the cache, as layers do.
    calls: Sequence[Arguments]
    inputs: Mapping[str, torch.Tensor]  # of the first call: its floating-point operands
    destinations: Sequence[torch.Tensor]  # written and not read
    results: Callable[[Any], dict[str, torch.Tensor]]  # from the returned value: all it wrote
    replan: Callable[[Case], None] | None = None  # change lengths under a captured graph
    settle: Callable[[], Any] = lambda: None  # makes valid inputs of normal values put in them


class Observer(NamedTuple):
    """Hears of each successful call of another function, such as a wrapper's `plan`."""

    targets: Sequence[str]  # the first that exists
    # Its parameters are bound like those of `read`. Returns the calls that a graph will replay.
    observe: Callable[..., Sequence[tuple[Hashable, Any]]]
    ignored: Sequence[str]
    refuse: Callable[[Any, str], object]  # given the first argument, if the others are declined
    unheeded: Callable[[Any], bool] = lambda _: False  # whether to pass over its calls for now


class Adapter(ABC):
    name: ClassVar[str]
    target: ClassVar[str]  # "module:function" or "module:Class.method"
    op_class: ClassVar[type[Op]]
    # Parameters that do not change the result. Any other that `read` lacks must be at its default.
    # "name=-1" names one further value that means the same as the default.
    ignored: ClassVar[Sequence[str]] = ("enable_pdl",)
    writes: ClassVar[Sequence[str]] = ("out", "lse")  # the parameters that a call writes to
    usual_flags: ClassVar[tuple[str, ...]] = ()  # those of its usual form
    returns_scratch: ClassVar[bool] = False  # so that only what it writes is its result
    # Whether `read` looks at nothing but its arguments, and of a tensor at no more than a guard
    # holds. Then a call like an earlier one is not read. The context must be None or a tuple.
    stateless: ClassVar[bool] = False
    # The one exception: it says that the host itself is calling, which `read` declines.
    called_by_stock: Callable[[], bool] | None = None
    any_rows: ClassVar[bool] = False  # whether what `with_kernel` returns takes any rows
    parts: ClassVar[tuple[str, ...]] = ()  # if it is a `Chain`: the adapters of its calls
    read: Callable[..., Reading]

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def host(self) -> Host:
        return hosts()[self.module.partition(".")[0]]

    def observers(self) -> Sequence[Observer]:
        return ()

    def forget(self) -> None:  # noqa: B027
        """Observers are about to miss calls, so what they noted will be out of date."""

    def remember(self, call: Call, context: Any, tensors: Tensors) -> None:  # noqa: B027
        """While tracing, hears every call whose size has a capacity: a graph may replay it."""

    def free_axes(self, call: Call) -> Mapping[int, int]:
        """By position among the tensors, an axis whose size no guard holds. `read` must vouch for
        it, and for the strides ahead of it."""
        return {}

    def rows_apart(self, key: Any) -> tuple[int, Hashable] | None:
        """A key's rows and the rest of it, for an adapter that takes `any_rows`."""
        return None

    def strided_cache(self, call: Call, tensors: Tensors) -> bool:
        """Whether a solution is handed a tensor that is too large to be made contiguous."""
        return False

    def written(self, call: Call, arguments: Mapping[str, Any]) -> Sequence[Region]:
        """All that a call writes of its arguments, for a check to copy. Never a whole cache."""
        return [(arguments[name], ...) for name in self.writes if arguments.get(name) is not None]

    def serves(self, op: Op) -> bool:
        return type(op) is self.op_class

    def kernel_operands(self, op: Op) -> str:
        """Where several shipped kernels serve an op: the `OPERANDS` of those that it can bind."""
        return ""

    def declared(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """What has the signature by which the host's function binds its arguments."""
        return original

    def works_in_place(self, call: Call, tensors: Tensors) -> bool:
        """Whether a solution that declares so may be handed these very tensors."""
        return False

    def with_in_place(self, first: Function, later: Function) -> Serve:
        """Both are that solution. Only the first may raise `Building` after it has written."""
        raise NotImplementedError

    def inert(self, context: Any) -> Any:
        """`context`, changed so that handing a solution its inputs has no side effect."""
        return context

    def fallback(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """How the host gets the calls that are not substituted."""
        return original

    def as_called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For timing: the original or a wrapper, by the way that an application's call takes."""
        return function

    def backend(self) -> str:
        """Which of the host's implementations serves a call, unless the call chooses."""
        return self.host.backend or self.host.name

    def form(self, flags: Sequence[str] = ()) -> Form:
        return Form(self.name, tuple(flags), self.backend())

    def usual_forms(self) -> Sequence[Form]:
        """The forms in which to measure a workload that does not say how it was called."""
        return [self.form(self.usual_flags)]

    def nearest(self, op: Any) -> Op:
        """An op that it serves, as the installed release of the host computes it."""
        return op  # type: ignore[no-any-return]

    def runnable(self, form: Form, case: Case) -> Case:
        """`case`, or the nearest to it that the host itself gets right."""
        return case

    @abstractmethod
    def describe(self, key: Any) -> Call: ...

    @abstractmethod
    def check(self, call: Call, tensors: Tensors) -> None: ...

    @abstractmethod
    def with_kernel(self, call: Call, bind: BindKernel, context: Any, tensors: Tensors) -> Serve:
        """Serve calls like this one with a shipped kernel, which writes in place."""

    @abstractmethod
    def with_function(self, call: Call, function: Function) -> Serve:
        """Serve them with a solution that returns values, and commit those."""

    @abstractmethod
    def snapshot(self, call: Call, context: Any, tensors: Tensors) -> Snapshot:
        """`tensors` is empty for a replay."""

    @abstractmethod
    def setup(self, op: Any, form: Form, case: Case, inputs: Inputs, copies: Copies) -> CallSetup:
        """A stock call of the host in that form."""


@functools.cache
def adapters() -> dict[str, Adapter]:
    """A workload that does not say how it was called is measured through the first that serves."""
    modules = [each for name in hosts() for each in modules_of(f"{__package__}.{name}")]
    return {each.name: each for module in modules for each in getattr(module, "ADAPTERS", ())}


def host_of(form: Form) -> Host | None:
    """The library that is its baseline. A reference is none's, nor is another release's adapter."""
    return adapters()[form.adapter].host if form.adapter in adapters() else None


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def dtype_name(dtype: torch.dtype) -> str:
    require(dtype in DTYPES, "the dtype is neither bfloat16 nor float16")
    return DTYPES[dtype]


def kv_dtype_name(cache: torch.dtype, query: torch.dtype) -> str:
    """An op's `kv_dtype`: empty if the cache is of the queries' dtype."""
    name = str(cache).removeprefix("torch.")
    usable = cache == query or name in (fp8.E4M3FN, fp8.E4M3FNUZ)
    require(usable, "the cache is neither like q nor fp8 e4m3")
    return "" if cache == query else name


def fp8_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    require(name in (fp8.E4M3FN, fp8.E4M3FNUZ), f"the values are {name}, and not fp8 e4m3")
    return name


def number(value: object, name: str) -> float:
    if not isinstance(value, int | float):
        raise Declined(f"{name} is not a number")
    return float(value)


def require_like(
    tensor: torch.Tensor, name: str, shape: Sequence[int], dtype: torch.dtype, device: int
) -> None:
    require_like_but_for_strides(tensor, name, shape, dtype, device)
    if tensor.stride()[-1] != 1:
        raise Declined(f"the last dimension of {name} is not contiguous")


def require_like_but_for_strides(
    tensor: torch.Tensor, name: str, shape: Sequence[int], dtype: torch.dtype, device: int
) -> None:
    if tensor.shape != tuple(shape):
        raise Declined(f"{name} has an unexpected shape")
    if tensor.dtype != dtype:
        raise Declined(f"{name} has an unexpected dtype")
    if tensor.get_device() != device:
        raise Declined(f"{name} is on another device")
