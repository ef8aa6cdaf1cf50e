"""Solutions in Python and its kernel languages. Triton reads a kernel's text, so they are files.

Each solution is a package of its own. Its files may also import one another by bare names, which
other solutions and the application use too, so those never enter `sys.modules`.
"""

import ast
import builtins
import contextlib
import importlib.machinery
import importlib.util
import re
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fib_apply.builders import threads
from fib_apply.builders.errors import BuildError
from fib_apply.builders.sources import folder_of, write_sources
from fib_apply.data import Solution, selecting

LANGUAGES = ("python", "triton", "tilelang")
# These compile or tune inside a call, in a way that no other thread or process can take over.
STALLING = (
    *("torch.compile", "torch.jit", "tilelang.autotune", "tilelang.autotuner"),
    *("cupy", "cutlass", "helion", "jax", "numba", "taichi", "warp"),
)
_stalls: dict[str, str] = {}


def is_built(solution: Solution) -> bool:
    """Not by `ast`, which on Python 3.11 can break Triton's parsing in another thread."""
    text = "\n".join(source.content for source in solution.sources)
    lists = re.findall(r"^\s*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))", text, re.M)
    names = {x for pair in lists for x in re.findall(r"(?:^|,) *(\w+)", "".join(pair))}
    own = {part for source in solution.sources for part in Path(source.path).with_suffix("").parts}
    unloaded = names - own - sys.stdlib_module_names - {*sys.modules, "triton"}
    return not unloaded and "cpp_extension" not in text


def why_it_stalls(solution: Solution) -> str:
    """Empty, unless a call of it may have to wait for a compiler."""
    if solution.digest not in _stalls:
        names: set[str] = set()
        for source in solution.sources if solution.spec.language.value in LANGUAGES else ():
            with contextlib.suppress(ValueError):  # it is not Python
                tree = selecting.parse(source.path, source.content)
                names.update(selecting.imports_of(tree))
                dotted = (ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute))
                names.update(x for x in dotted if x.startswith(("torch.", "tilelang.")))
        found = [each for each in STALLING if any(f"{x}.".startswith(f"{each}.") for x in names)]
        why = [f"it uses {each}, which would make a call wait for a compiler" for each in found]
        _stalls[solution.digest] = "".join(why[:1])
    return _stalls[solution.digest]


def load(solution: Solution) -> Callable[..., Any]:
    language = solution.spec.language.value
    if language != "python" and not importlib.util.find_spec(language):
        raise BuildError(f"this solution needs the {language} package, which is not installed")
    threads.watch()
    folder = folder_of(solution)
    write_sources(solution, folder)
    importlib.invalidate_caches()
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    root = sys.modules.setdefault(folder.name, types.ModuleType(folder.name))
    root.__path__ = [str(folder)]

    # By its path, since a file's name need not be a module's.
    entry = solution.get_entry_path()
    parts = entry.parent.parts if entry.stem == "__init__" else entry.with_suffix("").parts
    name = ".".join([folder.name, *(part.replace(".", "_") for part in parts)])
    loader = _Loader(name, str(folder / entry))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, solution.get_entry_symbol(), None)
    if not callable(function):
        raise BuildError(f"{entry} has no function named {solution.get_entry_symbol()!r}")
    return function


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("fib_solution_"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        """Never from cached bytecode: only the source is checked against the solution."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        package = self.name.partition(".")[0]
        own = _own_modules(package, Path(sys.modules[package].__path__[0]), Path(self.path))

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> types.ModuleType:
            top, dot, rest = name.partition(".")
            if level or top not in own:
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(own[top] + dot + rest, globals, locals, fromlist)
            return found if fromlist else sys.modules[own[top]]

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": import_}
        super().exec_module(module)


def _own_modules(package: str, root: Path, importer: Path) -> dict[str, str]:
    """The full name for each bare one: of what is beside `importer`, or else in `root`."""
    return {
        path.stem: ".".join([package, *path.relative_to(root).with_suffix("").parts])
        for folder in (root, importer.parent)
        for path in folder.iterdir()
        # `import triton`, in triton.py or in triton/kernel.py, means the library.
        if (path.suffix == ".py" and path != importer)
        or (path.is_dir() and ((path / "__init__.py").exists() or not _installed(path.name)))
    }


def _installed(name: str) -> bool:
    return not name.isidentifier() or bool(importlib.machinery.PathFinder.find_spec(name))
