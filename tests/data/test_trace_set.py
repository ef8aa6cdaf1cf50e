"""Records and datasets, on data made here."""

import gc
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fib_apply.data import (
    Definition,
    Solution,
    SupportedLanguages,
    Trace,
    TraceSet,
    Workload,
    append_jsonl_file,
    load_json_file,
    load_jsonl_file,
    read_definitions,
    read_solutions,
    save_json_file,
    save_jsonl_file,
)
from fib_apply.data.files import dump

DEFINITION = {
    "name": "gather",
    "op_type": "lookup",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 8}},
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "bfloat16"},
        "indices": {"shape": ["rows"], "dtype": "int32"},
        "alpha": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": "raise SystemExit\ndef run(x, indices, alpha):\n    return x[indices] * alpha\n",
}
SPEC = {"language": "python", "target_hardware": ["cpu"], "entry_point": "main.py::run"}
SOLUTION = {
    "name": "fast",
    "definition": "gather",
    "author": "ada",
    "spec": SPEC,
    "sources": [{"path": "main.py", "content": "raise SystemExit"}],
}
WORKLOAD = {"uuid": "w", "axes": {"rows": 4}, "inputs": {"x": {"type": "random"}}}
EVALUATION = {
    "status": "PASSED",
    "environment": {"hardware": "cpu"},
    "timestamp": "2026-01-01T00:00:00",
    "correctness": {},
    "performance": {"latency_ms": 1.0, "speedup_factor": 2.0},
}
TRACE = {"definition": "gather", "workload": WORKLOAD, "solution": "fast", "evaluation": EVALUATION}


def definition(**changes):
    return Definition(**DEFINITION | changes)


def solution(**changes):
    return Solution(**SOLUTION | changes)


def workload_trace(**changes):
    return Trace(definition="gather", workload=WORKLOAD | changes)


def result(rows=4, **changes):
    workload = WORKLOAD | {"axes": {"rows": rows}}
    return Trace(**TRACE | {"workload": workload, "evaluation": EVALUATION | changes})


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


@pytest.fixture
def dataset(tmp_path):
    dataset = TraceSet.from_path(tmp_path / "my données")
    dataset.add_definition(definition())
    return dataset


def test_importing_needs_no_torch():
    check = "import sys, fib_apply.data; sys.exit(bool({'torch', 'safetensors'} & {*sys.modules}))"
    assert (
        subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[2]).returncode == 0
    )


def test_shapes_and_axes():
    gather = definition()
    assert gather.get_input_shapes({"rows": 3}) == [[3, 8], [3], None]
    assert gather.get_output_shapes({"rows": 3}) == [[3, 8]]
    assert gather.var_axes_bindings == {"rows": ("x", 0)}
    assert gather.torch_input_dtypes == [torch.bfloat16, torch.int32, torch.float32]
    assert gather.get_axes_values_from_inputs([torch.ones(3, 8), torch.ones(3), 0.5]) == {"rows": 3}
    for shapes in ([(3, 8), (4,), None], [(3,), (3,), None], []):
        with pytest.raises(ValueError):
            gather.get_axes_values(shapes)


def test_keywords_become_positional():
    assert definition().merge_kwargs_to_args((1,), {"alpha": 3, "indices": 2}) == (1, 2, 3)
    with pytest.raises(TypeError, match="multiple values"):
        definition().merge_kwargs_to_args((1,), {"x": 1})


@pytest.mark.parametrize(
    "flaw",
    [
        {"reference": "def other(): pass"},
        {"reference": "def run(:"},
        {"constraints": ["rows =="]},
        {"axes": {"rows": {"type": "var"}}},
        {"outputs": {"x": {"shape": [], "dtype": "bool"}}},
        {"outputs": {"y": {"shape": [], "dtype": "uint8"}}},
    ],
)
def test_a_flawed_definition_is_read_but_never_made_or_written(tmp_path, flaw):
    with pytest.raises(ValueError):
        definition(**flaw)
    write(tmp_path / "from" / "definitions" / "a.json", json.dumps(DEFINITION | flaw))
    source = TraceSet.from_path(tmp_path / "from")
    assert [problem.loaded for problem in source.problems] == [True]
    with pytest.raises(ValueError, match="not written"):
        TraceSet(tmp_path / "to").add_definition(source.definitions["gather"])
    assert read_definitions(tmp_path / "to") == {}


