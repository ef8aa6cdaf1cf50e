"""What `add` takes from files or a folder, and what it records."""

import os
from pathlib import Path

import pytest

from fib_apply import builders
from fib_apply.agents import pack_solution_from_files
from fib_apply.data import TraceSet
from tests import bindings
from tests.cli.commands import output, refusal
from tests.data.samples import write
from tests.records import SCALE, ones, solution, store

SECRET = "hunter2"
RUN = "def run(x, factor):\n    return times(x, factor)\n"
TIMES = "def times(a, b):\n    return a * b\n"
RETURNS = "def run(x, factor):\n    return x * factor\n"
EXPORT = "TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, scale);\n"
BYSTANDERS = {
    "local_settings.py": f"KEY = '{SECRET}'\n",
    "key.cpp": f'const char* key = "{SECRET}";\n',
    "keys.h": f'const char* key = "{SECRET}";\n',
    "deploy.cpp": f'const char* token() {{ if (1) {{ return "{SECRET}"; }} }}\n',
    "check.cu": f"void launch(float* x) {{}}\nint main() {{}} // {SECRET}\n",
    "broken.py": f"print '{SECRET}'\n",
    "latin.py": f"# caf\xe9 {SECRET}".encode("latin-1"),
    "a_venv/pyvenv.cfg": "home = /usr/bin\n",
    "a_venv/bin/tool.py": f"def run(x, factor): ...  # {SECRET}\n",
    "a/old/draft.py": f"import triton\ndef run(x, factor): ...  # {SECRET}\n",
}


@pytest.fixture(autouse=True)
def _beside_a_dataset(dataset_path, tmp_path, monkeypatch, nothing_shipped):
    store(dataset_path)
    monkeypatch.chdir(tmp_path)


def folder(sources):
    """Writes files to the folder `k`."""
    for name, content in sources.items():
        write(Path("k", name), content)
    return "k"


def files(sources):
    root = folder(sources)
    return [f"{root}/{name}" for name in sources]


def add(*arguments):
    return output("add", *arguments, "--definition", SCALE.name)


def refused(*arguments):
    return refusal("add", *arguments, "--definition", SCALE.name)


def added():
    (only,) = TraceSet.from_path().solutions[SCALE.name]
    return only


def paths(solution):
    return {source.path for source in solution.sources}


@pytest.mark.parametrize(
    "needed",
    [
        {"main.py": TIMES + RUN},
        {"main.py": "from ops import times\n" + RUN, "ops.py": "from .b import *", "b.py": TIMES},
        {"main.py": "def run(x, f):\n    import os, b\n    return b.times(x, f)", "b.py": TIMES},
        {
            "main.py": "from lib import ops\ntimes = ops.times\n" + RUN,
            "lib/__init__.py": "from . import first",
            "lib/first.py": "",
            "lib/ops.py": "from ..b import times",
            "b.py": TIMES,
        },
        {
            "main.py": "from lib import *\ntimes = b.times\n" + RUN,
            "lib/__init__.py": "__all__ = ['b']",
            "lib/b.py": TIMES,
        },
        {"src/main.py": "from b import times\n" + RUN, "src/b.py": TIMES},
        {
            "main.py": "import importlib\n"
            "times = importlib.import_module('.b', __package__).times\n" + RUN,
            "b.py": TIMES,
        },
    ],
    ids=["alone", "chain", "late", "package", "star", "beside", "by name"],
)
def test_only_what_the_entry_file_imports_is_taken(needed):
    printed = add(folder({**BYSTANDERS, "b.py": f"# {SECRET}", **needed}))
    assert paths(added()) == set(needed) and added().spec.language == "python"
    assert builders.build(added(), SCALE.model_dump())(ones(2), 3)[0].unique().item() == 3
    left_out = printed.partition("Left out")[2]
    assert "local_settings.py" in left_out and "a_venv" not in left_out


def test_no_secret_reaches_the_dataset_or_the_report(dataset_path):
    add(folder({**BYSTANDERS, "main.py": TIMES + RUN}))
    output("report", "visualize")
    written = [Path("report.html"), *dataset_path.rglob("*.json")]
    assert "def times" in written[0].read_text()
    assert not [path for path in written if SECRET in path.read_text()]
    assert pack_solution_from_files("k", added().spec, added().name, SCALE.name, "me") == added()


def test_compiled_code_brings_what_it_includes_and_links_to():
    needed = {
        "bind.cpp": '#include "inc/api.h"\nvoid scale() { if (1) { launch(0); } }\n' + EXPORT,
        "inc/api.h": '#include "types.h"\nvoid launch(float* x);\nextern int block;\n',
        "inc/types.h": "// int token();\nint f(T key) { return key.token() + key->token(); }\n",
        "src/kernel.cu": "#include <tile.cuh>\nvoid launch(float* x)\n{\n}\n",
        "src/sizes.cc": "int block = 256;\n",
        "tile.cuh": "\n",
    }
    others = {name: text for name, text in BYSTANDERS.items() if "draft" not in name}
    older = {"old.cpp": "void scale() {}\n" + EXPORT, "setup.py": "def build(): ..."}
    add(folder({**others, **older, **needed}))
    assert (paths(added()), added().spec.language) == (set(needed), "cuda")


def test_python_brings_the_files_that_it_compiles():
    needed = {
        "main.py": "SOURCES = ['csrc/k.cu']\n" + TIMES + RUN,
        "csrc/k.cu": '#include "k.h"\n',
        "csrc/k.h": "\n",
    }
    add(folder({**BYSTANDERS, **needed}))
    assert paths(added()) == set(needed)


