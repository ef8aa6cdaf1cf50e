"""Solutions in Python and its kernel languages. Triton reads a kernel's text, so they are files.

Each solution is a package of its own. Its files may also import one another by bare names, which
other solutions and the application use too, so those never enter `sys.modules`.
"""

import builtins
import contextlib
import importlib.machinery
import importlib.util
import io
import re
import sys
import tokenize
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fib_apply.builders import threads
from fib_apply.builders.errors import BuildError
from fib_apply.builders.sources import folder_of, write_sources
from fib_apply.data import Solution

LANGUAGES = ("python", "triton", "tilelang")
# These compile or tune inside a call, in a way that no other thread or process can take over.
STALLING = (
    *("torch.compile", "torch.jit", "tilelang.autotune", "tilelang.autotuner"),
    *("cupy", "cutlass", "helion", "jax", "numba", "taichi", "warp"),
)
_IMPORT = re.compile(r"(?:\bfrom\b ?([\w.]*?) ?)?\bimport\b([^\n;]*)")
_IMPORTERS = (["import_module"], ["__import__"])
_scans: dict[str, tuple[set[str], set[str]]] = {}


def is_built(solution: Solution) -> bool:
    imported, used = _scan(solution)
    own = {part for source in solution.sources for part in Path(source.path).with_suffix("").parts}
    packages = {name.partition(".")[0] for name in imported}
    unloaded = packages - own - sys.stdlib_module_names - {*sys.modules, "triton", ""}
    return not unloaded and not any("cpp_extension" in name for name in imported | used)


def why_it_stalls(solution: Solution) -> str:
    """Empty, unless a call of it may have to wait for a compiler."""
    names = set().union(*_scan(solution)) if solution.spec.language.value in LANGUAGES else ()
    found = next((each for each in STALLING for x in names if f"{x}.".startswith(f"{each}.")), "")
    return found and f"it uses {found}, which would make a call wait for a compiler"


def _scan(solution: Solution) -> tuple[set[str], set[str]]:
    """The dotted names that it imports, and those that it uses of torch and TileLang."""
    if solution.digest not in _scans:
        code = "\n".join(_code(x.content) for x in solution.sources if x.path.endswith(".py"))
        imported = {
            f"{module}.{name}" if module else name
            for module, names in _IMPORT.findall(code)
            for name in re.findall(r"(?:^|,)[ (]*([\w.*]+)", names)
        }
        used = re.findall(r"(?<![\w.])(?:torch|tilelang)(?:\.\w+)+", code)
        _scans[solution.digest] = imported, set(used)
    return _scans[solution.digest]


def _code(text: str) -> str:
    """A statement a line, without comments and strings. An import by a call becomes a statement.

    Not by `ast`, which on Python 3.11 can break Triton's parsing in another thread.
    """
    words: list[str] = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):  # loading will say so
        for token in tokenize.tokenize(io.BytesIO(text.encode()).readline):
            if token.type in (tokenize.NAME, tokenize.OP):
                words.append(token.string)
            elif token.type == tokenize.NEWLINE:
                words.append("\n")
            elif token.type == tokenize.STRING and words[-2:-1] in _IMPORTERS:
                words += [";", "import", token.string.strip("'\""), ";"]
    return re.sub(r" ?\. ?", ".", " ".join(words))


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
