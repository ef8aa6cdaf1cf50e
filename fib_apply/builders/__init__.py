"""From a solution's source to a function. This executes the solution's code.

A language is a module of this package with `LANGUAGES` and `load(solution) -> entry point`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fib_apply.builders.calling import Function, as_outputs, checked, fill, inside_solution
from fib_apply.builders.errors import BuildError, WrongDtype, WrongShape
from fib_apply.builders.overwriting import copying, sparing_inputs
from fib_apply.data import Solution
from fib_apply.discovery import modules_of

__all__ = [
    "BuildError",
    "Function",
    "WrongDtype",
    "WrongShape",
    "as_outputs",
    "build",
    "copying",
    "fill",
    "forget",
    "inside_solution",
    "load",
]

# By digest. Failures are kept too, since a compiler may take a minute to repeat one.
_loaded: dict[str, Callable[..., Any] | BuildError] = {}


def build(solution: Solution, definition: Mapping[str, Any]) -> Function:
    """A function from the definition's inputs to its outputs, whose shapes and dtypes it checks."""
    function = checked(load(solution), solution.spec.destination_passing_style, definition)
    return sparing_inputs(function, definition)


def load(solution: Solution) -> Callable[..., Any]:
    """The solution's own entry point. Raises BuildError."""
    digest = solution.digest
    if digest not in _loaded:
        try:
            _loaded[digest] = _language_of(solution).load(solution)
        except BuildError as error:
            _loaded[digest] = error
        except (Exception, SystemExit) as error:
            _loaded[digest] = failure = BuildError(f"{type(error).__name__}: {error}")
            failure.__cause__ = error
    entry = _loaded[digest]
    if isinstance(entry, BuildError):
        raise entry.with_traceback(None)
    return entry


def forget() -> None:
    _loaded.clear()


def _language_of(solution: Solution) -> Any:
    language = solution.spec.language.value
    for module in modules_of(__name__):
        if language in getattr(module, "LANGUAGES", ()):
            return module
    raise BuildError(f"solutions in {language} cannot be built")
