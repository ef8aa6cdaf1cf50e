"""Exports that are imported on first use, since `import fib_apply` must load nothing heavy."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any


def exports(
    namespace: dict[str, Any], modules: Iterable[str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Its `__all__` is sought in `modules`, in order."""

    def get(name: str) -> Any:
        for module in map(importlib.import_module, modules if name in namespace["__all__"] else ()):
            if hasattr(module, name):
                return namespace.setdefault(name, getattr(module, name))
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return get, lambda: sorted({*namespace, *namespace["__all__"]})
