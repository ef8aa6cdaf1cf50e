"""Python and Triton solutions. Their sources become files, since Triton reads a kernel's text."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from fib_apply import settings
from fib_apply.data import Solution, files

LANGUAGES = ("python", "triton")


def load(solution: Solution) -> Callable[..., Any]:
    package = f"fib_solution_{solution.digest[:24]}"
    folder = settings.cache_path() / "fib_apply" / package
    for source in solution.sources:
        path, content = files.path_inside(folder, source.path), source.content.encode()
        if not path.is_file() or path.read_bytes() != content:
            files.write_atomic(path, content)
    importlib.invalidate_caches()
    root = sys.modules.setdefault(package, types.ModuleType(package))
    root.__path__ = [str(folder)]
    entry_module = ".".join(solution.get_entry_path().with_suffix("").parts)

    # Files may import one another by bare names, which other solutions use too.
    bare = {source.path.split("/")[0].removesuffix(".py") for source in solution.sources}
    bare -= sys.modules.keys()
    sys.path.append(str(folder))
    try:
        module = importlib.import_module(f"{package}.{entry_module}")
    finally:
        sys.path.remove(str(folder))
        for name in list(sys.modules):
            if name.partition(".")[0] in bare:
                del sys.modules[name]
    entry: Callable[..., Any] = getattr(module, solution.get_entry_symbol())
    return entry
