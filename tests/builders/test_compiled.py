"""C++, CUDA and HIP solutions: building, the cache, and missing toolchains."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fib_apply
from fib_apply import builders
from fib_apply.builders import BuildError, native, toolchain
from fib_apply.data import Trace
from tests import bindings
from tests.conftest import CHECKOUT
from tests.dispatch.counting import counted
from tests.records import SCALE, measured, solution, store


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    builders.forget()
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def computes(solution):
    x = torch.randn(3, 4)
    return torch.equal(builders.build(solution, SCALE.model_dump())(x, 2.0)[0], x * 2)


@pytest.mark.parametrize(
    ("solution", "variable", "named"),
    [
        (bindings.FFI_CPP, "CXX", "absent"),
        (bindings.FFI_CUDA, "ROCM_HOME" if torch.version.hip else "CUDA_HOME", "cc was not found"),
        (bindings.FFI_HIP, "ROCM_HOME", "hipcc"),
    ],
    ids=["c++", "cuda", "hip"],
)
def test_a_missing_compiler_is_named_with_the_remedy(monkeypatch, solution, variable, named):
    monkeypatch.setenv(variable, "/absent")
    with pytest.raises(BuildError, match=f"the toolchain is missing: .*{named}.*set {variable}"):
        builders.load(solution)


def test_the_compilers_first_error_comes_first():
    broken = solution("broken", {"main.cpp": "\nint f() { return absent; }"}, language="cpp")
    with pytest.raises(BuildError, match=r"^main\.cpp:2:\d+: error: .*absent"):
        builders.load(broken)


def test_a_function_that_is_not_exported_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "José's cache"))  # which must not matter
    with pytest.raises(BuildError, match="no function named run: export it with TVM_FFI"):
        builders.load(solution("hidden", {"main.cpp": "void run() {}"}, language="cpp"))


def test_a_call_is_served_by_its_fallback_while_the_compiler_runs(
    dataset_path, tmp_path, monkeypatch
):
    gate, compiler = tmp_path / "gate", tmp_path / "g++"
    wait = f"while [ ! -e {gate} ]; do sleep 0.05; done"
    compiler.write_text(f'#!/bin/sh\n{wait}\nexec {shutil.which("g++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    store(dataset_path, [bindings.FFI_CPP], [measured(bindings.FFI_CPP, 3)])
    x, scale = torch.randn(3, 4), fib_apply.apply(SCALE.name)(torch.mul)
    with fib_apply.enable_apply(), counted() as counts:
        assert scale(x, 2.0).equal(x * 2) and not fib_apply.wait_for_builds(0.1)
        gate.touch()
        assert fib_apply.wait_for_builds(300) and scale(x, 2.0).equal(x * 2)
    assert counts == {"the solution is being built": 1, "hits": 1}


@pytest.mark.exhaustive
def test_torchs_own_headers_serve_a_solution_that_fills():
    assert computes(bindings.TORCH_USUAL)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["FFI_CPP", "TORCH_CPP"])
def test_processes_share_one_build_and_outlive_a_killed_builder(name, tmp_path, monkeypatch):
    log, compiler = tmp_path / "compiled", tmp_path / "bin" / "g++"
    compiler.parent.mkdir()
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) echo >> {log}; [ "$HANG" ] && exec sleep 600;; esac\n'
        f'exec {shutil.which("g++")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    program = f"from fib_apply.builders import load; import tests.bindings as b; load(b.{name})"

    def start(**variables):
        command, environment = [sys.executable, "-c", program], {**os.environ, **variables}
        return subprocess.Popen(command, cwd=CHECKOUT, env=environment, start_new_session=True)

    victim = start(HANG="1", MAX_JOBS="1")
    try:
        while not log.exists():
            assert victim.poll() is None
            time.sleep(0.1)
        victim.kill()  # its compiler lives on, as after a kill for lack of memory
        victim.wait()
        assert [each.wait(600) for each in [start(), start()]] == [0, 0]
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
    assert computes(getattr(bindings, name))
    assert log.read_text().count("\n") == 1 + 2  # the victim's, then each of two files once
    assert not list((tmp_path / "cache").rglob("build_*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solution", "platform", "variable", "target", "mark"),
    [
        (bindings.FFI_CUDA, "cuda", "TVM_FFI_CUDA_ARCH_LIST", "9.0", b"sm_90"),
        (bindings.FFI_HIP, "hip", "TVM_FFI_ROCM_ARCH_LIST", "gfx942", b"amdhsa--gfx942"),
    ],
    ids=["cuda", "hip"],
)
def test_device_code_compiles_without_a_gpu(
    monkeypatch, solution, platform, variable, target, mark
):
    try:
        toolchain.require(platform, by_torch=False)
    except BuildError as error:
        pytest.skip(str(error))
    monkeypatch.setenv(variable, target)
    assert mark in Path(native.library_of(solution)).read_bytes()


@pytest.mark.exhaustive
def test_a_frozen_solution_serves_its_first_call_without_a_compiler(python, dataset_path, tmp_path):
    trace = measured(bindings.FFI_CPP, 3)
    dataset = store(dataset_path, [bindings.FFI_CPP], [trace])
    dataset.add_workload_traces([Trace(definition=SCALE.name, workload=trace.workload)])
    frozen = python("-m", "fib_apply", "freeze", "--binaries", "--output", tmp_path / "frozen")
    assert "Built 1 binaries" in frozen.stdout and not [*tmp_path.rglob("*.so")]
    program = f"""
        import fib_apply, torch
        from tests.records import ones
        assert fib_apply.apply({SCALE.name!r})(torch.mul)(ones(3), 2.0).sum() == 24
        print(fib_apply.stats()["hits"])
        """
    variables = {"FIB_DATASET_PATH": tmp_path / "frozen", "FIB_ENABLE_APPLY": 1, "CXX": "/absent"}
    assert python(program, **variables, TRITON_CACHE_DIR=tmp_path / "triton").stdout == "1\n"
