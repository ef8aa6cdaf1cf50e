"""Datasets, on data made here."""

import gc
import json
import math
import os
import random

import pytest
import torch

from fib_apply.data import (
    SupportedLanguages,
    Trace,
    TraceSet,
    Workload,
    load_jsonl_file,
    read_definitions,
    read_solutions,
)
from fib_apply.data.files import dump
from tests.data.samples import (
    DEFINITION,
    EVALUATION,
    SOLUTION,
    SPEC,
    TRACE,
    WORKLOAD,
    dataset_in,
    definition,
    result,
    solution,
    workload_trace,
    write,
)


@pytest.fixture
def dataset(tmp_path):
    return dataset_in(tmp_path / "my données")


def test_an_input_without_a_type_is_known_by_its_keys(tmp_path):
    inputs = {"a": {}, "b": {"value": 1}, "c": {"path": "p", "tensor_key": "k"}}
    line = json.dumps({"definition": "gather", "workload": WORKLOAD | {"inputs": inputs}})
    write(tmp_path / "workloads" / "a.jsonl", line)
    (trace,) = TraceSet.from_path(tmp_path).workloads["gather"]
    kinds = [spec.type for spec in trace.workload.inputs.values()]
    assert kinds == ["random", "scalar", "safetensors"]


def test_numbers_that_were_not_finite(tmp_path):
    evaluation = EVALUATION | {
        "log": None,
        "environment": {"hardware": "cpu", "libs": {"cuda": 12.8}},
        "correctness": {"max_relative_error": None, "max_absolute_error": "Infinity"},
        "performance": {"latency_ms": None, "speedup_factor": math.inf},
    }
    path = write(tmp_path / "a.jsonl", json.dumps(TRACE | {"evaluation": evaluation}))
    written = json.loads(dump(load_jsonl_file(Trace, path)[0]))["evaluation"]
    assert list(written["correctness"].values()) == ["NaN", "Infinity", None]
    assert set(written["performance"].values()) == {0}
    assert written["environment"]["libs"] == {"cuda": "12.8"}


def test_a_bad_record_costs_only_itself(dataset):
    line = json.dumps(TRACE)
    traces = write(
        dataset.traces_path / "a.jsonl", f"{line}\n\n{line[:40]}\n[]\n{'[' * 9999}\n{line}"
    )
    write(dataset.definitions_path / "_foreign.json", "{}")
    write(dataset.solutions_path / "a.json", json.dumps(SOLUTION))
    write(dataset.solutions_path / "b.json", json.dumps(SOLUTION | {"author": "bob"}))
    os.mkfifo(dataset.solutions_path / "pipe.json")

    loaded = TraceSet.from_path(dataset.root)
    assert (len(loaded.definitions), len(loaded.traces["gather"])) == (1, 2)
    assert [each.author for each in read_solutions(dataset.root)] == ["ada"]
    assert [(problem.file.name, problem.line) for problem in loaded.problems] == [
        ("_foreign.json", 1),
        ("pipe.json", 1),
        ("b.json", 1),
        ("a.jsonl", 3),
        ("a.jsonl", 4),
        ("a.jsonl", 5),
    ]
    assert str(loaded.problems[3]).startswith(f"{traces}:3: Invalid JSON")
    assert gc.isenabled()


def test_any_damaged_field_is_read_or_reported(tmp_path):
    generator = random.Random(0)

    def damaged(fields):
        key = generator.choice(list(fields))
        if isinstance(fields[key], dict) and fields[key] and generator.random() < 0.7:
            return fields | {key: damaged(fields[key])}
        if generator.random() < 0.2:
            return {name: value for name, value in fields.items() if name != key}
        junk = [None, "", "x", "\ud800", -1, 10**400, math.nan, True, [], [{}], {}, {"type": []}]
        return fields | {key: generator.choice(junk)}

    lines = [json.dumps(damaged(damaged(TRACE))) for _ in range(2000)]
    write(tmp_path / "traces" / "a.jsonl", "\n".join(lines))
    for number in range(150):
        for folder, fields in (("definitions", DEFINITION), ("solutions", SOLUTION)):
            text = json.dumps(damaged(fields | {"name": f"n{number}"}))
            write(tmp_path / folder / f"{number}.json", text)

    loaded = TraceSet.from_path(tmp_path)
    groups = [*loaded.solutions.values(), *loaded.workloads.values(), *loaded.traces.values()]
    skipped = sum(not problem.loaded for problem in loaded.problems)
    assert len(loaded.definitions) + sum(map(len, groups)) + skipped == 2300


