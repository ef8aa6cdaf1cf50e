"""Reads a traced dataset without the package's own reader."""

import json

import safetensors.torch


def lines_of(folder):
    paths = folder.rglob("*.jsonl")
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def workloads(root):
    """By definition name, in the order of writing."""
    found = {}
    for trace in lines_of(root / "workloads"):
        found.setdefault(trace["definition"], []).append(trace["workload"])
    return found


def counts(root, name):
    """In the order of the workloads."""
    (path,) = root.glob(f"counts/*/{name}.json")
    return [json.loads(path.read_text())[each["uuid"]] for each in workloads(root)[name]]


def batch_sizes(root, name="rmsnorm_h128"):
    """Each workload's first axis, in the order of writing."""
    return [next(iter(each["axes"].values())) for each in workloads(root).get(name, [])]


def calls_by_size(root, name="rmsnorm_h128"):
    """No size may have been written twice, and none may have replays."""
    sizes, tallies = batch_sizes(root, name), counts(root, name)
    assert len(sizes) == len({*sizes}) and all([*each] == ["calls"] for each in tallies)
    return {size: each["calls"] for size, each in zip(sizes, tallies, strict=True)}


def page_table(root, workload):
    return {
        name: safetensors.torch.load_file(root / spec["path"])[spec["tensor_key"]].tolist()
        for name, spec in workload["inputs"].items()
        if spec["type"] == "safetensors"
    }
