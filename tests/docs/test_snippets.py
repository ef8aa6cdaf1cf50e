"""Runs the documentation's short pieces of Python, given the names that they take for granted."""

import pytest
import torch

from fib_apply.data import Definition, Trace
from tests.docs.pages import example
from tests.records import DEVICE, solution, store
from tests.tracing.calls import on_the_cpu_back_end

MATRIX = {"shape": ["M", "K"], "dtype": "float32"}
# Small, and bound to no op: only the name is the public definition's.
PRODUCT = Definition(
    name="gemm_n5120_k2048",
    op_type="gemm",
    axes={"M": {"type": "var"}, "K": {"type": "const", "value": 4}},
    inputs={"A": MATRIX, "B": MATRIX},
    outputs={"C": MATRIX},
    reference="def run(A, B):\n    return A * B\n",
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_example(page, holding, **names):
        exec(example(f"docs/{page}.md", holding), names)
        return names

    return run_example


@on_the_cpu_back_end
def test_the_cpu_back_end(run):
    rows = run("usage", "cpu_backend.install()")["x"].float()
    assert rows.square().mean(-1).tolist() == pytest.approx([1] * 4, rel=0.01)


def test_a_call_by_name(run):
    rows = run("apply", "def norm(")["y"].float()
    assert rows.square().mean(-1).tolist() == pytest.approx([1] * 3, rel=0.01)


def test_both_styles_of_apply(run):
    a, b, filled = torch.ones(2, 4, device=DEVICE), torch.ones(3, 4, device=DEVICE), []
    names = run("apply", "my_gemm_into", A=a, B=b, my_gemm_into=lambda *x: filled.append(x))
    assert names["C"].tolist() == [[4] * 3] * 2 and filled[0][2] is names["C"]


@pytest.mark.slow
def test_measuring_a_dataset_and_reading_it_again(run, tmp_path, capsys):
    dataset = store(
        tmp_path / "my_dataset", [solution("mine", PRODUCT.reference, PRODUCT)], [], PRODUCT
    )
    workload = {"uuid": "u", "axes": {"M": 64}, "inputs": {}}
    dataset.add_workload_traces([Trace(definition=PRODUCT.name, workload=workload)])
    run("benchmark", "run_all(", path=dataset.root)
    assert capsys.readouterr().out.startswith("mine ")
    assert run("dataset", "trace_set.problems")["best"].solution == "mine"
