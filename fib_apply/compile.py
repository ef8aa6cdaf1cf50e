"""Building a solution and calling it directly, under flashinfer-bench's names.

Nothing here consults evidence: the code runs as it is.
"""

import functools
from dataclasses import dataclass
from typing import Any

from fib_apply import builders
from fib_apply.builders import BuildError
from fib_apply.data import BuildSpec, Definition, Solution, SourceFile, SupportedLanguages

__all__ = ["BuildError", "BuilderRegistry", "Runnable", "RunnableMetadata"]


@dataclass(frozen=True)
class RunnableMetadata:
    build_type: str
    definition_name: str
    solution_name: str
    destination_passing_style: bool
    definition: Definition


class Runnable:
    """A built solution. Calling it calls its entry point; the methods convert between styles."""

    def __init__(self, definition: Definition, solution: Solution) -> None:
        spec = solution.spec
        built_by = solution.get_binding() if spec.language.compiled else spec.language
        kind = built_by.replace("-", "_")
        self.metadata = RunnableMetadata(
            kind, definition.name, solution.name, spec.destination_passing_style, definition
        )
        self._entry = builders.load(solution)
        self._function = builders.build(solution, definition.model_dump())

    def __call__(self, *args: Any) -> Any:
        return _unwrapped(self._entry(*args))

    def call_kwargs(self, **kwargs: Any) -> Any:
        return self(*self.metadata.definition.merge_kwargs_to_args((), kwargs))

    def call_value_returning(self, *args: Any) -> Any:
        return _unwrapped(self._function(*args))

    def call_destination_passing(self, *args: Any) -> None:
        count = len(self.metadata.definition.inputs)
        builders.fill(self._function, args[:count], args[count:])


class BuilderRegistry:
    @classmethod
    @functools.cache
    def get_instance(cls) -> "BuilderRegistry":
        return cls()

    def build(self, definition: Definition, solution: Solution) -> Runnable:
        """Raises BuildError."""
        return Runnable(definition, solution)

    def build_reference(self, definition: Definition) -> Runnable:
        if definition.reference_entry is None:
            raise BuildError(f"{definition.name} has no reference")
        spec = BuildSpec(
            language=SupportedLanguages.PYTHON,
            target_hardware=["any"],
            entry_point=f"reference.py::{definition.reference_entry}",
            destination_passing_style=False,
        )
        sources = [SourceFile(path="reference.py", content=definition.reference)]
        name = definition.name
        solution = Solution(name=name, definition=name, author=name, spec=spec, sources=sources)
        return self.build(definition, solution)

    def cleanup(self) -> None:
        """Forget what this process has loaded. Files stay, as other processes may be using them."""
        builders.forget()


def _unwrapped(returned: Any) -> Any:
    if isinstance(returned, tuple) and len(returned) < 2:
        return returned[0] if returned else None
    return returned