def test_the_digest_follows_behaviour_only():
    assert solution(name="b", author="b", description="b").digest == solution().digest
    specs = [
        {},
        {"language": "cuda"},
        {"language": "hip"},
        {"entry_point": "main.py::other"},
        {"binding": "torch"},
        {"destination_passing_style": False},
        {"dependencies": ["a", "b"]},
        {"dependencies": ["ab"]},
    ]
    variants = [solution(spec=SPEC | spec) for spec in specs]
    variants.append(solution(sources=[{"path": "main.py", "content": "pass"}]))
    assert len({each.digest for each in variants}) == len(set(variants)) == len(variants)


@pytest.mark.parametrize("path", ["../a.py", "/a.py", "b/../../a.py", ".", "a\0", "./main.py"])
def test_bad_source_paths_are_refused(path):
    with pytest.raises(ValueError):
        solution(sources=[*SOLUTION["sources"], {"path": path, "content": "pass"}])


@pytest.mark.parametrize("changes", [{"performance": None}, {"status": "TIMEOUT"}])
def test_blocks_must_match_the_status(changes):
    with pytest.raises(ValueError, match="include"):
        result(**changes)


def test_unknown_keys_and_order_survive(tmp_path):
    def marked(value, is_record=True):
        if isinstance(value, list):
            return [marked(item) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {k: marked(v, k not in ("axes", "inputs", "outputs")) for k, v in value.items()}
        return fields | {"zeta": {"b": None, "a": 1}} if is_record else fields

    for kind, fields in ((Definition, DEFINITION), (Solution, SOLUTION), (Trace, TRACE)):
        text = json.dumps(marked(fields), separators=(",", ":"))
        written = dump(load_json_file(kind, write(tmp_path / "a.json", text))).decode()
        assert written.count('"zeta":{"b":null,"a":1}') == text.count("zeta") > 2
    assert list(json.loads(dump(definition()))["inputs"]) == ["x", "indices", "alpha"]


def test_additions_are_written_only_when_set():
    assert b"fib_apply" not in dump(definition()) + dump(result())
    assert json.loads(dump(result(fib_apply={"a": None})))["evaluation"]["fib_apply"] == {"a": None}


def test_single_files_round_trip(tmp_path):
    save_json_file(definition(), tmp_path / "a" / "b.json")
    save_jsonl_file([result(1)], tmp_path / "c.jsonl")
    append_jsonl_file([result(2)], tmp_path / "c.jsonl")
    assert load_json_file(Definition, tmp_path / "a" / "b.json") == definition()
    assert load_jsonl_file(Trace, tmp_path / "c.jsonl") == [result(1), result(2)]


def test_bom_crlf_and_capitals_read_like_a_clean_file(tmp_path):
    capitalised = SOLUTION | {"spec": SPEC | {"language": "Python"}}
    for name, text in {
        "definitions/a.json": json.dumps(DEFINITION, indent=1),
        "solutions/a.json": json.dumps(capitalised, indent=1),
        "traces/a.jsonl": f"{json.dumps(TRACE)}\n\n{json.dumps(TRACE)}",
    }.items():
        write(tmp_path / name, "\ufeff" + text.replace("\n", "\r\n"))
    groups = [{"gather": each} for each in (definition(), [solution()], [result(), result()])]
    assert TraceSet.from_path(tmp_path) == TraceSet(tmp_path, groups[0], groups[1], {}, groups[2])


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
    write(dataset.definitions_path / ".foreign.json", "{}")
    write(dataset.solutions_path / "a.json", json.dumps(SOLUTION))
    write(dataset.solutions_path / "b.json", json.dumps(SOLUTION | {"author": "bob"}))
    os.mkfifo(dataset.solutions_path / "pipe.json")

    loaded = TraceSet.from_path(dataset.root)
    assert (len(loaded.definitions), len(loaded.traces["gather"])) == (1, 2)
    assert [each.author for each in read_solutions(dataset.root)] == ["ada"]
    assert [(problem.file.name, problem.line) for problem in loaded.problems] == [
        (".foreign.json", 1),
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
    for escape in ("../outside", str(outside), "link"):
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
