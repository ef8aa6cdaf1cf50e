"""Goes past the Python half of Triton's launcher, which costs over a microsecond a call.

The compiled half takes other arguments on each back end and in each release. So they are not
assumed: the Python half is run against a recorder, and what it passes on is repeated.
"""

from collections.abc import Callable, Mapping
from typing import Any

import wrapt

Arguments = tuple[Any, ...]


class Variable(str):
    """Stands for an argument that changes from call to call."""


def shortcut(
    run: Any, arguments: Arguments, examples: Mapping[str, Any] | None = None
) -> tuple[Callable[..., Any], Arguments]:
    """A call with the effect of `run(*arguments)`: that very call, if there is no shorter way.

    `examples` are values of variables, which must be passed on as their names are.
    """

    def filled(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(filled, value))
        return (examples or {}).get(value, value) if isinstance(value, Variable) else value

    seen: list[Arguments] = []

    class Recorder(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def launch(self, *passed: Any) -> None:
            seen.append(passed)

    try:
        for given in (arguments, filled(arguments)):
            type(run).__call__(Recorder(run), *given)
        first, second = map(_flattened, seen)
        # Anything made anew for each call, such as scratch memory, needs the Python half.
        repeats = all(filled(a) is b for a, b in zip(first, second, strict=True))
        if repeats and _variables(first) == _variables(arguments):
            return run.launch, seen[0]
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    return run, arguments


def source_of(value: Any, scope: dict[str, Any]) -> str:
    """An expression for `value`, whose constant parts are added to `scope`."""
    if isinstance(value, Variable):
        return value
    if type(value) is tuple and _variables(value):
        return f"({''.join(source_of(each, scope) + ', ' for each in value)})"
    name = f"constant{len(scope)}"
    scope[name] = value
    return name


def _flattened(value: Any) -> Arguments:
    if type(value) is not tuple:
        return (value,)
    return tuple(leaf for each in value for leaf in _flattened(each))


def _variables(arguments: Arguments) -> list[Variable]:
    return [each for each in _flattened(arguments) if isinstance(each, Variable)]
