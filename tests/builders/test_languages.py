"""TileLang and Mojo from `add` to `apply`, with their makers' packages. The kernels use the CPU."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch

from fib_apply import builders
from fib_apply.cli import main
from fib_apply.data import TraceSet
from fib_apply.errors import Building
from tests.bench import datasets
from tests.records import solution
from tests.tracing.calls import on_the_cpu_back_end

NORM = datasets.norm()
TILELANG = {
    "kernel.py": """
import tilelang, torch
import tilelang.cpu.language as T

@tilelang.jit(target="c", execution_backend="cython")
def kernel(width):
    rows = T.dynamic("rows")

    @T.prim_func
    def normalise(
        x: T.Tensor((rows, width), "float32"),
        weight: T.Tensor((width,), "float32"),
        y: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(rows) as row:
            total = T.alloc_local((1,), "float32")
            total[0] = 0
            for i in T.serial(width):
                total[0] += x[row, i] * x[row, i]
            for i in T.serial(width):
                y[row, i] = x[row, i] / T.sqrt(total[0] / width + 1e-6) * weight[i]

    return normalise

def run(x, weight):
    y = torch.empty(x.shape)  # TileLang's C has no bfloat16
    kernel(len(weight))(x.float().contiguous(), weight.float(), y)
    return y.to(x.dtype)
"""
}
MOJO = {
    "kernel.mojo": """
from std.math import sqrt
from std.os import abort
from std.python import PythonObject
from std.python.bindings import PythonModuleBuilder
from tensors import (
    values,
)

@export
def PyInit_kernel() abi("C") -> PythonObject:
    try:
        var module = PythonModuleBuilder("kernel")
        module.def_function[normalise]("run")
        return module.finalize()
    except error:
        abort(String(error))

def normalise(hidden_states: PythonObject, weight: PythonObject, output: PythonObject) raises:
    var w = values(weight)
    for row in range(len(hidden_states)):
        var x = values(hidden_states[row])
        var y = values(output[row])
        var total: Float32 = 0
        for i in range(128):
            total += Float32(x[unsafe_offset=i]) * Float32(x[unsafe_offset=i])
        var scale = 1 / sqrt(total / 128 + 1e-6)
        for i in range(128):
            var scaled = Float32(x[unsafe_offset=i]) * scale
            y[unsafe_offset=i] = BFloat16(scaled * Float32(w[unsafe_offset=i]))
""",
    "tensors.mojo": """
from std.python import PythonObject

def values(tensor: PythonObject) raises -> Pointer[BFloat16, MutAnyOrigin]:
    return Pointer[BFloat16, MutAnyOrigin](unsafe_from_address=Int(py=tensor.data_ptr()))
""",
}
SOURCES = {"tilelang": TILELANG, "mojo": MOJO}
APP = """
import json, torch, flashinfer, fib_apply

x, weight = torch.randn(2, 128).bfloat16(), torch.randn(128).bfloat16()
for _ in range(2):  # these may start its import and its build, and go to flashinfer
    flashinfer.rmsnorm(x, weight)
    fib_apply.wait_for_builds()
before = fib_apply.stats()["hits"]
for _ in range(3):
    result = flashinfer.rmsnorm(x, weight)
    torch.testing.assert_close(result, torch.rms_norm(x.float(), [128], weight.float()).bfloat16())
print(json.dumps({"hits": fib_apply.stats()["hits"] - before}))
"""


def require(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"the `{package}` extra is not installed")


def add(folder, sources, name="mine"):
    (folder / name).mkdir()
    for path, text in {**sources, "unused.mojo": "# private"}.items():
        Path(folder, name, path).write_text(text)
    assert main(["add", str(folder / name), "--definition", NORM.name, "--name", name]) == 0
    return TraceSet.from_path().get_solution(name)


@pytest.mark.parametrize("language", SOURCES)
def test_add_needs_no_package_and_flashinfer_bench_loads_the_result(tmp_path, language):
    added = add(tmp_path, SOURCES[language])
    assert {source.path for source in added.sources} == set(SOURCES[language])
    assert added.spec.language == language and main(["validate"]) == 0
    assert added.spec.destination_passing_style == (language == "mojo")
    peer = pytest.importorskip("flashinfer_bench.data")
    assert peer.TraceSet.from_path(str(TraceSet.from_path().root)).get_solution("mine")


def test_without_mojo_the_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mojo", None)
    with pytest.raises(builders.BuildError, match="needs the mojo package"):
        builders.build(solution("absent", MOJO, NORM, language="mojo"), NORM.model_dump(), False)


@pytest.mark.exhaustive
@on_the_cpu_back_end
@pytest.mark.parametrize("language", SOURCES)
def test_a_right_solution_serves_flashinfer_and_a_wrong_one_is_refused(
    python, tmp_path, monkeypatch, language
):
    require(language)
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "tilelang"))
    add(tmp_path, SOURCES[language])
    add(tmp_path, {p: x.replace("1e-6", "1e-2") for p, x in SOURCES[language].items()}, "wrong")
    datasets.add_sizes(TraceSet.from_path(), NORM, [2])
    python("-m", "fib_apply", "run", "--num-trials", 1, "--solutions", "mine", "wrong")
    found = datasets.evaluations(TraceSet.from_path())
    verdicts = {name: set(datasets.statuses(each)) for name, each in found.items()}
    assert verdicts == {"mine": {"PASSED"}, "wrong": {"INCORRECT_NUMERICAL"}}
    command = ["exec", "--cpu", "--", sys.executable, "-c", APP]
    served = python("-m", "fib_apply", *command, FIB_ENABLE_APPLY=1, FIB_MIN_SPEEDUP=0)
    assert json.loads(served.stdout.splitlines()[-1])["hits"] == 3


@pytest.mark.exhaustive
@on_the_cpu_back_end
def test_mojo_builds_in_the_background_and_may_return_its_outputs(tmp_path):
    require("mojo")
    head = MOJO["kernel.mojo"].partition("def normalise")[0]
    scaling = "def normalise(x: PythonObject, w: PythonObject) raises -> PythonObject:\n    return "
    x, weight = torch.randn(2, 128).bfloat16(), torch.randn(128).bfloat16()
    # The two modules have one name.
    for name, operator, expected in (("product", "*", x * weight), ("sum", "+", x + weight)):
        added = add(tmp_path, MOJO | {"kernel.mojo": f"{head}{scaling}x {operator} w\n"}, name)
        assert not added.spec.destination_passing_style
        with pytest.raises(Building) as building:
            builders.build(added, NORM.model_dump(), wait=False)
        building.value.build.result()
        (result,) = builders.build(added, NORM.model_dump(), wait=False)(x, weight)
        assert torch.equal(result, expected)


@pytest.mark.exhaustive
def test_a_mojo_error_starts_with_the_authors_line(tmp_path):
    require("mojo")
    added = add(tmp_path, {path: x.replace("1 / sqrt", "1 / root") for path, x in MOJO.items()})
    with pytest.raises(builders.BuildError, match=r"^(\./)?kernel\.mojo:27:\d+: error: .*root"):
        builders.load(added)
