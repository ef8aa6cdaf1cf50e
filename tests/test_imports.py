"""Imports run one way, including those inside functions and those for type checking."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

from tests.conftest import CHECKOUT

# A part may import from the later lines only.
LAYERS = [
    "__main__ startup plugin",
    "cli",
    "__init__",
    "demo tuning selftest",
    "autotune",
    "report",
    "bench",
    "api patching cpu_backend compile agents ray_env",
    "apply",
    "tracing",
    "dispatch",
    "evidence",
    "candidates",
    "adapters builders",
    "kernels",
    "ops",
    "data",
    "usage",
    "settings",
    "hardware",
    "torch_internals",
    "admission configs discovery errors fingerprint lazy log ranks version",
]
DEPTH = {part: depth for depth, line in enumerate(LAYERS) for part in line.split()}
# These play an application, and so use the package as one does.
APPLICATIONS = ("demo", "tuning")
# Neither is a dependency, so the rest must work without them.
MAY_IMPORT = {
    "triton": {"kernels", "bench", "cpu_backend", "cli"},
    "flashinfer": {"bench", "demo", "tuning"},
}
MOST_LINES = 400


def sources(*folders):
    return [path for folder in folders for path in sorted((CHECKOUT / folder).rglob("*.py"))]


def imports():
    """Each as the importing file, its part, the imported package, and that one's part."""
    for path in sources("fib_apply", "adapters", "kernels"):
        name = path.relative_to(CHECKOUT).as_posix()
        part = Path(name.removeprefix("fib_apply/")).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not getattr(node, "level", 0), f"{name} has a relative import"
                for alias in node.names:
                    package, target, *_ = f"{prefix}{alias.name}.__init__".split(".")
                    yield name, part, package, target


def is_allowed(part, package, target):
    if package != "fib_apply":
        return package not in ("adapters", "kernels") and (part in MAY_IMPORT.get(package, [part]))
    target = target if target in DEPTH else "__init__"
    if target == part or (target == "__init__" and part in APPLICATIONS):
        return True
    return DEPTH[target] > DEPTH[part]


def test_imports_run_one_way():
    found = set(imports())
    assert {part for _, part, *_ in found} <= DEPTH.keys()
    assert sorted(each for each in found if not is_allowed(*each[1:])) == []


def test_no_file_is_too_long():
    paths = sources("fib_apply", "adapters", "kernels", "tests")
    assert [path for path in paths if path.read_bytes().count(b"\n") > MOST_LINES] == []


def module_of(dotted):
    """Our file that a dotted name is, or is defined in."""
    path = CHECKOUT.joinpath(*dotted.split("."))
    candidates = (
        x for at in (path, path.parent) for x in (at.with_suffix(".py"), at / "__init__.py")
    )
    return next((each.resolve() for each in candidates if each.is_file()), None)


def test_no_modules_import_each_other():
    graph = {}
    for path in sources("fib_apply", "adapters", "kernels"):
        nodes = [x for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}" for node in nodes for alias in node.names]
        found = {module_of(name) for name in names if name.startswith("fib_apply.")}
        graph[path.resolve()] = found - {None, path.resolve()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(graph) > 200


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in sources("fib_apply", "adapters", "kernels"))
    names = Counter(x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
