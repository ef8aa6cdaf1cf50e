"""Runs the selftest from a copy of the package that has a faulty kernel and no tests."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

from tests.conftest import CHECKOUT

FAULTS = ["none", "crash", "hang", "raise", "wrong", "kill", "interrupt", "assert", "spin"]
FAULTY = """
import ctypes, dataclasses, os, pathlib, signal, time, torch
from fib_apply.kernels.layers import rmsnorm
from fib_apply.ops.rmsnorm import RMSNorm

OPS, OPERANDS, supports, launches = (RMSNorm,), "faulty", rmsnorm.supports, rmsnorm.launches

def from_inputs(op, config, gpu, inputs):
    fault = %r[config["fault"]]
    print("in", os.getcwd(), "as", os.environ["USER"])
    if fault == "crash":
        ctypes.string_at(0)
    if fault == "hang":
        time.sleep(1000)
    if fault == "assert":
        inputs["weight"][torch.tensor([1 << 30], device="cuda")]
    if fault == "spin":
        torch.cuda._sleep(10**11)
    if fault == "raise":
        open(os.path.join(os.environ["FIB_DATASET_PATH"], "absent"))
    if fault in ("kill", "interrupt") and not os.path.exists("mended"):
        driver = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]
        os.kill(int(driver), signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        time.sleep(1000)
    op = dataclasses.replace(op, eps=1.0) if fault == "wrong" else op
    return rmsnorm.from_inputs(op, config, gpu, inputs)
"""


class Machine:
    def __init__(self, folder):
        self.home = folder / "Ada King"
        package = self.home / "code" / "fib_apply"
        shutil.copytree(CHECKOUT / "fib_apply", package)
        (package / "kernels/layers/faulty.py").write_text(FAULTY % FAULTS)
        space = [{"num_warps": 1, "fault": n} for n in range(len(FAULTS))]
        (package / "kernels/layers/faulty.json").write_text(json.dumps({"portable": space}))
        self.archive = self.home / "fib-apply-selftest" / "selftest.zip"

    def selftest(self, *faults, options=("--workers=1",), also=()):
        only = [*(f"faulty #{FAULTS.index(each)} *(0)" for each in faults), *also]
        others = [x for x in os.getenv("PYTHONPATH", "").split(os.pathsep) if x != str(CHECKOUT)]
        path = os.pathsep.join([str(self.home / "code"), *filter(None, others)])
        variables = {"PYTHONPATH": path, "HOME": self.home, "USER": "aking"}
        variables["FIB_DATASET_PATH"] = "/srv/our model"
        return subprocess.run(
            [sys.executable, "-m", "fib_apply", "selftest", *options, "--only", *only],
            cwd=self.home,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=600,
        )

    def members(self):
        with zipfile.ZipFile(self.archive) as archive:
            return {name: archive.read(name).decode() for name in archive.namelist()}

    def result(self, fault):
        results = map(json.loads, self.members()["results.jsonl"].splitlines())
        return next(x for x in results if f"faulty #{FAULTS.index(fault)} " in x["name"])
