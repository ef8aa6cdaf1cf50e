"""`fib-apply doctor`."""

import json
import re
import sys

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import adapters
from fib_apply.data import Trace
from fib_apply.evidence.records import toolchain_versions
from tests.cli.commands import output, run
from tests.conftest import CHECKOUT
from tests.evidence.measured import Dataset
from tests.records import SCALE, imported, marked, measured, store
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = pytest.mark.usefixtures("nothing_shipped")


def facts():
    return json.loads(output("doctor", "--json"))


def check(*arguments):
    status, out, err = run("doctor", "--check", *arguments)
    (line,) = (out + err).splitlines()
    return status, line


def test_the_next_command_follows_the_loop(dataset_path, monkeypatch):
    def command():
        return facts()["next"]["command"]

    assert command().startswith("FIB_ENABLE_TRACING=1 fib-apply exec")
    assert not dataset_path.exists()
    trace = measured(marked(1), 2, gpu="other")
    dataset = store(dataset_path, [marked(1)], [trace, imported(measured(marked(1), 2))])
    dataset.add_workload_traces([Trace(definition=SCALE.name, workload=trace.workload)])
    assert command() == "fib-apply run --resume"
    dataset.add_traces([measured(marked(1), 2, 0.5)])
    assert command() == "fib-apply explain"
    dataset.add_traces([measured(marked(1), 4, 2)])
    evidence = facts()["evidence"]
    assert command().startswith("FIB_ENABLE_APPLY=1 fib-apply exec")
    assert evidence["dataset"] == {"current": 2, "imported": 1, "stale: another GPU": 1}
    assert evidence["winning"] == [SCALE.name]
    monkeypatch.setenv("FIB_EXCLUDE", "adds_1")
    assert command() == "fib-apply explain"


def test_the_check_fails_with_its_cause_until_something_would_be_substituted(
    dataset_path, monkeypatch
):
    def cause():
        status, line = check()
        assert status == 1 and line.startswith("Not ready")
        return line

    assert f"{dataset_path} does not exist" in cause()
    dataset_path.mkdir()
    assert "is an empty folder" in cause()
    dataset = store(dataset_path, [marked(1)])
    assert "nothing has been measured" in cause()
    dataset.add_traces([measured(marked(1), 2, gpu="other")])
    assert "another GPU (other, not " in cause()
    libs = toolchain_versions() | {"torch": "1.13.1"}
    dataset.add_traces([measured(marked(1), 2, libs=libs)])
    assert f"torch was 1.13, is {torch.__version__[:3]}" in cause()
    dataset.add_traces([measured(marked(1), 2, 0.5)])
    assert "loses on GPU time" in cause()
    dataset.add_traces([measured(marked(1), 4, 2)])
    status, line = check()
    assert status == 0 and line.startswith("Ready")
    monkeypatch.setenv("FIB_EXCLUDE", "adds_1")
    assert "matches FIB_EXCLUDE" in cause()


@on_the_cpu_back_end
def test_the_check_counts_the_shipped_evidence_unless_it_is_given_a_dataset(flashinfer, tmp_path):
    Dataset(tmp_path / "shipped").measure("fib_apply.rmsnorm", 2)
    assert check()[0] == 0
    status, line = check("--local", tmp_path / "unmounted")
    assert status == 1 and "is not a dataset" in line


@on_the_cpu_back_end
def test_a_winner_whose_call_is_not_adapted_does_not_pass_the_check(
    dataset_path, stock, monkeypatch
):
    dataset = Dataset(dataset_path)
    dataset.measure("norm", 2)
    assert check()[0] == 1
    op = {"kind": "gemm", "dtype": "bfloat16", "n": 64, "k": 64, "bias": False}
    dataset.measure("product", 2, op=op, form=["linear", [], "torch"])
    assert check()[0] == 1
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    assert check()[0] == 0


@on_the_cpu_back_end
def test_a_host_that_is_adapted_on_import_passes_the_check(dataset_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "tests" / "servers" / "stand_ins")
    name = next(name for name, each in adapters().items() if each.host.lazy)
    Dataset(dataset_path).measure("winner", 2, form=[name, [], ""])
    assert check()[0] == 0


def test_a_copy_of_a_shipped_result_counts_once(dataset_path, nothing_shipped):
    traces = [measured(marked(1), rows) for rows in (2, 4, 8)]
    store(nothing_shipped, [marked(1)], traces)
    store(dataset_path, [marked(1)], traces[:2])
    evidence = facts()["evidence"]
    assert (evidence["dataset"], evidence["shipped"]) == ({"current": 2}, {"current": 1})


def test_the_version_is_the_one_that_doctor_names():
    printed = output("--version")
    assert printed == f"fib-apply {facts()['versions']['fib-apply']}\n"
    assert re.fullmatch(r"fib-apply \d+\.\d+\.\d+\S*\n", printed)


def test_the_text_names_versions_another_dataset_and_its_faults(flashinfer, tmp_path):
    root = store(tmp_path / "my data", [marked(1)]).root
    (root / "definitions" / "torn.json").write_text("{")
    text = output("doctor", "--local", root)
    assert f"flashinfer {flashinfer.__version__}, " in text and f"torch {torch.__version__}" in text
    assert f"{root}: 1 definitions; 0 workloads; 1 solutions" in text
    assert "faulty records: 1" in text
    assert f"FIB_DATASET_PATH='{root}' FIB_ENABLE_TRACING=1" in text


def test_missing_and_unfit_functions_are_told_from_adapted_ones(flashinfer, stock):
    stock.delattr(sys.modules["flashinfer.norm"], "gemma_rmsnorm")
    stock.setattr(sys.modules["flashinfer.norm"], "fused_add_rmsnorm", lambda other: None)
    fib_apply.install()
    states = facts()["adapters"]
    names = ("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm")
    assert [states[name] for name in names] == ["adapted", "missing", "unpatched"]


def test_torchs_linear_is_off_until_it_is_allowed(monkeypatch):
    assert "torch's linear, which FIB_PATCH_TORCH=1 adapts" in output("doctor")
    monkeypatch.setenv("FIB_PATCH_TORCH", "1")
    assert facts()["adapters"]["linear"] == "adapted"


@pytest.mark.slow
def test_without_triton_and_with_a_broken_flashinfer(python, tmp_path, nothing_shipped):
    Dataset(nothing_shipped).measure("fib_apply.rmsnorm", 2)
    (tmp_path / "flashinfer.py").write_text("print('loading'); raise OSError('no driver')")
    source = """
        import pathlib, sys
        sys.path.insert(0, sys.argv[1])
        sys.modules["triton"] = None
        from fib_apply import settings
        from fib_apply.cli import main
        settings.SHIPPED_DATASET = pathlib.Path(sys.argv[2])
        sys.exit(main(["doctor", "--json"]) or main(["report", "visualize"]))
    """
    printed = python(source, tmp_path, nothing_shipped).stdout
    assert "Wrote report.html" in printed
    found, _ = json.JSONDecoder().raw_decode(printed)
    assert found["unusable"] == {
        "triton": "not installed",
        "flashinfer": "cannot be imported (OSError: no driver)",
    }
    assert set(found["adapters"].values()) == {"missing", "off"}
    assert not {"triton", "flashinfer"} & found["versions"].keys()
    assert all(freshness.startswith("stale") for freshness in found["evidence"]["shipped"])
    assert found["evidence"]["shipped"] and "must be installed" in found["next"]["why"]
