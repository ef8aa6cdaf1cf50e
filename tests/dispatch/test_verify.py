"""Live checks, on every adapter, and then in detail."""

import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

import fib_apply
from fib_apply.adapters.base import adapters
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.candidates.codegen import tensors_in
from fib_apply.data import TraceSet
from fib_apply.dispatch import verifying
from fib_apply.dispatch.probation import DIFFERED, MOST_BLANKS, UNCHECKED
from fib_apply.errors import Declined
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.ops.activation import GeluTanhAndMul
from fib_apply.ops.rope import ComputedRope
from fib_apply.ops.sampling import OF_SUM, Filter
from fib_apply.ops.sizes import Case
from tests.attention import int32
from tests.builders.solutions import NORM, returning, solution
from tests.dispatch.counting import counted
from tests.substitution import DEVICE, always, normal, shipped, substituting
from tests.tracing.calls import on_the_cpu_back_end

DETERMINISTIC = [name for name, x in adapters().items() if not (x.op_class.draws or x.parts)]


@pytest.fixture(autouse=True)
def _logged(flashinfer, monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "2")  # so that a first call waits for its build
    caplog.set_level(logging.DEBUG, "fib_apply")


def checking(choose=None):
    return substituting(choose, checked=True)


def agreed(caplog):
    return caplog.text.count("agrees with")


class Idle(Candidate):
    """A shipped kernel whose launches do nothing."""

    def prepare(self, *arguments):
        serve = self.with_launches(lambda _: lambda *_, **__: None, *arguments[:4])

        def idle(*operands):
            result = serve(*operands)
            for tensor in tensors_in(result):
                tensor.fill_(7)
            return result

        return idle


def idle(call):
    real = shipped()(call).eager
    return Choice(*[Idle(real.name, real.digest, real.config)] * 2)


def harness_of(name):
    adapter = adapters()[name]
    samples = adapter.op_class.samples()
    if issubclass(adapter.op_class, Filter):  # a sample need not be of this release's maths
        rule = adapter.rule(512, 50, None)
        samples = [(Filter("float32", name, 512, rule), Case(2))]
    served = [(op, case) for op, case in samples if any(k.serves(op) for k in kernels().values())]
    served = [each for each in served if adapter.serves(each[0])] or served
    op, case = min(served, key=lambda each: each[1].rows + sum(each[1].lengths))
    try:
        return AdapterHarness(op, adapter.usual_forms()[0], case)
    except Declined as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_a_right_kernel_passes_and_a_wrong_one_is_replaced(flashinfer, name, caplog):
    if name == "softmax" and DEVICE == "cpu" and flashinfer.__version__ >= "0.7":
        pytest.skip("this release refuses CPU tensors")
    for choose, counts in [(shipped(), (1, {})), (idle, (0, {DIFFERED: 1}))]:
        with checking(choose) as tally:
            harness = harness_of(name)
            Checker().check(harness, harness.calls_of(harness.site.wrapper)[0])
        assert (tally.hits, tally.declined, agreed(caplog)) == (*counts, 1), caplog.text


@pytest.mark.parametrize(("period", "checked"), [("3", 3), ("0", 1), ("", 1), ("often", 1)])
@on_the_cpu_back_end
def test_the_first_call_and_every_nth_are_checked(flashinfer, monkeypatch, caplog, period, checked):
    monkeypatch.setenv("FIB_VERIFY", period)
    right = solution("right", NORM.format(eps=1e-6))
    with checking(always(right)) as tally:
        for rows in (1, 2, 1, 2, 3, 3, 3):
            flashinfer.rmsnorm(normal(rows, 128), normal(128))
    assert (tally.hits, agreed(caplog)) == (7, checked)
    assert ("is not a number of calls" in caplog.text) == (period == "often")


@on_the_cpu_back_end
def test_a_mismatch_switches_the_solution_off_and_saves_the_workload(flashinfer, dataset, caplog):
    dataset.add(returning("wrong", "x * weight"))
    dataset.measure("wrong", 2, 8)
    x, weight = normal(5, 128), normal(128)
    expected = flashinfer.rmsnorm(x, weight)
    with fib_apply.enable_apply(), counted() as calls:
        assert all(flashinfer.rmsnorm(x, weight).equal(expected) for _ in range(2))
    assert calls == {DIFFERED: 1, "misses": 1}
    (saved,) = TraceSet.from_path(dataset.root).workloads["rmsnorm_h128"]
    assert saved.workload.axes == {"batch_size": 5}
    assert "wrong is switched off" in caplog.text and f"saved in {dataset.root}" in caplog.text


@pytest.mark.parametrize("choose", [shipped(), idle], ids=["right", "wrong"])
def test_a_destination_may_be_the_input_and_an_inference_tensor(flashinfer, choose):
    with torch.inference_mode():
        x, weight = normal(2, 128), normal(128)
    expected = flashinfer.rmsnorm(x, weight)
    with checking(choose), torch.inference_mode():
        assert flashinfer.rmsnorm(x, weight, out=x) is x
    torch.testing.assert_close(x, expected)


def test_only_the_new_slots_of_a_cache_are_copied_and_padding_may_share_one(flashinfer, caplog):
    cache, new = normal(500, 2, 4, 1, 64), normal(2, 3, 1, 64)
    table = int32([9]), int32([0, 1]), int32([4])
    with checking() as tally, torch.profiler.profile(profile_memory=True) as profile:
        flashinfer.append_paged_kv_cache(*new, int32([0] * 3), int32([2, 0, 0]), cache, *table)
    sizes = [max(each.cpu_memory_usage, each.device_memory_usage) for each in profile.events()]
    assert (tally.hits, agreed(caplog)) == (1, 1) and 0 < max(sizes) < cache.nbytes / 20
    assert cache[9, :, 2].equal(new[:, 0])


