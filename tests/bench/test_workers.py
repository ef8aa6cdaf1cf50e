"""However a run ends, nothing of it goes on running."""

import os
import signal
import subprocess
import sys

import pytest

from fib_apply.bench.scheduling.workers import child_environment, only_gpu
from fib_apply.data import TraceSet
from tests.bench import datasets

GEMM = datasets.gemm()
# At its second size it starts a child, as a build would, and spins without releasing the GIL.
STUCK = """
import subprocess
def run(x, w):
    if len(x) > 30:
        child = subprocess.Popen(["sleep", "600"])
        with open(os.environ["PIDS"] + ".new", "w") as file:
            print(os.getppid(), os.getpid(), child.pid, file=file)
        os.rename(file.name, os.environ["PIDS"])
        sum(range(1 << 62))
    return right(x, w)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl_c", "killed"]
)
def test_no_process_outlives_the_driver(dataset_path, tmp_path, ending, status):
    dataset, pids = TraceSet.from_path(dataset_path), tmp_path / "pids"
    datasets.add(dataset, GEMM, [1, 40], {"stuck": STUCK}, datasets.RIGHT_GEMM)
    driver = subprocess.Popen(
        [sys.executable, "-m", "fib_apply", "run", "--num-trials", "1"],
        env=child_environment(PIDS=str(pids)),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        datasets.wait_until(lambda: pids.exists() or driver.poll() is not None)
        os.killpg(driver.pid, ending)  # as a terminal does
        log = driver.communicate(timeout=120)[1]
    finally:
        driver.kill()
    assert driver.returncode == status and "Traceback" not in log
    datasets.wait_until(lambda: not any(map(datasets.running, pids.read_text().split())))
    # What was finished is kept, and the interruption is blamed on nobody.
    found = datasets.evaluations(TraceSet.from_path(dataset_path))
    assert datasets.statuses(found[f"{GEMM.name}.stuck"]) == ["PASSED"]


def test_the_supervisor_leaves_the_gpu_to_its_children(python):
    source = """
        import sys, torch

        asked = []
        for name in ("is_available", "device_count", "_lazy_init"):
            setattr(torch.cuda, name, lambda name=name: asked.append(name))
        import fib_apply.bench.scheduling.worker
        print(asked, {"flashinfer", "triton"} & set(sys.modules))
        """
    assert python(source).stdout.split() == ["[]", "set()"]


@pytest.mark.parametrize(
    ("rocm", "environment", "second"),
    [
        (False, {}, "1"),
        (False, {"CUDA_VISIBLE_DEVICES": "GPU-a1, GPU-b2", "HIP_VISIBLE_DEVICES": "7"}, "GPU-b2"),
        (True, {"ROCR_VISIBLE_DEVICES": "4,6"}, "1"),
        (True, {"CUDA_VISIBLE_DEVICES": "3,2"}, "2"),
        (True, {"HIP_VISIBLE_DEVICES": "5,0", "CUDA_VISIBLE_DEVICES": "3,2"}, "0"),
    ],
)
def test_a_worker_sees_one_of_the_gpus_that_the_user_shows(rocm, environment, second):
    hidden = {"HIP_VISIBLE_DEVICES": second} if rocm else {}
    assert only_gpu(1, rocm, environment) == {"CUDA_VISIBLE_DEVICES": second, **hidden}
