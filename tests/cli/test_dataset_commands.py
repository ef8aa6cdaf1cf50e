"""`show` and `validate`."""

import json
import re

import torch

from fib_apply import builders
from fib_apply.data import (
    Definition,
    RandomInput,
    TraceSet,
    load_json_file,
    packing,
    read_definitions,
)
from fib_apply.report.starter import starter
from tests import bindings
from tests.cli.commands import output, run
from tests.data.samples import write
from tests.records import SCALE, marked, measured, solution, store


def test_a_shipped_definitions_starter_is_a_correct_solution(tmp_path):
    text = output("show", "rmsnorm_h4096")
    assert "#   hidden_states: bfloat16[batch_size, hidden_size]" in text
    (tmp_path / "mine.py").write_text(text)
    added = output("add", tmp_path / "mine.py", "--definition", "rmsnorm_h4096")
    assert "--solutions rmsnorm_h4096_mine" in added
    entry = builders.load(TraceSet.from_path().get_solution("rmsnorm_h4096_mine"))
    x, weight = torch.randn(2, 4096), torch.randn(4096)
    torch.testing.assert_close(entry(x, weight), torch.rms_norm(x, [4096], weight, 1e-5))


def test_show_lists_the_datasets_definitions_and_the_shipped_ones(dataset_path):
    store(dataset_path)
    assert {"scale_w4", "rmsnorm_h4096"} <= set(output("show").splitlines())


def test_every_public_starter_takes_its_inputs_in_order(corpus):
    odd = [*corpus.glob("odd/def_*.json"), *corpus.glob("odd/fi_*.json")]
    public = read_definitions(corpus / "public").values()
    for definition in [*public, *(load_json_file(Definition, path) for path in odd)]:
        (source,) = solution("starter", starter(definition)).sources
        parameters = [each.arg for each in packing.functions_of(source)["run"].args.args]
        assert parameters == list(definition.inputs), definition.name


def test_the_public_dataset_is_valid_and_its_absent_blobs_are_named(corpus):
    text = output("validate", "--local", corpus / "public")
    assert "156 definitions, 0 solutions, 680 workloads, 458 runnable, 294 traces" in text
    assert "warning: not runnable: blob" in text


def test_validate_names_each_fault_and_executes_nothing(dataset_path, tmp_path):
    witness = tmp_path / "executed"
    trap = f"open({str(witness)!r}, 'w')\n"
    definition = SCALE.model_copy(update={"reference": trap + SCALE.reference})
    store(dataset_path, [marked(1), solution("unfit", trap + "def run(): ...")], [], definition)
    workload = {"definition": SCALE.name, "workload": {"uuid": "u", "axes": {}, "inputs": {}}}
    lines = write(dataset_path / "workloads/w.jsonl", f"{json.dumps(workload)}\n{{torn\n")
    status, text, _ = run("validate")
    assert "unfit.json:1: error: run takes ()" in text
    assert f"{lines}:1: warning: not runnable: Missing value for axis 'rows'" in text
    assert f"{lines}:2: error: Invalid JSON" in text
    assert status == 1 and text.endswith("2 errors, 1 warnings\n")
    assert output("show", SCALE.name) and output("report", "best")
    assert not witness.exists()


def test_keywords_may_be_in_any_letter_case(dataset_path):
    trace = measured(bindings.FFI_CUDA, 2)
    trace.workload.inputs = {"x": RandomInput()}
    store(dataset_path, [bindings.FFI_CUDA], [trace])
    clean = TraceSet.from_path().to_dict()
    for path in dataset_path.rglob("*.json*"):
        keywords = '"(var|const|float32|cuda|tvm-ffi|random|PASSED)"(?!:)'
        path.write_text(re.sub(keywords, lambda found: found[0].title(), path.read_text()))
    output("validate")
    assert TraceSet.from_path().to_dict() == clean
