"""The selftest outlives a kernel that faults or hangs on the device."""

import pytest

from tests.selftest.machine import Machine


@pytest.mark.slow
def test_a_fault_and_a_hang_cost_one_check_each(tmp_path):
    machine, options = Machine(tmp_path), ["--workers=1", "--timeout=12"]
    process = machine.selftest("assert", "spin", options=options, also=["kernels/merge #0 *(0)"])
    print(process.stdout)
    assert "FAILED (a selection): 1 passed, 2 failed" in process.stdout, process.stderr
    assert machine.result("spin")["detail"].startswith("no answer in 12 s")
    assert machine.result("assert")["status"] == "failed"
