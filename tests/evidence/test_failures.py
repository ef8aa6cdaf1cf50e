"""A solution that failed a live check stays off in later processes."""

from pathlib import Path

import pytest
import torch

import fib_apply
from fib_apply import apply
from fib_apply.cli import main
from fib_apply.evidence import failures
from fib_apply.evidence import records as evidence
from fib_apply.ops.rmsnorm import RMSNorm
from tests.builders.solutions import NORM, returning, solution
from tests.data.samples import write
from tests.dispatch.counting import counted
from tests.tracing.calls import norms, on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
SOMETIMES = NORM.format(eps=1e-6).replace("* weight)", "* weight * (1 + (len(x) == 5)))")
DIFFERED = {"the result was not the original's": 1}
HIT, MISS = {"hits": 1}, {"misses": 1}


@pytest.fixture
def start(dataset):
    """What one call with so many rows counts as, in what is like a new process."""
    dataset.add(solution("sometimes", SOMETIMES))
    dataset.measure("sometimes", 2, 8)

    def call(rows):
        failures.failed_here.clear()
        with fib_apply.enable_apply(), counted() as counts:
            norms(rows)
        return counts

    return call


@pytest.mark.slow
def test_a_later_process_does_not_serve_it_and_says_why(start, python):
    assert (start(2), start(5)) == (HIT, DIFFERED)
    program = """
        import fib_apply
        from fib_apply import cpu_backend
        cpu_backend.install()
        from tests.tracing.calls import norms
        norms(2)
        print(fib_apply.stats()["hits"], fib_apply.stats()["misses"])
    """
    later = python(program, FIB_ENABLE_APPLY=1)
    assert later.stdout.split() == ["0", "1"]
    assert "sometimes stays off against rmsnorm of flashinfer" in later.stderr


@pytest.mark.parametrize("unwritable", ["dataset", "cache/fib_apply"])
def test_either_folder_is_enough(start, tmp_path, unwritable):
    write(tmp_path / unwritable / failures.FOLDER, "")  # which stops even root
    assert (start(5), start(2)) == (DIFFERED, MISS)


def test_the_next_best_takes_over(start, dataset):
    dataset.add(solution("right", NORM.format(eps=1e-6)))
    dataset.measure("right", 2, 8, device=1.5, host=1.5)
    assert (start(5), start(5)) == (DIFFERED, HIT)


def test_new_code_is_tried_again(start, dataset):
    assert start(5) == DIFFERED
    dataset.add(solution("sometimes", NORM.format(eps=1e-6)))
    dataset.measure("sometimes", 2, 8)
    assert start(5) == HIT


def test_so_is_another_version_of_the_baseline(start, dataset, monkeypatch):
    assert start(5) == DIFFERED
    monkeypatch.setattr("flashinfer.__version__", "99.0")
    dataset.measure("sometimes", 2, 8)
    assert start(2) == HIT


def test_explain_names_the_failure_and_the_files_that_hold_it(start, dataset, capsys):
    dataset.file.write_text(dataset.file.read_text().replace('"any"', '"rmsnorm_h128"'))
    start(5)
    failures.failed_here.clear()
    assert main(["explain", "rmsnorm_h128"]) == 0
    text = capsys.readouterr().out
    assert "not sometimes: failed a live check" in text and "its output differs by up to" in text
    for path in text.partition("To try it again, delete ")[2].splitlines()[0].split(" and "):
        Path(path).unlink()
    assert start(2) == HIT


def test_a_damaged_record_is_named(start, dataset_path, caplog):
    write(dataset_path / failures.FOLDER / "torn.json", "{")
    assert start(2) == HIT and "torn.json is not a record of a failed check" in caplog.text


def test_a_function_that_computes_something_else_keeps_its_own_maths(start, dataset):
    definition = fib_apply.Definition(**RMSNorm("bfloat16", 128, 1e-6).definition())
    fib_apply.TraceSet(dataset.root).add_definition(definition)
    dataset.add(returning("norm", "torch.nn.functional.rms_norm(x, (128,), weight, 1e-6)"))
    dataset.measure(
        "norm", 2, 8, device=9, host=9, definition=evidence.definition_digest(definition)
    )
    dataset.file.write_text(dataset.file.read_text().replace('"any"', '"rmsnorm_h128"'))
    x, weight, calls = torch.ones(2, 128).bfloat16(), torch.full((128,), 0.5).bfloat16(), []

    def norm_with(offset):
        @apply("rmsnorm_h128")
        def norm(x, weight):
            calls.append(offset)
            return torch.nn.functional.rms_norm(x, (128,), weight + offset, 1e-6)

        return norm

    for expected in ({"hits": 2, "misses": 1, **DIFFERED}, {"hits": 2, "misses": 2}):
        failures.failed_here.clear()
        plain, gemma = norm_with(0), norm_with(1)
        with fib_apply.enable_apply(), counted() as counts:
            results = [each(x, weight)[0, 0].item() for each in (plain, gemma, gemma, plain)]
        assert (results, counts, calls) == ([0.5, 1.5, 1.5, 0.5], expected, [0, 1, 1])
        calls.clear()
