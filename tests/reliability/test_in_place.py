"""A solution that fails after it has written never leaves an op done twice, or half done."""

import os
import textwrap

import pytest
import torch

import fib_apply
from fib_apply.cli import main
from fib_apply.errors import FailedInPlace
from tests.builders.solutions import solution
from tests.substitution import DEVICE, always, assert_declined, normal, substituting

SPOILS_THEN_FAILS = """
    calls = []

    def run(first, second, *others):
        first.add_(1), second.add_(1)
        calls.append(None)
        return 1 / 0 if len(calls) > {successes} else first
"""
SPOILS_THE_NEW_SLOT = """
    def run(key, value, requests, positions, k_cache, v_cache, indices, indptr):
        k_cache[1] = v_cache[1] = 9
        1 / 0
"""


def from_source(source, **spec):
    return always(solution("own", source, destination_passing_style=False, **spec))


def fused_norm(flashinfer):
    x, residual = normal(2, 3, 128)
    flashinfer.fused_add_rmsnorm(x, residual, normal(128))
    return x, residual


def rope(flashinfer):
    q, k = normal(2, 3, 2, 64)
    flashinfer.apply_rope_pos_ids_inplace(q, k, torch.tensor([5, 6, 7], device=DEVICE).int())
    return q, k


def append(flashinfer):
    (k, v), cache = normal(2, 1, 2, 64), normal(3, 2, 1, 2, 64)
    zero, one, indptr = (torch.tensor(x, device=DEVICE).int() for x in ([0], [1], [0, 1]))
    flashinfer.append_paged_kv_cache(k, v, zero, zero.clone(), cache, one, indptr, one.clone())
    return cache


@pytest.mark.parametrize(
    ("call", "source"),
    [
        (fused_norm, SPOILS_THEN_FAILS.format(successes=0)),  # while it is probed
        (fused_norm, SPOILS_THEN_FAILS.format(successes=1)),
        (rope, SPOILS_THEN_FAILS.format(successes=0)),
        (append, SPOILS_THE_NEW_SLOT),
    ],
    ids=["probed_norm", "norm", "rope", "append"],
)
def test_flashinfer_takes_over_from_a_solution_that_has_written(flashinfer, caplog, call, source):
    torch.manual_seed(0)
    expected = call(flashinfer)
    torch.manual_seed(0)
    with substituting(from_source(source)) as tally:
        torch.testing.assert_close(call(flashinfer), expected, rtol=0, atol=0)
    (message,) = caplog.messages
    assert "ZeroDivisionError" in message and tally.declined == {"the solution failed": 1}


def test_an_inference_tensor_is_not_written_outside_inference_mode(flashinfer, caplog):
    """torch would write it and then raise, and flashinfer would add the residual again."""

    def scenario():
        with torch.inference_mode():
            x, residual = normal(2, 3, 128)
        flashinfer.fused_add_rmsnorm(x, residual, normal(128))
        return x, residual

    choose = from_source("def run(x, residual, weight): return x + 1")
    assert_declined(scenario, "an inference tensor is used outside inference mode", choose)
    with substituting(choose) as tally, torch.inference_mode():
        scenario()
    assert tally.hits == 1 and not caplog.messages


IN_PLACE = """
    import os, torch

    def run(x, residual, weight):
        os.environ["HANDED"] = str(residual.data_ptr())
        residual += x
        if os.environ["FAIL"]:
            1 / 0
        return x.copy_(torch.rms_norm(residual.float(), weight.shape, weight.float(), 1e-6))
"""


@pytest.fixture
def add_and_norm(flashinfer, monkeypatch):
    """Checks one call. Returns whether the solution was handed the caller's own residual."""

    def call(fail="", width=128):
        monkeypatch.setenv("HANDED", "")
        monkeypatch.setenv("FAIL", fail)
        (x, residual), weight = normal(2, 3, width)[..., :128], normal(128)
        total = x + residual
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        exact = torch.rms_norm(total.double(), [128], weight.double(), 1e-6)
        torch.testing.assert_close((x.double(), residual), (exact, total), rtol=2**-6, atol=2**-6)
        return os.environ["HANDED"] == str(residual.data_ptr())

    return call


def test_one_that_declares_it_gets_the_callers_tensors_once_it_has_run(add_and_norm):
    with substituting(from_source(IN_PLACE, fib_apply_in_place=True)) as tally:
        assert [add_and_norm() for _ in range(6)] == [False] + [True] * 5
        assert [add_and_norm(width=256) for _ in range(2)] == [False, False]
    assert tally.hits == 8
    with substituting(from_source(IN_PLACE)):
        assert not any(add_and_norm() for _ in range(3))


@pytest.mark.parametrize("earlier", [1, 6], ids=["read in full", "repeated"])
def test_its_later_failure_is_raised_and_switches_it_off(add_and_norm, earlier):
    with substituting(from_source(IN_PLACE, fib_apply_in_place=True)):
        for _ in range(earlier):
            add_and_norm()
        with pytest.raises(FailedInPlace, match="ZeroDivisionError"):
            add_and_norm(fail="yes")
        assert not add_and_norm(fail="yes")


def test_the_original_takes_over_if_its_first_call_fails(add_and_norm):
    with substituting(from_source(IN_PLACE, fib_apply_in_place=True)) as tally:
        add_and_norm(fail="yes")
    assert tally.declined == {"the solution failed": 1}


@pytest.mark.slow
def test_run_holds_it_to_what_it_declares(tmp_path, dataset_path, flashinfer, capsys):
    forgets = IN_PLACE.replace("residual += x", "residual = residual + x")
    with fib_apply.enable_tracing():
        flashinfer.fused_add_rmsnorm(*normal(2, 1, 128), normal(128))
    for name, source in {"right": IN_PLACE, "forgets": forgets}.items():
        path = tmp_path / f"{name}.py"
        path.write_text(textwrap.dedent(source).replace('os.environ["FAIL"]', "False"))
        add = ["add", str(path), "--in-place", "--name", name, "--definition"]
        assert main([*add, "fused_add_rmsnorm_h128"]) == 0
    assert main([*add, "rmsnorm_h128"]) == 1 and "--in-place is for" in capsys.readouterr().err
    main(["run", "--solutions", "right", "forgets", "--num-trials", "1", "--iterations", "1"])
    (traces,) = fib_apply.TraceSet.from_path(dataset_path).traces.values()
    assert {(each.solution, each.is_successful()) for each in traces} == {
        ("right", True),
        ("forgets", False),
    }
    assert all("of residual differ" in x.evaluation.log for x in traces if x.solution == "forgets")
