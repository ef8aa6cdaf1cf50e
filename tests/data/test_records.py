"""Definitions, solutions and traces, one at a time."""

import json

import pytest
import torch

from fib_apply.data import (
    Definition,
    Solution,
    Trace,
    TraceSet,
    append_jsonl_file,
    load_json_file,
    load_jsonl_file,
    read_definitions,
    save_json_file,
    save_jsonl_file,
)
from fib_apply.data.files import dump
from tests.data.samples import (
    DEFINITION,
    SOLUTION,
    SPEC,
    TRACE,
    definition,
    result,
    solution,
    write,
)


def test_importing_needs_no_torch(python):
    python("import sys, fib_apply.data; assert not {'torch', 'safetensors'} & {*sys.modules}")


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
