"""flashinfer calls with apply on. The solutions give odd results, which show who served a call."""

import shlex

import pytest
import torch

import fib_apply
from fib_apply.dispatch import site
from fib_apply.kernels.launch.catalog import kernels
from tests.builders.solutions import returning, solution
from tests.dispatch.counting import counted
from tests.evidence.measured import DECODE
from tests.ops import exact
from tests.tracing import written
from tests.tracing.calls import Decoder, norm_inputs, on_the_cpu_back_end

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("unchecked")]
NEGATING_DECODE = "def run(q, k, v, indptr, indices, last, scale): return -q, q[..., 0].float()"


@pytest.fixture
def negating(dataset):
    """Wins from 2 to 8 rows."""
    dataset.add(returning("negating", "-x"))
    dataset.measure("negating", 2, 8)


def test_stats_counts_hits_misses_and_each_reason(flashinfer, negating, caplog):
    x, weight = norm_inputs(9)
    stock = flashinfer.rmsnorm(x, weight)
    with fib_apply.enable_apply(), counted() as calls, counted("rmsnorm") as plain:
        for rows in (2, 5, 5):
            assert flashinfer.rmsnorm(x[:rows], weight).equal(-x[:rows])
        assert flashinfer.rmsnorm(x, weight).equal(stock)
        for _ in range(2):
            assert flashinfer.rmsnorm(x[:0], weight).equal(stock[:0])
        assert not caplog.messages
        flashinfer.fused_add_rmsnorm(x.clone(), x.clone(), weight)
    assert plain == {"hits": 3, "misses": 1, "input is empty": 2}
    assert calls == plain | {"misses": 2}


def test_calls_are_untouched_and_uncounted_while_apply_is_off(flashinfer, negating):
    x, weight = norm_inputs()
    with counted() as calls:
        before = flashinfer.rmsnorm(x, weight)
        fib_apply.enable_apply()
        during = flashinfer.rmsnorm(x, weight)
        fib_apply.disable_apply()
        after = flashinfer.rmsnorm(x, weight)
    assert during.equal(-x) and after.equal(before) and not after.equal(during)
    assert calls == {"hits": 1}


def test_the_innermost_dataset_chooses(flashinfer, negating, tmp_path):
    x, weight = norm_inputs()
    with fib_apply.enable_apply():
        with fib_apply.enable_apply(tmp_path / "empty"):
            assert not flashinfer.rmsnorm(x, weight).equal(-x)
        assert flashinfer.rmsnorm(x, weight).equal(-x)


def test_without_evidence_one_line_gives_the_command(flashinfer, tmp_path, caplog):
    root = tmp_path / "my data"
    with fib_apply.enable_apply(root), counted() as calls:
        for width in (64, 128):
            flashinfer.rmsnorm(*norm_inputs(width=width))
        Decoder().step(5)
    (message,) = caplog.messages
    assert shlex.split(message.rpartition(": ")[2]) == ["fib-apply", "run", "--local", str(root)]
    assert "\n" not in message and calls == {"misses": 3} and not root.exists()


@pytest.mark.parametrize(("margin", "outcome"), [("", "misses"), ("0.6", "misses"), ("0", "hits")])
def test_fib_min_speedup(flashinfer, dataset, monkeypatch, margin, outcome):
    dataset.measure("slow", 2, device=0.5, host=0.5)
    monkeypatch.setenv("FIB_MIN_SPEEDUP", margin)
    with fib_apply.enable_apply(), counted() as calls:
        flashinfer.rmsnorm(*norm_inputs())
    assert calls == {outcome: 1}


def test_a_shipped_kernel_serves_while_its_calls_are_traced(flashinfer, dataset):
    (config,) = kernels()["fib_apply.rmsnorm"].space("cpu")
    dataset.measure("fib_apply.rmsnorm", 1, 4, config=config)
    with fib_apply.enable_apply(), fib_apply.enable_tracing(), counted() as calls:
        for rows in (3, 3, 3, 5):
            x, weight = norm_inputs(rows)
            exact.assert_rounded(flashinfer.rmsnorm(x, weight), exact.rmsnorm(x, weight, 1e-6))
    assert calls == {"hits": 3, "misses": 1}
    assert written.counts(dataset.root, "rmsnorm_h128") == [{"calls": 3}, {"calls": 1}]


def test_decode_follows_the_length_of_each_plan(flashinfer, dataset):
    dataset.add(solution("negating", NEGATING_DECODE))
    dataset.measure("negating", (2, 16), (2, 32), **DECODE)
    decoder, served = Decoder(), []
    with fib_apply.enable_apply():
        for lengths in [(4, 4), (15, 16), (2, 60), (90, 100), (16, 16)]:
            decoder.plan(*lengths)
            served.append(decoder.run().equal(-decoder.q))
    assert served == [False, True, True, False, True]


