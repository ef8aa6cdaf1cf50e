"""`import fib_apply` in a process of its own."""

import importlib.metadata
import re
from pathlib import Path

import pytest

import fib_apply

# A wrapper bears its function's name and module, so only its code tells them apart.
REPORT = """
from flashinfer import decode, norm
wrapper = decode.BatchDecodeWithPagedKVCacheWrapper
functions = [rmsnorm, flashinfer.rmsnorm, norm.fused_add_rmsnorm, wrapper.run]
print(*{"fib_apply" in Path(function.__code__.co_filename).parts for function in functions})
"""
FLASHINFER = "from pathlib import Path; import flashinfer; from flashinfer.norm import rmsnorm"


@pytest.mark.parametrize(
    "steps",
    [
        [FLASHINFER, "import fib_apply"],
        # Leaves two hooks waiting for flashinfer.
        ["import fib_apply; fib_apply.uninstall(); fib_apply.install()", FLASHINFER],
    ],
    ids=["flashinfer_first", "fib_apply_first"],
)
def test_either_order_patches_once(python, steps):
    result = python("\n".join([*steps, REPORT, "fib_apply.uninstall()", REPORT]))
    assert result.stdout.split() == ["True", "False"]
    assert "fib_apply:" not in result.stderr


def test_a_hook_that_fires_after_uninstall_does_nothing(python, tmp_path):
    (tmp_path / "flashinfer.py").touch()
    program = """
        import sys, fib_apply
        fib_apply.uninstall()
        sys.path.insert(0, sys.argv[1])
        import flashinfer
        print("fib_apply.patching.targets" in sys.modules)
        """
    result = python(program, tmp_path)
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.parametrize("toggle", ["0", "1"])
def test_the_import_is_light_and_touches_no_dataset(python, dataset_path, toggle):
    program = """
        import os, sys, threading
        touched, dataset = [], os.environ["FIB_DATASET_PATH"]
        sys.addaudithook(lambda event, args: dataset in str(args[:1]) and touched.append(event))
        import fib_apply
        heavy = {"torch", "triton", "pydantic", "flashinfer", "numpy", "orjson", "rich"}
        print(heavy & set(sys.modules), touched, threading.active_count(), fib_apply.stats())
        """
    result = python(program, FIB_ENABLE_APPLY=toggle, FIB_ENABLE_TRACING=toggle)
    assert result.stdout == "set() [] 1 {'hits': 0, 'misses': 0, 'declined': {}, 'adapters': {}}\n"
    assert not dataset_path.exists()


def test_a_failure_to_patch_does_not_fail_the_applications_import(python, tmp_path):
    (tmp_path / "flashinfer.py").write_text("version = 7")
    program = """
        import sys, fib_apply
        sys.path.insert(0, sys.argv[1])
        sys.modules["torch"] = None
        import flashinfer
        print(flashinfer.version)
        """
    result = python(program, tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.stdout == "7\n"
    assert line.startswith("fib_apply: flashinfer runs unmodified") and "torch" in line


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), ([], 2), (["exec"], 1)])
def test_the_command_and_the_module_are_the_same(python, arguments, status):
    project = (Path(fib_apply.__file__).parents[1] / "pyproject.toml").read_text()
    (target,) = re.findall(r'^fib-apply = "(.+)"$', project, re.MULTILINE)
    entry = importlib.metadata.EntryPoint("fib-apply", target, "console_scripts")
    script = f"import sys; from {entry.module} import {entry.attr} as main; sys.exit(main())"
    command, module = (
        python(*start, *arguments, check=False) for start in ([script], ["-m", "fib_apply"])
    )
    assert (command.stdout, command.stderr) == (module.stdout, module.stderr)
    assert command.returncode == module.returncode == status
    assert "fib-apply" in command.stdout + command.stderr
