"""From a solution's source to a function. This executes the solution's code.

A language is a module of this package with `LANGUAGES` and `load(solution) -> entry point`.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fib_apply.data import Solution
from fib_apply.discovery import modules_of
from fib_apply.errors import Declined

_running = threading.local()


class BuildError(Exception):
    pass


class WrongShape(Exception):
    pass


class WrongDtype(Exception):
    pass


def build(
    solution: Solution, definition: Mapping[str, Any]
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function from the definition's inputs to its outputs, whose shapes and dtypes it checks."""
    entry = _load(solution)
    inputs, outputs = definition["inputs"], definition["outputs"]
    dtypes = [getattr(torch, spec["dtype"]) for spec in outputs.values()]
    # Each axis of each output, as the input and dimension that give its size.
    places = {
        axis: (number, dimension)
        for number, spec in enumerate(inputs.values())
        for dimension, axis in enumerate(spec["shape"] or ())
    }
    sources = [[places[axis] for axis in spec["shape"]] for spec in outputs.values()]
    fills = solution.spec.destination_passing_style and _takes(entry, len(inputs) + len(outputs))

    def function(*arguments: Any) -> tuple[torch.Tensor, ...]:
        if getattr(_running, "solution", False):
            raise Declined("called from inside a solution")
        shapes = [tuple(arguments[n].shape[d] for n, d in source) for source in sources]
        _running.solution = True
        try:
            if fills:
                new = arguments[0].new_empty
                results = tuple(new(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True))
                entry(*arguments, *results)
                return results
            results = as_outputs(entry(*arguments), outputs)
        finally:
            _running.solution = False
        for name, result, shape, dtype in zip(outputs, results, shapes, dtypes, strict=True):
            if not isinstance(result, torch.Tensor) or result.shape != shape:
                raise WrongShape(f"{name} is not a tensor of shape {shape}")
            if result.dtype != dtype or result.device != arguments[0].device:
                raise WrongDtype(f"{name} is {result.dtype} on {result.device}, not {dtype}")
        return results

    return function


def as_outputs(returned: Any, names: Mapping[str, Any]) -> tuple[Any, ...]:
    """A returned tensor, sequence or mapping, as a tuple in the definition's order."""
    if isinstance(returned, Mapping):
        returned = [returned.get(name) for name in names]
    values = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if len(values) != len(names):
        raise WrongShape(f"{len(values)} values were returned for {len(names)} outputs")
    return values


@functools.cache
def _load(solution: Solution) -> Callable[..., Any]:
    language = solution.spec.language.value
    for module in modules_of(__name__):
        if language in module.LANGUAGES:
            try:
                entry: Callable[..., Any] = module.load(solution)
            except (Exception, SystemExit) as error:
                raise BuildError(f"{type(error).__name__}: {error}") from error
            return entry
    raise BuildError(f"solutions in {language} cannot be built")


def _takes(entry: Callable[..., Any], count: int) -> bool:
    """Real solutions often return values without saying so; their parameters tell."""
    parameters = list(inspect.signature(entry).parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return len(required) == count or any(p.kind is p.VAR_POSITIONAL for p in parameters)
