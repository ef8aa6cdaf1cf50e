"""The data that comes with the package."""

import shutil

import pytest

from fib_apply import ops, settings
from fib_apply.data import Definition, TraceSet
from fib_apply.kernels.launch.catalog import kernels


@pytest.fixture(scope="module")
def shipped():
    return TraceSet.from_path(settings.SHIPPED_DATASET)


def test_it_is_whole_and_small(shipped):
    assert not shipped.problems
    assert set(shipped.definitions) == set(shipped.workloads) >= set(shipped.traces)
    files = [path for path in shipped.root.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".jsonl"}
    assert sum(path.stat().st_size for path in files) < 3_000_000


def test_its_definitions_are_those_that_tracing_writes(shipped):
    for definition in shipped.definitions.values():
        stored = definition.fib_apply["op"]
        written = ops.from_constants(stored).definition() | {"fib_apply": {"op": stored}}
        assert definition == Definition.model_validate(written)


def test_its_evidence_is_of_the_kernels_as_they_are(shipped):
    """After editing a kernel, measure again: docs/architecture.md says how."""
    for traces in shipped.traces.values():
        for trace in traces:
            kernel, evidence = kernels()[trace.solution], trace.evaluation.fib_apply
            assert evidence["digest"] == kernel.digest
            assert evidence["config"] in kernel.space(evidence["gpu"].split("-")[0])
            assert trace.evaluation.status == "PASSED"


def test_flashinfer_bench_loads_it(shipped, tmp_path):
    theirs = pytest.importorskip("flashinfer_bench.data")
    loaded = theirs.TraceSet.from_path(str(shutil.copytree(shipped.root, tmp_path / "copy")))
    for name, workloads in shipped.workloads.items():
        assert len(loaded.workloads[name]) == len(workloads)
