"""From a solution's source to a function. This executes the solution's code.

A language is a module of this package with `LANGUAGES`, `load(solution) -> entry point`, and
`is_built(solution)`, which says whether loading it would be quick.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from fib_apply import ranks
from fib_apply.builders import threads
from fib_apply.builders.calling import Function, as_outputs, checked, fill, inside_solution
from fib_apply.builders.errors import BuildError, WrongDtype, WrongShape
from fib_apply.builders.overwriting import copying, sparing_inputs
from fib_apply.builders.python import why_it_stalls
from fib_apply.builders.threads import builds
from fib_apply.data import Solution
from fib_apply.discovery import modules_of
from fib_apply.errors import Building
from fib_apply.kernels.launch import prebuilt
from fib_apply.kernels.launch.caller import Caller

__all__ = [
    "BuildError",
    "Function",
    "WrongDtype",
    "WrongShape",
    "as_outputs",
    "build",
    "builds",
    "copying",
    "fill",
    "forget",
    "inside_solution",
    "load",
    "sparing_inputs",
    "start",
    "why_it_stalls",
]

# By digest. Failures are kept too, since a compiler may take a minute to repeat one.
_loaded: dict[str, Callable[..., Any] | BuildError] = {}


def build(
    solution: Solution,
    definition: Mapping[str, Any],
    wait: bool = True,
    spare: bool = True,
    tuned: Mapping[str, int] | None = None,
) -> Function:
    """A function from the definition's inputs to its outputs, whose shapes and dtypes it checks.

    Without `wait`, this and the function raise `Building` in place of running a compiler.
    Without `spare`, it is handed the very inputs that it may overwrite.
    With `tuned`, its autotuners take those choices, and time nothing.
    """
    if not wait:
        if not (building := ranks.in_step(start(solution))).done():
            raise Building(building)
        building.exception()
    entry = load(solution)
    if not wait and (why := why_it_stalls(solution)):
        raise BuildError(why)
    if "triton" in sys.modules:
        from fib_apply.kernels.launch import foreign

        foreign.watch()
    loader = functools.partial(load, solution)
    caller = Caller(solution.digest, solution.definition, loader, wait, tuned)
    function = checked(entry, solution, definition, caller)
    return sparing_inputs(function, definition) if spare else function


def start(solution: Solution) -> Future[None]:
    """If it would take long to load, have another thread do that. `load` repeats any error."""
    slow = False
    if solution.digest not in builds and solution.digest not in _loaded:
        prebuilt.install()
        with contextlib.suppress(BuildError):
            slow = not _module_for(solution.spec.language.value).is_built(solution)
    return threads.start(solution.digest, functools.partial(load, solution) if slow else None)


def load(solution: Solution) -> Callable[..., Any]:
    """The solution's own entry point. Raises BuildError."""
    digest = solution.digest
    if digest not in _loaded:
        prebuilt.install()
        try:
            _loaded[digest] = _module_for(solution.spec.language.value).load(solution)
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
    builds.clear()


@functools.cache
def _module_for(language: str) -> Any:
    for module in modules_of(__name__):
        if language in getattr(module, "LANGUAGES", ()):
            return module
    raise BuildError(f"solutions in {language} cannot be built")