def test_a_misfiled_line_is_read_by_content_and_never_written(dataset):
    write(dataset.traces_path / "a.jsonl", dump(workload_trace()).decode())
    loaded = TraceSet.from_path(dataset.root)
    assert (loaded.workloads, loaded.traces) == ({"gather": [workload_trace()]}, {})
    assert loaded.problems[0].loaded
    with pytest.raises(ValueError, match="does not belong"):
        dataset.add_workload_traces([workload_trace(), result()])
    assert dataset.workloads == {}


def test_light_readers_create_nothing(tmp_path):
    assert (read_definitions(tmp_path / "no"), read_solutions(tmp_path / "no")) == ({}, [])
    assert os.listdir(tmp_path) == []


def test_additions_reach_their_folders(dataset):
    dataset.add_solution(solution())
    dataset.add_workload_traces([workload_trace()])
    dataset.add_traces([result(1)])
    dataset.add_evidence([result(2)])
    assert TraceSet.from_path(dataset.root) == dataset
    assert {str(path.relative_to(dataset.root)) for path in dataset.root.rglob("*.json*")} == {
        "definitions/lookup/gather.json",
        "solutions/ada/lookup/gather/fast.json",
        "workloads/lookup/gather.jsonl",
        "traces/lookup/gather.jsonl",
        "evidence/lookup/gather.jsonl",
    }
    assert list(dataset.to_dict()) == ["definitions", "solutions", "workload", "traces"]


def test_a_definition_is_never_overwritten(tmp_path):
    first, second = TraceSet.from_path(tmp_path), TraceSet.from_path(tmp_path)
    torn = write(tmp_path / "definitions" / "lookup" / "gather.json", "{")
    assert first.add_definition(definition())
    assert not second.add_definition(definition(op_type="elsewhere"))
    assert second.definitions == read_definitions(tmp_path) == {"gather": definition()}
    assert torn.read_text() == "{"


def test_a_solution_is_replaced_only_on_request(dataset):
    unaware = TraceSet.from_path(dataset.root)
    dataset.add_solution(solution())
    dataset.add_solution(solution())
    changed = solution(author="bob", spec=SPEC | {"language": "triton"})
    for each in (dataset, unaware):
        with pytest.raises(ValueError, match="Another solution"):
            each.add_solution(changed)
    dataset.add_solution(changed, replace=True)
    assert dataset.solutions["gather"] == read_solutions(dataset.root) == [changed]


def test_queries_in_memory():
    dataset = TraceSet(definitions={"gather": definition()})
    slow, fast = result(1), result(2, performance={"latency_ms": 3.0, "speedup_factor": 5.0})
    rough = result(correctness={"max_absolute_error": 1}, performance={"speedup_factor": 9})
    failed = result(status="INCORRECT_NUMERICAL", performance=None)
    dataset.add_traces([slow, fast, rough, failed])
    assert dataset.filter_traces("gather") == [slow, fast]
    assert dataset.get_best_trace("gather") is fast
    assert dataset.get_best_trace("gather", {"rows": 1}) is slow
    assert dataset.get_best_trace("gather", max_abs_error=1) is rough
    assert dataset.get_best_trace("absent") is None
    assert list(dataset.summary().values()) == [4, 3, 1, 1.0, 3.0, 2.0]


