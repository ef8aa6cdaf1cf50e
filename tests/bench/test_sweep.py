"""A shipped kernel meets the same guards as any solution, against either baseline."""

import dataclasses
import gc
import itertools

import pytest
import torch

import fib_apply
from fib_apply import ops
from fib_apply.bench.checks.checker import Checker
from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.harness import on_edges
from fib_apply.bench.harness.base import NotRunnable
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence.records import REFERENCE
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.kernels.layers import rmsnorm
from fib_apply.ops.rmsnorm import FusedAddRMSNorm, RMSNorm
from fib_apply.ops.sizes import Case
from tests.bench.in_process import job_of, run
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
NORM, FUSED = RMSNorm("bfloat16", 64, 1e-6), FusedAddRMSNorm("bfloat16", 64, 1e-6)
FROM_INPUTS, LAUNCHES = rmsnorm.from_inputs, rmsnorm.launches
both_baselines = pytest.mark.parametrize("changes", [{}, {"form": REFERENCE}])


def refusal(op, **changes):
    outcome, (trace,) = run(dataclasses.replace(job_of(op, Case(2)), **changes))
    assert outcome.sizes == 0
    return trace.evaluation


def another_eps(op, *arguments):
    return FROM_INPUTS(dataclasses.replace(op, eps=1e-5), *arguments)


def in_place(op, config, gpu, inputs):
    out = inputs["hidden_states"].clone()
    return rmsnorm.launches(op, config, gpu, *inputs.values(), out), (out,)


def saturates(op, config, gpu, inputs):
    x = inputs["hidden_states"].clamp(max=6e4)
    return FROM_INPUTS(op, config, gpu, inputs | {"hidden_states": x})


def waits(op, config, gpu, inputs):
    inputs["weight"].tolist()
    return FROM_INPUTS(op, config, gpu, inputs)


@pytest.mark.parametrize(
    ("from_inputs", "status", "log"),
    [
        (another_eps, "INCORRECT_NUMERICAL", "differ from the reference's"),
        (in_place, "INCORRECT_NUMERICAL", "overwrote residual"),
        (waits, "COMPILE_ERROR", "on the host"),
    ],
)
def test_a_faulty_kernel_is_refused(monkeypatch, flashinfer, from_inputs, status, log):
    monkeypatch.setattr(rmsnorm, "from_inputs", from_inputs)
    found = refusal(FUSED, form=REFERENCE)
    assert found.status == status and log in found.log


def test_a_check_leaves_no_tensor_to_the_garbage_collector(flashinfer):
    """Beside a server, a few sets of weights or caches would take all the memory that is free."""
    job = job_of(RMSNorm("bfloat16", 184, 1e-6), Case(2))
    gc.disable()
    try:
        assert run(job)[0].sizes == 1
        assert not [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (2, 184)]
    finally:
        gc.enable()


@both_baselines
def test_a_right_result_does_not_excuse_a_write_past_it(monkeypatch, flashinfer, changes):
    def one_row_more(*arguments):
        (launch,) = LAUNCHES(*arguments)
        rows, _, _, out_stride, eps = launch.scalars
        scalars = rows + 1, 0, 0, out_stride, eps
        return [dataclasses.replace(launch, grid=(rows + 1, 1, 1), scalars=scalars), launch]

    monkeypatch.setattr(rmsnorm, "launches", one_row_more)
    found = refusal(NORM, **changes)
    assert found.status == "INCORRECT_NUMERICAL" and "it wrote outside" in found.log


@both_baselines
def test_a_kernel_meets_its_ops_edges(monkeypatch, flashinfer, changes):
    monkeypatch.setattr(rmsnorm, "from_inputs", saturates)
    log = refusal(NORM, **changes).log
    assert "\nInput: batch_size=2, with an outlier" in log and "=fib_apply.rmsnorm " in log


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("op", "case"),
    [sample for kind in ops.kinds().values() for sample in kind.samples()],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_shipped_kernels_pass_every_edge(room_for_far_pages, op, case):
    serving = [kernel for kernel in kernels().values() if kernel.serves(op)]
    assert serving and op.edges(case)
    for kernel, edge in itertools.product(serving, op.edges(case)):
        candidate = Candidate(kernel.name, kernel.digest, kernel.space("cpu")[0])
        with on_edges.harness_on(op, edge) as (harness, bands):
            Checker().check(harness, harness.substituted(candidate)[0], given=bands)


def test_a_host_that_is_wrong_is_named_and_the_kernel_is_not_blamed(flashinfer, stock):
    right = flashinfer.norm.rmsnorm

    def halved(input, weight, eps, out=None):
        return right(input, weight / 2, eps)

    stock.setattr(flashinfer.norm, "rmsnorm", halved)
    fib_apply.install()
    outcome, traces = run(job_of(NORM, Case(2)))
    assert "flashinfer itself is wrong here" in outcome.remark and not traces


@pytest.mark.parametrize("refilled", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"), [(0.3, -0.9, NotRunnable), (0.9, -0.3, Mismatch)]
)
def test_where_two_roundings_add_up_the_further_side_is_blamed(
    flashinfer, ours, theirs, verdict, refilled
):
    """Each is within the tolerance of the reference, but not of the other. Neither way passes."""
    harness = AdapterHarness(NORM, job_of(NORM, Case(2)).form, Case(2))
    if refilled:
        harness.refill(1)
    exact = harness.results(harness.stock[0]())["output"].float()
    error = NORM.tolerance("output", exact)
    got, expected = ({"output": exact + share * error} for share in (ours, theirs))
    with pytest.raises(verdict):
        harness.submit(Judge(), got, expected)
