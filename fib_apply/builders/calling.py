"""Calls an entry point in the style that it really has, and checks what comes back."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fib_apply import torch_internals
from fib_apply.builders.errors import BuildError, WrongDtype, WrongShape
from fib_apply.data import Solution
from fib_apply.data.definition import torch_dtype
from fib_apply.data.packing import may_return
from fib_apply.errors import Building, Declined
from fib_apply.kernels.launch.caller import Abandoned, Caller, called, running
from fib_apply.torch_internals import has_function_mode, is_autocasting

Shape = tuple[int | None, ...]  # None where no input gives the size


class Function(Protocol):
    def __call__(self, *inputs: Any, out: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        """The outputs. They are those in `out` only if the solution takes destinations."""


class CheckingMode(TorchFunctionMode):
    """One of ours, under which a solution stays. It is taken out of the application's modes."""


def inside_solution() -> bool:
    return bool(running.caller)


def checked(
    entry: Callable[..., Any],
    solution: Solution,
    definition: Mapping[str, Any],
    caller: Caller,
) -> Function:
    torch_internals.require(torch_internals.Feature.SOLUTIONS)
    outputs = definition["outputs"]
    dtypes = [torch_dtype(spec["dtype"]) for spec in outputs.values()]
    expected = list(zip(range(len(dtypes)), outputs, dtypes, strict=True))
    shapes_of = _output_shapes(definition)
    says_fills = solution.spec.destination_passing_style and not solution.spec.fib_apply_in_place
    fills = takes_destinations(entry, says_fills, len(definition["inputs"]), list(outputs))
    styles = _styles(solution) if fills is None else ()
    # Bindings refuse arguments with TypeError, before any code runs. Python does as it likes.
    refusals = TypeError if solution.spec.language.compiled else Exception

    def call(inputs: Any, out: Any, shapes: list[Any], device: torch.device) -> Any:
        nonlocal fills
        if out is None:
            if any(None in shape for shape in shapes):
                return entry(*inputs)  # nobody else could size the outputs
            pairs = zip(shapes, dtypes, strict=True)
            out = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs]
        if fills:
            entry(*inputs, *out)
            return out
        errors = []
        for with_outputs in styles:
            try:
                returned = entry(*inputs, *out) if with_outputs else entry(*inputs)
            except (Declined, torch.OutOfMemoryError):
                raise
            except refusals as error:
                errors.append(error)
                continue
            if isinstance(returned, Tensor | tuple | list | Mapping):
                fills = None if with_outputs else False  # it may have ignored the destinations
                return returned
            if with_outputs:
                fills = True
                return out
        raise errors[0]

    def function(*inputs: Any, out: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        if running.caller:
            raise Declined("called from inside a solution")
        shapes, device = shapes_of(inputs), device_of(inputs)
        if is_autocasting() or (has_function_mode() and not _is_being_checked()):
            with _without_modes():
                return function(*inputs, out=out)
        # These two belong to the whole process, so they cannot be set aside.
        if torch.get_default_dtype() is not torch.float32:
            raise Declined("torch's default dtype is not float32")
        if _precision() != "highest":
            raise Declined("torch may round the inputs of float32 products")
        running.caller = caller
        try:
            returned = entry(*inputs) if fills is False else call(inputs, out, shapes, device)
        except Abandoned as abandoned:
            raise Building(abandoned.build) from None
        finally:
            running.caller = None
        called.add(caller.definition)
        results = as_outputs(returned, outputs)
        for number, name, dtype in expected:
            result, shape = results[number], shapes[number]
            if not isinstance(result, Tensor) or (result.shape != shape and _misfit(result, shape)):
                raise WrongShape(f"{name} is not a tensor of shape {shape}")
            if result.dtype is not dtype or result.device != device:
                raise WrongDtype(
                    f"{name} is {result.dtype} on {result.device}, not {dtype} on {device}"
                )
        return results

    return function


def _styles(solution: Solution) -> tuple[bool, ...]:
    """For each try of an entry point that takes any arguments, whether to pass the outputs.

    The likelier goes first, since `*args` may take an output for an option, or the reverse.
    """
    if solution.get_entry_path().suffix != ".py":
        return True, False
    if not may_return(solution):
        return (True,)
    return (True, False) if solution.spec.states_style else (False, True)


def _is_being_checked() -> bool:
    return isinstance(torch_internals.current_function_mode(), CheckingMode)


@contextlib.contextmanager
def _without_modes() -> Iterator[None]:
    """As `run` checked it: a host's kernels heed neither autocast nor a default device."""
    with torch_internals.DisableAutocast(), torch_internals.DisableTorchFunction():
        yield


def _precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set through the newer interface
        return "unknown"


def fill(function: Function, inputs: Sequence[Any], destinations: Sequence[Tensor]) -> None:
    """Write the outputs to `destinations`."""
    # No evidence covers writing over what is being read, and nothing could fall back after it.
    read = [each.untyped_storage().data_ptr() for each in inputs if isinstance(each, Tensor)]
    shared = any(each.untyped_storage().data_ptr() in read for each in destinations)
    results = function(*inputs, out=None if shared else destinations)
    for destination, result in zip(destinations, results, strict=True):
        if result is not destination:
            destination.copy_(result)


def as_outputs(returned: Any, names: Mapping[str, Any]) -> tuple[Any, ...]:
    """A returned tensor, sequence or mapping, as a tuple in the definition's order."""
    if isinstance(returned, Tensor):
        values: tuple[Any, ...] = (returned,)
    elif isinstance(returned, tuple | list):
        values = tuple(returned)
    elif isinstance(returned, Mapping):
        values = tuple(returned.get(name) for name in names)
    else:
        values = (returned,)
    if len(values) != len(names):
        raise WrongShape(f"{len(values)} values were returned for {len(names)} outputs")
    return values


def device_of(inputs: Sequence[Any]) -> torch.device:
    """Where the outputs belong: with the first input that is not a scalar."""
    for value in inputs:
        if isinstance(value, Tensor) and value.ndim:
            return value.device
    return torch.get_default_device()


def takes_destinations(
    entry: Callable[..., Any], says_so: bool, inputs: int, outputs: list[str]
) -> bool | None:
    """Real solutions often return values without saying so. None if only a call can tell."""
    try:
        parameters = list(inspect.signature(entry).parameters.values())
    except (TypeError, ValueError):  # a compiled function
        return None if says_so else False
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None if says_so else False
    positional = [each for each in parameters if each.kind < each.VAR_POSITIONAL]
    required = sum(each.default is each.empty for each in positional)
    both = inputs + len(outputs)
    if inputs < required <= both <= len(positional):
        return True
    if required <= inputs <= len(positional):
        optional = [each for each in positional[inputs:both] if each.default is None]
        named = all(each.name in outputs or "out" in each.name for each in optional)
        return says_so and named and len(optional) == len(outputs)
    raise BuildError(
        f"the entry point takes ({', '.join(each.name for each in positional)}), which is neither "
        f"the definition's {inputs} inputs nor those and its {len(outputs)} outputs"
    )


def _output_shapes(definition: Mapping[str, Any]) -> Callable[[Sequence[Any]], list[Shape]]:
    """Written out as one expression, since loops would cost each call a microsecond."""
    sizes = {
        axis: f"{spec['value']:d}"
        for axis, spec in definition.get("axes", {}).items()
        if spec["type"] == "const" and spec.get("value") is not None
    }
    for number, spec in enumerate(definition["inputs"].values()):
        for dimension, axis in enumerate(() if spec.get("optional") else spec["shape"] or ()):
            sizes.setdefault(axis, f"inputs[{number}].shape[{dimension}]")
    shapes = (
        "".join(f"{sizes.get(axis)}, " for axis in spec["shape"] or ())
        for spec in definition["outputs"].values()
    )
    function: Callable[[Sequence[Any]], list[Shape]] = eval(
        f"lambda inputs: [{', '.join(f'({shape})' for shape in shapes)}]"
    )
    return function


def _misfit(tensor: Tensor, shape: Shape) -> bool:
    pairs = zip(tensor.shape, shape, strict=False)
    return tensor.ndim != len(shape) or any(wanted not in (None, size) for size, wanted in pairs)