def test_backups_do_not_overwrite_each_other(dataset):
    for _ in range(2):
        dataset.add_traces([result()])
        dataset.add_evidence([result()])
        dataset.backup_traces()
    assert TraceSet.from_path(dataset.root).traces == {}
    assert len(list(dataset.root.glob("*_bak_*/lookup/gather.jsonl"))) == 4


def test_blobs_round_trip(dataset):
    matrix = torch.arange(6).reshape(2, 3)
    path = dataset.add_workload_blob_tensor("gather", "w", {"a": matrix, "b": matrix.T})
    assert path == "blob/workloads/lookup/gather/gather_w.safetensors"
    assert torch.equal(dataset.get_workload_blob_tensor(f"./{path}")["b"], matrix.T)
    with pytest.raises(ValueError, match="already exists"):
        dataset.add_workload_blob_tensor("gather", "w", {"a": matrix})
    dataset.add_workload_blob_tensor("gather", "w", {"a": matrix}, replace=True)
    assert [*dataset.get_workload_blob_tensor(path)] == ["a"]


def test_why_a_workload_is_not_runnable(dataset, tmp_path):
    def why(path, key="indices"):
        inputs = {"indices": {"type": "safetensors", "path": str(path), "tensor_key": key}}
        return dataset.why_not_runnable("gather", Workload(**WORKLOAD | {"inputs": inputs}))

    path = dataset.add_workload_blob_tensor("gather", "w", {"indices": torch.arange(4)})
    write(dataset.root / "lfs", "version https://git-lfs.github.com/spec/v1\n")
    write(dataset.root / "torn", "torn")
    assert why(path) is None
    assert "lacks other" in why(path, "other")
    assert "absent" in why("nowhere")
    assert "Git LFS" in why("lfs")
    assert "cannot be read" in why("torn")
    assert "indices is random" in dataset.why_not_runnable("gather", Workload(**WORKLOAD))
    assert "rows" in dataset.why_not_runnable("gather", Workload(**WORKLOAD | {"axes": {}}))
    assert "absent" in dataset.why_not_runnable("other", Workload(**WORKLOAD))

    outside = (dataset.root / path).rename(tmp_path / "outside")
    (dataset.root / "link").symlink_to(outside)
    (dataset.root / "private").symlink_to(write(tmp_path / "key", "not a blob"))
    assert why("link") is None
    for escape in ("../outside", str(outside), "private"):
        assert "outside the dataset" in why(escape)
        with pytest.raises(ValueError, match="outside the dataset"):
            dataset.get_workload_blob_tensor(escape)


def test_flashinfer_bench_loads_what_is_written(dataset):
    peer = pytest.importorskip("flashinfer_bench.data")
    scalars = {"a": 1, "b": 1.0, "c": True, "d": -math.inf}
    inputs = {name: {"type": "scalar", "value": value} for name, value in scalars.items()}
    errors = {"max_relative_error": math.nan, "max_absolute_error": math.inf}
    dataset.add_definition(definition(name="../odd", op_type="..", fib_apply={"a": 1}))
    dataset.add_solution(solution(spec=SPEC | {"language": "hip"}))
    dataset.add_workload_traces([workload_trace(inputs=inputs, fib_apply={"calls": 3})])
    dataset.add_traces([result(correctness=errors, performance={"speedup_factor": math.inf})])
    dataset.add_evidence([result()])

    theirs, ours = peer.TraceSet.from_path(dataset.root), TraceSet.from_path(dataset.root)
    assert set(theirs.definitions) == {"gather", "../odd"}
    assert (len(theirs.traces["gather"]), len(ours.traces["gather"])) == (1, 2)
    assert math.isnan(theirs.traces["gather"][0].evaluation.correctness.max_relative_error)
    assert theirs.get_solution("fast").spec.language == "cuda"
    assert ours.get_solution("fast").spec.language is SupportedLanguages.HIP
    for each in (theirs, ours):
        read = each.workloads["gather"][0].workload.inputs
        assert repr({name: spec.value for name, spec in read.items()}) == repr(scalars)