def test_the_caller_gets_the_originals_very_result_and_then_the_solutions(flashinfer):
    close = solution("close", NORM.format(eps=1e-6).replace("* weight", "* weight * 1.002"))
    x, weight = normal(8, 128), normal(128)
    expected = flashinfer.rmsnorm(x, weight)
    with checking(always(close)) as tally:
        first, second = (flashinfer.rmsnorm(x, weight) for _ in range(2))
    assert tally.hits == 2 and first.equal(expected) and not second.equal(expected)


def test_each_form_and_each_configuration_has_a_check_of_its_own(flashinfer, caplog):
    def choose(call):
        kernel = shipped()(call).eager
        return Choice(*[replace(kernel, config={"num_warps": 1 + call.size.rows // 8})] * 2)

    weight = normal(128)
    with checking(choose):
        for rows, out, checks in [(1, 0, 1), (2, 0, 1), (2, 1, 2), (8, 0, 3), (9, 0, 3)]:
            flashinfer.rmsnorm(x := normal(rows, 128), weight, out=x + 0 if out else None)
            assert agreed(caplog) == checks


def test_what_only_a_graph_would_get_is_checked_on_the_eager_call(flashinfer, caplog):
    x, weight = normal(2, 128), normal(128)
    expected = flashinfer.rmsnorm(x, weight)
    with checking(lambda call: Choice(None, idle(call).eager)) as tally:
        assert flashinfer.rmsnorm(x, weight).equal(expected)
    assert tally.misses == 1 and "fib_apply.rmsnorm is switched off" in caplog.text


def test_a_warm_up_on_zeros_is_not_the_last_check(flashinfer, caplog):
    wrong, weight = returning("wrong", "x * weight"), normal(128)
    with checking(always(wrong)) as tally:
        for scale in (0, 0, 0, 3):
            flashinfer.rmsnorm(normal(2, 128, scale=scale), weight)
    assert (tally.hits, tally.declined) == (3, {DIFFERED: 1})
    with checking():
        for _ in range(MOST_BLANKS + 9):
            flashinfer.rmsnorm(normal(1, 128, scale=0), weight)
    assert agreed(caplog) == 3 + MOST_BLANKS


def test_the_originals_error_is_the_callers(flashinfer, monkeypatch):
    fail = mock.Mock(side_effect=RuntimeError("no kernel"))
    monkeypatch.setattr(adapters()["rmsnorm"], "fallback", lambda _: fail)
    with checking(), pytest.raises(RuntimeError, match="no kernel") as raised:
        flashinfer.rmsnorm(normal(2, 128), normal(128))
    assert fail.call_count == 1 and raised.value.__context__ is None


def test_without_memory_for_a_check_the_original_serves(flashinfer, monkeypatch, caplog):
    x, weight = normal(2, 128), normal(128)
    expected, copy = flashinfer.rmsnorm(x, weight), mock.Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(verifying, "read", copy)
    with checking(idle) as tally:
        assert all(flashinfer.rmsnorm(x, weight).equal(expected) for _ in range(100))
    assert (tally.hits, tally.declined) == (0, {UNCHECKED: 100}) and copy.call_count < 10
    assert "could not be checked" in caplog.text


def test_draws_are_not_compared(flashinfer, caplog):
    with checking() as tally:
        flashinfer.top_k_sampling_from_probs(normal(1, 64).float().softmax(-1), 50)
    assert (tally.hits, agreed(caplog)) == (1, 0)


def test_live_data_may_hold_nans_outliers_and_far_positions(flashinfer, caplog):
    x, q, k = normal(3, 128), normal(4, 2, 64), normal(4, 1, 64)
    x[0], x[1, 5], x[1, 69] = torch.nan, -4, 3000
    with checking() as tally:
        flashinfer.gelu_tanh_and_mul(x)
        flashinfer.rmsnorm(x, normal(128))
        flashinfer.apply_rope_pos_ids_inplace(q, k, int32([130_000, 99_999, 7, 0]))
    assert (tally.hits, agreed(caplog)) == (3, 3)


@pytest.mark.parametrize(
    "op",
    [GeluTanhAndMul("bfloat16", 128), ComputedRope("bfloat16", 2, 1, 128, 128, False, 1.0, 1e4)],
    ids=lambda op: op.kind,
)
def test_that_leniency_does_not_hide_a_small_bias(op):
    expected = normal(4, 128)
    assert not op.disagrees("output", expected, expected)
    assert op.disagrees("output", expected * 1.05, expected)
    assert op.disagrees("output", expected.where(expected < 2, torch.nan), expected)


@pytest.mark.parametrize(
    ("kept", "wrong"),
    [([1, 1, 1, 0], False), ([1, 1, 0, 0], False), ([1, 0, 0, 0], True), ([0, 1, 1, 0], True)],
)
def test_top_ps_cut_may_move_by_one_token_only(kept, wrong):
    probs = torch.tensor([[0.5, 0.25, 0.15, 0.1]], device=DEVICE)
    got, expected = (probs * probs.new_tensor(each) for each in (kept, [1, 1, 1, 0]))
    op = Filter("float32", "top_p_renorm_probs", 4, OF_SUM)
    assert op.disagrees("output", got / got.sum(), expected / expected.sum()) == wrong
