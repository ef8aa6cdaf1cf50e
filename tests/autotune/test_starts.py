"""FIB_AUTOTUNE in real processes, with real workers."""

import collections
import json
import os
import subprocess
import sys

import pytest

from tests.conftest import CHECKOUT
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
# Interpreted kernels win only without a margin.
SWITCHES = {"FIB_ENABLE_APPLY": "1", "FIB_AUTOTUNE": "1", "FIB_MIN_SPEEDUP": "0"}
APPLICATION = """
import json, os, sys, torch, flashinfer, fib_apply
if several := "RANK" in os.environ:
    ranks = {"rank": int(os.environ["RANK"]), "world_size": 2}
    torch.distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", **ranks)
served = []
for rows in (4, 1):
    for layer in range(4):
        for width in map(int, sys.argv[1:]):
            x, before = torch.ones(rows, width, dtype=torch.bfloat16), fib_apply.stats()["hits"]
            assert torch.allclose(flashinfer.rmsnorm(x * 3, x[0].clone()), x)
            served.append(fib_apply.stats()["hits"] - before)
        if several:
            torch.distributed.barrier()
print(json.dumps(served))
"""


def launch(*widths, **variables):
    command = [sys.executable, "-m", "fib_apply", "exec", "--cpu", "--", sys.executable, "-c"]
    environment = os.environ | SWITCHES | {"PYTHONPATH": str(CHECKOUT)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, APPLICATION, *map(str, widths)], env=environment, **pipes)


def finished(process):
    """Which calls were substituted, and what was logged. No worker still holds its pipes."""
    printed, logged = process.communicate(timeout=600)
    assert process.returncode == 0, logged
    return json.loads(printed), logged


def records(root):
    """How many there are of each definition and size."""
    lines = (x for path in root.glob("evidence/*/*.jsonl") for x in path.read_text().splitlines())
    traces = map(json.loads, lines)
    return collections.Counter((x["definition"], *x["workload"]["axes"].values()) for x in traces)


@pytest.mark.slow
def test_one_start_is_enough(dataset_path):
    served, logged = finished(launch(64))
    assert served == [0, 0, 0, 1] + [1] * 4 and "1/1 rmsnorm_h64" in logged
    assert records(dataset_path) == {("rmsnorm_h64", rows): 1 for rows in (1, 2, 4)}
    assert finished(launch(64)) == ([1] * 8, "")


@pytest.mark.exhaustive
def test_ranks_share_the_work_and_choose_alike(dataset_path, tmp_path):
    widths, meeting = range(32, 32 * 7, 32), str(tmp_path / "meeting")
    ranks = [launch(*widths, RANK=str(rank), MEETING=meeting) for rank in range(2)]
    (first, first_log), (second, second_log) = map(finished, ranks)
    assert first == second == [0] * 3 * 6 + [1] * 5 * 6
    assert [*records(dataset_path).values()] == [1] * 3 * 6
    shares = [each.count("/6 rmsnorm") for each in (first_log, second_log)]
    assert sum(shares) == 6 and all(shares)


@pytest.mark.exhaustive
def test_a_kill_keeps_what_was_measured(dataset_path):
    process = launch(32, 64, 96, 128)
    assert any("2/4" in line for line in process.stderr)
    process.kill()
    process.communicate(timeout=60)
    kept = {name for name, _ in records(dataset_path)}
    served, logged = finished(launch(32, 64, 96, 128))
    assert all(served[1:]) and kept and not any(name in logged for name in kept)


@pytest.mark.exhaustive
def test_the_application_goes_on_when_time_is_up():
    process = launch(*range(32, 32 * 100, 32), FIB_AUTOTUNE_SECONDS="15")
    served, logged = finished(process)
    assert "out of time" in logged and "lost" not in logged and not all(served[-99:])
