"""The whole command, on a copy of the package that has a faulty kernel and no tests."""

import json
import shutil
import sys

import pytest
import torch

from fib_apply import settings
from fib_apply.data import TraceSet
from tests import shipping
from tests.cli.commands import refusal
from tests.conftest import CHECKOUT
from tests.selftest.machine import Machine

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the CPU's tasks")
SECRETS = ("Ada King", "aking", "our model")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    also = ["adapters/silu_and_mul", "shapes/merge_state "]
    return machine, machine.selftest("none", "crash", "raise", "wrong", also=also)


@pytest.mark.slow
def test_each_fault_costs_one_check(finished):
    machine, process = finished
    assert process.returncode == 1 and "FAILED (a selection): 3 passed, 3 failed" in process.stdout
    assert "vllm not installed" in process.stdout
    assert len(process.stdout.splitlines()) <= 24
    assert machine.result("none")["status"] == "passed"
    assert machine.result("wrong")["detail"].startswith("INCORRECT_NUMERICAL")
    assert machine.result("crash")["detail"].startswith("the worker died of signal SIGSEGV")
    assert 'File "fib_apply/kernels/layers/faulty.py", line' in machine.result("crash")["detail"]


@pytest.mark.slow
def test_the_archive_holds_no_path_or_name(finished):
    machine, _ = finished
    journal = (machine.archive.parent / "results.jsonl").read_text()
    everything = json.dumps(machine.members())
    for secret in (*SECRETS, str(machine.home.parent), sys.prefix):
        assert secret in journal or secret == sys.prefix
        assert secret not in everything


@pytest.mark.slow
def test_the_archive_merges_as_shipped_evidence(finished, tmp_path, monkeypatch):
    name, before = "merge_state_h32_d128", TraceSet.from_path(settings.SHIPPED_DATASET)
    shipped = shutil.copytree(settings.SHIPPED_DATASET, tmp_path / "shipped")
    monkeypatch.setattr(settings, "SHIPPED_DATASET", shipped)
    monkeypatch.setattr(shipping, "FINGERPRINTS", tmp_path / "fingerprints.json")
    monkeypatch.setattr(sys, "argv", ["", str(finished[0].archive)])
    shipping.main()
    shipping.main()
    after = TraceSet.from_path(shipped)
    added = after.traces[name].pop()
    assert (after.traces, after.problems) == (before.traces, [])
    assert added.is_successful() and added.evaluation.fib_apply["gpu"] == "cpu-4cu-0gib"


@pytest.mark.exhaustive
def test_a_hang_among_neighbours_is_repeated_alone(tmp_path):
    machine = Machine(tmp_path)
    process = machine.selftest("hang", "none", options=["--workers=2", "--timeout=15"])
    assert "to be repeated alone" in process.stderr and "1 passed, 1 failed" in process.stdout
    assert machine.result("hang")["detail"].startswith("no answer in 15 s")
    assert machine.result("hang")["alone"]


@pytest.mark.exhaustive
def test_it_resumes_and_gives_up_on_what_ends_it_twice(tmp_path):
    machine = Machine(tmp_path)
    first, second, third = (machine.selftest("none", "kill") for _ in range(3))
    assert [each.returncode for each in (first, second, third)] == [-9, -9, 1]
    assert ["#0" in each.stderr for each in (first, second, third)] == [True, False, False]
    assert "twice" in machine.result("kill")["detail"]
    (machine.home / "mended").touch()
    again = machine.selftest("none", "kill", options=["--workers=1", "--retry"])
    assert again.returncode == 0 and "#0" not in again.stderr


@pytest.mark.exhaustive
def test_a_stopped_run_has_a_verdict_and_blames_nobody(tmp_path):
    machine = Machine(tmp_path)
    for _ in range(3):
        process = machine.selftest("none", "interrupt")
        assert process.returncode == 1
        assert "INCOMPLETE (a selection): 1 passed, 1 left" in machine.members()["verdict.txt"]
    facts = machine.archive.with_name("machine.json")
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"triton": "3.0.0"}))
    assert "triton was 3.0.0" in machine.selftest("none").stderr


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--workers=0", "--workers must"),
        ("--timeout=nan", "--timeout must"),
        ("--output= ", "--output is empty"),
        (f"--output={CHECKOUT / 'docs'}", "neither empty nor"),
    ],
)
def test_bad_options_are_refused(option, complaint):
    assert complaint in refusal("selftest", option)