@pytest.mark.parametrize(
    ("failing", "cause"),
    [
        (returning("bad", "1 / 0"), "ZeroDivisionError"),
        (returning("bad", "x[:1]"), "WrongShape"),
        (returning("bad", "x.float()"), "WrongDtype"),
        (solution("bad", "import an_absent_package"), "an_absent_package"),
    ],
    ids=["raises", "shape", "dtype", "does_not_build"],
)
def test_a_failing_solution_is_switched_off(flashinfer, dataset, caplog, failing, cause):
    dataset.add(failing)
    dataset.measure("bad", 2, 8)
    inputs = [norm_inputs(rows) for rows in (2, 2, 3)]
    with fib_apply.enable_apply(), counted() as calls:
        results = [flashinfer.rmsnorm(*inputs[0])]
        fib_apply.wait_for_builds()  # a thread imports it
        results += [flashinfer.rmsnorm(*each) for each in inputs[1:]]
    for result, each in zip(results, inputs, strict=True):
        assert result.equal(flashinfer.rmsnorm(*each))
    (message,) = caplog.messages
    assert "solution bad" in message and cause in message
    assert sum(calls.values()) == 3 and "hits" not in calls


@pytest.mark.parametrize("source", ["def run(x, weight): 1 / 0", "1 / 0"], ids=["run", "build"])
def test_the_next_best_takes_over_from_a_failing_solution(flashinfer, dataset, negating, source):
    dataset.add(solution("bad", source))
    dataset.measure("bad", 2, 8, device=9, host=9)
    x, weight = norm_inputs()
    with fib_apply.enable_apply():
        flashinfer.rmsnorm(x, weight)
        assert flashinfer.rmsnorm(x, weight).equal(-x)


def test_a_failure_does_not_add_the_residual_twice(flashinfer, dataset):
    dataset.add(solution("bad", "def run(x, residual, weight): return x[0]"))
    op = {"kind": "fused_add_rmsnorm", "dtype": "bfloat16", "hidden_size": 128, "eps": 1e-6}
    dataset.measure("bad", 2, op=op, form=["fused_add_rmsnorm", [], "cuda"])
    (x, weight), (residual, _) = norm_inputs(), norm_inputs()
    total, expected = x + residual, exact.rmsnorm(x, weight, 1e-6, residual)
    with fib_apply.enable_apply(), counted() as calls:
        flashinfer.fused_add_rmsnorm(x, residual, weight)
    assert calls == {"the solution failed": 1} and residual.equal(total)
    exact.assert_rounded(x, expected)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x, weight: (x, None),
        lambda x, weight: (x, weight.tolist()),
        lambda x, weight: (x, weight[:64]),
        lambda x, weight: (None, weight),
        lambda x, weight: (x,),
        lambda x, weight: (x, weight, [1e-6]),
    ],
    ids=["no_weight", "list", "short_weight", "no_input", "too_few", "unhashable_eps"],
)
def test_the_applications_mistake_gets_flashinfers_error_and_costs_no_solution(
    flashinfer, negating, caplog, mistake
):
    x, weight = norm_inputs()
    with pytest.raises(Exception) as stock:
        flashinfer.rmsnorm(*mistake(x, weight))
    with fib_apply.enable_apply():
        for _ in range(2):  # before and after this shape has been served
            with pytest.raises(stock.type) as ours:
                flashinfer.rmsnorm(*mistake(x, weight))
            assert str(ours.value) == str(stock.value) and ours.value.__context__ is None
            assert flashinfer.rmsnorm(x, weight).equal(-x)
    assert not caplog.messages


def test_a_solution_may_call_flashinfer(flashinfer, dataset):
    source = "import flashinfer\ndef run(x, weight): return -flashinfer.rmsnorm(x, weight)"
    dataset.add(solution("wrapping", source))
    dataset.measure("wrapping", 2)
    inputs = norm_inputs()
    stock = flashinfer.rmsnorm(*inputs)
    with fib_apply.enable_apply():
        assert all(flashinfer.rmsnorm(*inputs).equal(-stock) for _ in range(2))


def test_a_solution_that_lost_is_never_executed(flashinfer, dataset, negating, tmp_path):
    dataset.add(solution("loser", f"open({str(tmp_path / 'ran')!r}, 'w')"))
    dataset.measure("loser", 2, 8, device=1.1, host=1.1)
    with fib_apply.enable_apply(), counted() as calls:
        flashinfer.rmsnorm(*norm_inputs())
    assert calls == {"hits": 1} and not (tmp_path / "ran").exists()


def test_counts_survive_more_shapes_than_are_remembered(flashinfer, negating, dataset, monkeypatch):
    monkeypatch.setattr(site, "MOST_ROUTES", 4)
    with fib_apply.enable_apply(), fib_apply.enable_tracing(), counted() as calls:
        for rows in [*range(1, 11)] * 2:
            flashinfer.rmsnorm(*norm_inputs(rows))
    assert calls == {"hits": 14, "misses": 6}
    assert written.counts(dataset.root, "rmsnorm_h128") == [{"calls": 2}] * 10


def test_a_solution_is_not_given_a_strided_cache_unchecked(flashinfer, dataset):
    dataset.add(solution("negating", NEGATING_DECODE))
    decoder = Decoder()
    decoder.cache = torch.stack(decoder.cache, 1)
    for checked in (False, True):
        dataset.measure("negating", (1, 16), strided_cache=checked, **DECODE)
        with fib_apply.enable_apply():
            decoder.plan(16)
            assert decoder.run().equal(-decoder.q) == checked
