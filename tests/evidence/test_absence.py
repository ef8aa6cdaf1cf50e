"""A call without evidence is logged with its cause."""

import pytest

import fib_apply
from fib_apply import settings
from fib_apply.apply import ApplyRuntime
from tests.records import SCALE, marked, measured, ones, store
from tests.tracing.calls import norms, on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


@pytest.fixture
def logged(flashinfer, caplog):
    def call(*widths):
        caplog.clear()
        with fib_apply.enable_apply():
            for width in widths or [128]:
                norms(2, width=width)
        return "\n".join(caplog.messages)

    return call


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gpu": "gfx942-304cu-192gib"}, "another GPU (gfx942-304cu-192gib, not cpu-4cu-0gib)"),
        ({"libs": {"flashinfer": "0.1.2"}}, "other versions (flashinfer was 0.1.2, is {version})"),
        ({"digest": "0"}, "solution a has changed since it was measured"),
        ({"form": ["rmsnorm", ["out"], "cuda"]}, "other forms of the call"),
        ({"op": {"kind": "other"}}, "it has not been measured"),
    ],
)
def test_each_cause_is_named(logged, dataset, flashinfer, changes, cause):
    dataset.measure("a", 2, **changes)
    (line,) = logged().splitlines()
    assert cause.format(version=flashinfer.__version__) in line
    assert line.endswith(f"fib-apply run --local {dataset.root}")


@pytest.mark.parametrize(("made", "cause"), [(False, "does not exist"), (True, "is an empty")])
def test_a_dataset_that_is_not_mounted(logged, dataset_path, made, cause):
    if made:
        dataset_path.mkdir()
    (line,) = logged(128, 256).splitlines()
    assert f"the dataset {dataset_path} {cause}" in line and "mount" in line


def test_it_is_named_even_if_the_shipped_evidence_serves(logged, shipped, dataset_path):
    shipped.measure("fib_apply.rmsnorm", 64)
    assert f"{dataset_path} does not exist, so only the shipped evidence counts" in logged()


def test_the_default_dataset_need_not_exist(logged, shipped, monkeypatch, tmp_path):
    monkeypatch.delenv(settings.DATASET_PATH)
    monkeypatch.setenv("HOME", str(tmp_path))
    shipped.measure("fib_apply.rmsnorm", 2, libs={"triton": "2.1.0"})
    assert "the shipped evidence is for other versions (triton was 2.1, is " in logged()


def test_an_op_that_was_never_measured_does_not_hide_an_upgrade(logged, dataset):
    dataset.measure("a", 2, libs={"torch": "1.13.1"})
    unmeasured, upgraded = logged(256, 512, 128).splitlines()
    assert "has not been measured" in unmeasured and "torch was 1.13, is " in upgraded


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("facts", "cause"),
    [({"gpu": "other"}, "another GPU (other, not"), ({"libs": {"torch": "1.13"}}, "was 1.13")],
)
def test_a_call_by_name(dataset_path, caplog, facts, cause, loaded):
    dataset = store(dataset_path, [marked(1)], [measured(marked(1), 2, **facts)])
    with ApplyRuntime(dataset if loaded else dataset_path):
        fib_apply.apply(SCALE.name, (ones(2), 2.0), fallback=lambda x, factor: x * factor)
    assert cause in caplog.text
