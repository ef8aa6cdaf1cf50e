"""What is far larger or deeper than real data is refused by name, in little memory."""

import json
import os
import resource
from pathlib import Path

import pytest

import fib_apply
from fib_apply.bench import BenchmarkConfig
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.data import Problem, TraceSet, files
from tests.cli.commands import merge, run
from tests.data import samples
from tests.data.samples import DEFINITION, TRACE, WORKLOAD, write
from tests.dispatch.counting import counted
from tests.evidence.measured import Dataset
from tests.reliability.processes import in_child
from tests.tracing.calls import norms, on_the_cpu_back_end
from tests.tracing.written import workloads

pytestmark = on_the_cpu_back_end
MIB, TIB = 1 << 20, 1 << 40


def in_little_memory(function):
    def capped():
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 256 * MIB,) * 2)
        return function()

    return in_child(capped)


def grown(path, size, text=""):
    """With a hole, which takes no room on the disk."""
    os.truncate(write(path, text), size)
    return path


@pytest.fixture
def dataset(dataset_path):
    return samples.dataset_in(dataset_path)


def test_a_huge_file_costs_only_itself(dataset, tmp_path):
    for name in ("definitions/a.json", "solutions/b.json", "traces/c.jsonl", "counts/d.json"):
        grown(dataset.root / name, TIB)
    blob = {"type": "safetensors", "path": "blob/e", "tensor_key": "indices"}
    grown(dataset.root / blob["path"], TIB)
    dataset.add_workload_traces([samples.workload_trace(inputs={"indices": blob})])
    checked = in_little_memory(lambda: run("validate")).out
    merged = in_little_memory(lambda: merge(tmp_path / "merged", dataset.root)).err
    assert [text.count("the limit for such a file") for text in (checked, merged)] == [4, 5]
    assert len(TraceSet.from_path(tmp_path / "merged").workloads["gather"]) == 1


def test_a_huge_line_costs_only_itself(dataset):
    path = grown(dataset.traces_path / "a.jsonl", 400 * MIB, json.dumps(TRACE) + "\n")
    with path.open("a") as file:
        file.write(f"\n{json.dumps(TRACE)}\n[]")
    found = in_little_memory(lambda: TraceSet.from_path(dataset.root).problems)
    assert found[0] == Problem(path, 2, "the limit for a record is 16 MiB")
    assert [each.line for each in found] == [2, 4]


@pytest.mark.parametrize("depth", [190, 210, 900, 1_000_000])
def test_nesting_is_read_and_written_up_to_the_limit_and_refused_past_it(dataset, depth):
    for name, fields in (("traces/a.jsonl", TRACE), ("definitions/a.json", DEFINITION)):
        text = json.dumps(fields | {"name": "deep", "extra": "HERE"})
        write(dataset.root / name, text.replace('"HERE"', "[" * depth + "]" * depth))
    loaded = TraceSet.from_path(dataset.root)
    if depth < 200:
        assert b"[" * depth in files.dump(loaded.traces["gather"][0]) and not loaded.problems
    else:
        assert ["recursion limit" in each.cause for each in loaded.problems] == [True, True]


def test_a_deeply_nested_config_is_an_ordinary_error(tmp_path):
    with pytest.raises(ValueError, match="recursion"):
        BenchmarkConfig.from_yaml(write(tmp_path / "config.yaml", "- " * 2000))


@pytest.mark.parametrize(
    "changes",
    [
        {"axes": {"rows": 10**12}},
        {"axes": {"rows": 10**30}},
        {"fib_apply": {"lengths": [[0, 10**12]]}},
        {"fib_apply": {"lengths": [[10**12, 1]]}},
        {"fib_apply": {"lengths": [[1, 1]], "queries": [[1, 10**12]]}},
    ],
)
def test_a_huge_tensor_is_named_and_reaches_no_worker(dataset, changes):
    dataset.add_workload_traces(
        [samples.workload_trace(), samples.workload_trace(uuid="huge", **changes)]
    )
    selection = JobFilter(dataset, [], [])
    assert [each.uuid for each, _ in selection.bundles[0].workloads] == [WORKLOAD["uuid"]]
    assert "huge" in selection.notes[0] and "past the limit" in selection.notes[0]
    assert "past the limit" in run("validate").out


def test_nothing_is_written_that_could_not_be_read(dataset):
    with pytest.raises(ValueError, match="16 MiB"):
        dataset.add_solution(samples.solution(description="x" * 16 * MIB))
    full = grown(dataset.traces_path / "lookup" / "gather.jsonl", 1024 * MIB - 9)
    with pytest.raises(OSError, match="1024 MiB"):
        dataset.add_traces([samples.result()])
    assert full.stat().st_size == 1024 * MIB - 9 and not dataset.solutions_path.exists()


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("solutions/other.json", "hits"),
        ("evidence/other.jsonl", "misses"),  # it may hold a failure
        ("workloads/rmsnorm/rmsnorm_h128.jsonl", "hits"),
        ("counts/rmsnorm/rmsnorm_h128.json", "hits"),
    ],
)
@pytest.mark.usefixtures("flashinfer", "unchecked")
def test_a_server_is_not_held_up_by_a_huge_file(dataset_path, caplog, name, outcome):
    def application():
        with fib_apply.enable_apply(), fib_apply.enable_tracing(), counted() as calls:
            norms(2)
        return calls, [each for each in caplog.messages if "no evidence" not in each]

    Dataset(dataset_path).measure("winner", 2, 8)
    grown(dataset_path / name, TIB)
    calls, messages = in_little_memory(application)
    assert calls == {outcome: 1} and (dataset_path / name).stat().st_size == TIB
    assert ["the limit" in each for each in messages] == [True] * ("solutions" not in name)
    assert "workloads" in name or workloads(dataset_path)
