"""torch's private names are in one module, and a program survives the loss of any of them."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch

from tests.conftest import CHECKOUT
from tests.records import marked, measured, store

HOME = "fib_apply/torch_internals.py"
# By the words of the warning.
NEEDS = {
    "all adapted calls": """
        _C._dynamo.guards.TensorGuards _C.DisableTorchFunction _C._storage_Use_Count
        Tensor._is_zerotensor Tensor._version UntypedStorage._cdata
        ops.aten.linear.default._schema""",
    "torch's linear": """
        _C.DispatchKey _C._dispatch_has_kernel_for_dispatch_key _C._len_torch_dispatch_stack
        ops.aten.linear.default._op_dk ops.aten.linear.default._op library.Library._destroy
        _C._dynamo.eval_frame._FrameAction _C._dynamo.eval_frame._FrameExecStrategy
        _C._dynamo.eval_frame.set_code_exec_strategy autograd.forward_ad._current_level""",
    "a dataset's own solutions": """
        _C._is_any_autocast_enabled _C._DisableAutocast _C._is_torch_function_mode_enabled
        overrides._get_current_function_mode""",
    "calls inside torch.compile": "_library.custom_ops.CustomOpDef",
}
GPU_NEEDS = {
    "all adapted calls": """
        _C._cuda_isCurrentStreamCapturing _C._cuda_getCurrentRawStream
        _C._dynamo.guards._empty_strided_cuda""",
    "kernels are built": "cuda._lazy_call",
    "captured calls": "_C._construct_storage_from_data_pointer",
    "benchmarks": "cuda._sleep",
}
LOST, GPU_LOST = (
    {name: words for words, names in needs.items() for name in names.split()}
    for needs in (NEEDS, GPU_NEEDS)
)
PROGRAM = Path(__file__).with_name("without_torch_names.py").read_text()


def private_names(source):
    """Paths from `torch` with a private part, and attributes known to be private to torch."""
    known = {name.rpartition(".")[2] for name in LOST | GPU_LOST}
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in known and node.attr[0] == "_" and not paths[0].startswith("self."):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            paths = [".".join(ast.unparse(each).strip("'") for each in node.args[:2])]
        # `torch._C` alone is the compiled module, which cannot be missing.
        private = r"(torch|Tensor)(\.\w+)*\.(_C\.(?!__)|_(?!_|C\b))"
        yield from (path for path in paths if re.match(private, path))


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DispatchKey",
        "torch.cuda._new()",
        "from torch._library.custom_ops import CustomOpDef",
        "from torch.overrides import _new",
        "getattr(torch._C, 'new', None)",
        "tensor._version",
    ],
)
def test_a_private_name_is_recognised(source):
    assert [*private_names(source)]


def test_no_other_module_uses_a_private_name():
    found = {
        (name, private)
        for folder in ("fib_apply", "adapters", "kernels")
        for path in (CHECKOUT / folder).rglob("*.py")
        if (name := path.relative_to(CHECKOUT).as_posix()) != HOME and "cpu_backend" not in name
        for private in private_names(path.read_bytes())
    }
    assert found == set()


def test_the_names_lost_here_are_all_that_the_module_looks_up():
    looked_up = re.findall(r'(?:_find|_for_gpu|_reader)\("(.+?)"', (CHECKOUT / HOME).read_text())
    assert sorted(looked_up) == sorted(LOST | GPU_LOST)


@pytest.fixture
def without(python, dataset_path):
    """By name: what a process that lacks it prints, and the lines that it logs."""
    if torch.cuda.is_available():
        pytest.skip("a forked child cannot use the GPU")
    store(dataset_path, [marked(0)], [measured(marked(0), 2)])

    def run(task, names):
        lines = python(PROGRAM, task, *names).stdout.splitlines()
        return dict(zip(names, map(json.loads, lines), strict=True))

    return run


def assert_one_line(logged, name, words):
    assert len(logged) == 1 and f"has no torch.{name}, so {words}" in logged[0], (name, logged)


@pytest.mark.exhaustive
def test_a_missing_name_switches_off_only_what_needs_it(without):
    outcomes = without("serve", ["", *LOST])
    assert outcomes.pop("") == [["apply", "linear", "rmsnorm"], []]
    for name, (substituted, logged) in outcomes.items():
        assert_one_line(logged, name, LOST[name])
        assert (
            substituted
            == {
                "all adapted calls": ["apply"],
                "torch's linear": ["apply", "rmsnorm"],
                "a dataset's own solutions": ["linear", "rmsnorm"],
                "calls inside torch.compile": ["apply", "linear", "rmsnorm"],
            }[LOST[name]]
        ), name


@pytest.mark.slow
def test_a_gpu_build_needs_its_own_names(without):
    outcomes = without("gpu_build", ["", *GPU_LOST])
    assert outcomes.pop("") == [True, []]
    for name, (patched, logged) in outcomes.items():
        assert_one_line(logged, name, GPU_LOST[name])
        assert patched == (GPU_LOST[name] != "all adapted calls"), name


@pytest.mark.slow
def test_doctor_names_what_is_missing(without):
    name = "_C._dynamo.guards.TensorGuards"
    (text, facts), _ = without("doctor", [name])[name]
    assert f"Torch lacks torch.{name}, so all adapted calls run unmodified\n" in text
    assert facts["torch_lacks"] == {f"torch.{name}": "all adapted calls run unmodified"}
    assert facts["adapters"]["rmsnorm"] == facts["adapters"]["linear"] == "unpatched"
    assert "another release of torch" in facts["next"]["why"]
