"""Reads a traced dataset without the package's own reader."""

import json
import time

import safetensors.torch

from fib_apply.data import files


def workloads(root):
    """By definition name, in the order of writing."""
    found = {}
    for path in root.glob("workloads/*/*.jsonl"):
        for trace in map(json.loads, path.read_text().splitlines()):
            found.setdefault(trace["definition"], []).append(trace["workload"])
    return found


def counts(root, name):
    """In the order of the workloads."""
    (path,) = root.glob(f"counts/*/{name}.json")
    return [json.loads(path.read_text())[each["uuid"]] for each in workloads(root)[name]]


def page_table(root, workload):
    return {
        name: safetensors.torch.load_file(root / spec["path"])[spec["tensor_key"]].tolist()
        for name, spec in workload["inputs"].items()
        if spec["type"] == "safetensors"
    }


def wait_for_workloads(root):
    """Until the writer has put one on disk, and let go of the dataset."""
    for _ in range(6000):
        if any(root.glob("workloads/*/*.jsonl")):
            with files.locked(root):
                return
        time.sleep(0.02)
    raise AssertionError(f"nothing was written to {root}")