def test_a_file_that_is_named_is_always_taken():
    add(folder({"main.py": TIMES + RUN, "table.csv": "1,2", "b.py": "", "c.py": ""}))
    add("k", "k/table.csv", "k/b.py", "--replace")
    assert paths(added()) == {"main.py", "table.csv", "b.py"}


@pytest.mark.parametrize(
    ("head", "language"),
    [
        ("import torch, triton", "triton"),
        ("import os; import triton.language as tl", "triton"),
        ("import torch, \\\n    triton", "triton"),
        ("if True: from triton import jit", "triton"),
        ("import triton\nimport tilelang", "tilelang"),
        ('"""Unlike the other, this does not\nimport triton\n"""', "python"),
        ("import triton_helpers", "python"),
    ],
)
def test_the_language_is_read_from_the_imports(head, language):
    add(folder({"main.py": f"{head}\n{RUN}"}))
    assert added().spec.language == language


def test_the_licence_and_the_hardware_reach_the_report(dataset_path):
    stated = ["--license", "BSD-3-Clause", "--target-hardware", "MI300X", "NVIDIA H100"]
    add(folder({"main.py": RUN}))
    assert "another --license: give --replace" in refused("k", *stated)
    for options in ([*stated, "--replace"], stated, []):
        add("k", *options)
    assert added().spec.target_hardware == ["MI300X", "NVIDIA H100"]
    output("report", "visualize")
    assert "<dd>BSD-3-Clause</dd>" in Path("report.html").read_text()
    peer = pytest.importorskip("flashinfer_bench.data")
    assert peer.TraceSet.from_path(str(dataset_path)).get_solution(added().name)


def test_a_huge_file_is_refused_unread_and_stops_nothing_if_unused():
    add(folder({"main.py": RUN, "huge.py": ""}))
    os.truncate("k/huge.py", 8 << 30)
    add("k")
    for complaint in (
        refused("k/huge.py"),
        refused("/dev/zero"),
        refusal("tune", "--model", "k/huge.py"),
        refusal("run", "--config", "k/huge.py"),
    ):
        assert complaint.endswith(": the limit for such a file is 16 MiB\n")


def test_add_keeps_the_files_relative_places():
    main_file = "from lib.ops import times\n\ndef run(x, factor, y):\n    y.copy_(times(x, factor))"
    sources = {
        "main.py": main_file,
        "lib/ops.py": "times = lambda a, b: a * b",
        "lib/__init__.py": "",
    }
    add(*files(sources), "--entry-point", "k/main.py::run")
    spec = added().spec
    assert (spec.entry_point, spec.destination_passing_style) == ("main.py::run", True)
    assert builders.build(added(), SCALE.model_dump())(ones(2), 3)[0].max() == 3


@pytest.mark.parametrize(
    ("source", "language", "binding", "fills"),
    [
        (solution("t", "import triton\n" + RETURNS), "triton", None, False),
        (bindings.FFI_CPP, "cpp", "tvm-ffi", True),
        (bindings.FFI_CUDA, "cuda", "tvm-ffi", True),
        (bindings.FFI_HIP, "hip", "tvm-ffi", True),
        (bindings.TORCH_USUAL, "cpp", "torch", True),
        (
            solution("r", {"k.cu": 'at::Tensor f(); PYBIND11_MODULE(X, m) { m.def("go", &f); }'}),
            *("cuda", "torch", False),
        ),
    ],
)
def test_add_reads_the_spec_from_the_sources(dataset_path, source, language, binding, fills):
    add(*files({each.path: each.content for each in source.sources}))
    spec = added().spec
    assert (spec.language, spec.binding) == (language, binding)
    assert spec.destination_passing_style == fills
    peer = pytest.importorskip("flashinfer_bench.data")
    assert peer.TraceSet.from_path(str(dataset_path)).get_solution(added().name)


def test_a_file_from_windows_is_the_same_solution():
    add(*files({"k.py": RETURNS}))
    add(*files({"k.py": "\ufeff" + RETURNS.replace("\n", "\r\n")}))
    assert added().sources[0].content == RETURNS


def test_add_replaces_only_when_told():
    add(*files({"k.py": RETURNS}))
    assert "--replace" in refused(*files({"k.py": RETURNS + "# faster"}))
    assert added().sources[0].content == RETURNS
    add("k/k.py", "--replace")
    assert added().sources[0].content.endswith("# faster")


@pytest.mark.parametrize(
    ("sources", "arguments", "message"),
    [
        ({"a.py": "def run(x): ..."}, "k/a.py", "run takes (x), but scale_w4 passes (x, factor)"),
        ({"a.py": "def run(:"}, "k/a.py", "a.py is not valid Python"),
        ({"a.py": "def a(): ...\ndef b(): ..."}, "k/a.py", "give --entry-point"),
        ({"a.py": RUN}, "k/a.py --entry-point a.py::go", "a.py has no function named go"),
        ({"a.py": RUN}, "k/a.py --entry-point run", "is not of the form 'file::function'"),
        ({"a.py": RUN.encode("utf-16")}, "k/a.py", "is not UTF-8 text"),
        ({"a.rs": "fn run() {}"}, "k/a.rs", "the language is unknown"),
        ({"main.py": "\ndef run(:", "b.py": TIMES}, "k", "main.py is not valid Python: line 2"),
        ({"main.py": "import b\n" + RUN, "b.py": "def ("}, "k", "b.py is not valid Python"),
        ({"main.py": "# decoding: verify\n" + RUN}, "k", "unknown encoding: verify"),
    ],
)
def test_add_refuses_what_cannot_work(sources, arguments, message):
    folder(sources)
    assert message in refused(*arguments.split())
    assert not TraceSet.from_path().solutions
