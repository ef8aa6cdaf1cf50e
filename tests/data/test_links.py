"""Every reader of a dataset follows links and skips hidden names."""

import json
import shutil

import pytest
import torch

from fib_apply.data import TraceSet, packing
from fib_apply.data.trace_set import counts_of
from fib_apply.evidence.reader import EvidenceReader
from tests.cli.commands import merge, output, run
from tests.data import samples
from tests.data.samples import contents


@pytest.fixture
def root(dataset_path):
    dataset = samples.dataset_in(dataset_path)
    sources = [{"path": "main.py", "content": "def run(x, indices, alpha): ..."}]
    dataset.add_solution(samples.solution(sources=sources))
    blob = dataset.add_workload_blob_tensor("gather", "w", {"indices": torch.arange(4)})
    spec = {"type": "safetensors", "path": blob, "tensor_key": "indices"}
    dataset.add_workload_traces([samples.workload_trace(inputs={"indices": spec})])
    dataset.add_traces([samples.result()])
    samples.write(dataset_path / "counts/lookup/gather.json", '{"w":{"calls":7}}')
    return dataset_path


def assert_read_as(root, expected):
    dataset = TraceSet.from_path(root)
    (workload,) = (trace.workload for trace in dataset.workloads["gather"])
    assert not dataset.problems and counts_of(dataset) == {("gather", "w"): {"calls": 7}}
    blob = dataset.get_workload_blob_tensor(workload.inputs["indices"].path)
    assert blob["indices"].tolist() == [0, 1, 2, 3]
    assert EvidenceReader.of(root).definition("gather") == samples.definition()
    summary = "1 definitions, 1 solutions, 1 workloads, 1 runnable, 1 traces; 0 errors, 0 warnings"
    assert summary in output("validate")
    copy = root.with_name("merged")
    assert merge(copy, root).status == 0 and contents(copy) == expected
    assert not [path for path in copy.rglob("*") if path.is_symlink()]


@pytest.mark.parametrize("linked", ["*/", "*/*", "*/**/*.*"], ids=["top", "inner", "files"])
def test_what_is_moved_away_and_linked_is_still_there(root, tmp_path, linked):
    expected = contents(root)
    for number, path in enumerate([*root.glob(linked)]):
        path.symlink_to(path.rename(tmp_path / f"elsewhere_{number}"))
    assert_read_as(root, expected)


def test_hidden_copies_are_skipped(root):
    expected = contents(root)
    for path in [*root.rglob("*.json*")]:
        stale = path.read_text().replace("alpha", "beta").replace(":7", ":9").replace('"w"', '"v"')
        samples.write(path.parent / ".ipynb_checkpoints" / path.name, stale)
        samples.write(path.with_name(f"._{path.name}"), "\0")
    assert_read_as(root, expected)


def test_a_second_way_to_a_file_does_not_repeat_it(root):
    expected = contents(root)
    (root / "traces/alias").symlink_to("lookup")
    (root / "definitions/latest.json").symlink_to("lookup/gather.json")
    assert_read_as(root, expected)


@pytest.mark.parametrize("link", ["traces/link", "counts/link", "evidence"])
@pytest.mark.parametrize(
    ("target", "cause"), [("nowhere", "does not exist"), (None, "is a loop of links")]
)
def test_a_broken_link_is_named_and_costs_only_itself(root, tmp_path, link, target, cause):
    expected, target = contents(root), target or (root / link).name
    (root / link).symlink_to(target)
    checked, merged = run("validate"), merge(tmp_path / "merged", root)
    assert checked.status == merged.status == 1 and contents(tmp_path / "merged") == expected
    for text in (checked.out, merged.err):
        assert f"{root / link}:1: " in text and f"a link to {target}, which {cause}" in text


@pytest.mark.parametrize("target", [".", "..", "../..", "/"])
def test_a_link_to_a_folder_above_it_is_not_followed(root, target):
    (root / "traces/lookup/up").symlink_to(target)
    dataset = TraceSet.from_path(root)
    (problem,) = dataset.problems
    assert "which contains it" in problem.cause and len(dataset.traces["gather"]) == 1


def test_a_merge_names_the_blobs_that_it_cannot_bring(root, tmp_path):
    shutil.rmtree(root / "blob")
    status, _, complaint = merge(tmp_path / "merged", root)
    assert status == 0 and "1 blobs are absent" in complaint
    (root / "blob").symlink_to("unmounted")
    status, _, complaint = merge(tmp_path / "merged", root)
    assert status == 1 and "a link to unmounted" in complaint


def test_a_solutions_sources_are_found_alike(tmp_path):
    for name in ("mine/main.py", "mine/.venv/other.py", "library/ops.py"):
        samples.write(tmp_path / name, json.dumps(name))
    (tmp_path / "mine/lib").symlink_to(tmp_path / "library")
    expected = [tmp_path / "mine/lib/ops.py", tmp_path / "mine/main.py"]
    assert [*packing.Offer([tmp_path / "mine"]).paths.values()] == expected
