"""Where the report says that a traced application's time goes."""

import pytest
import torch

import fib_apply
from fib_apply.data import Definition, Trace
from fib_apply.evidence.migration import identity
from fib_apply.ops.gqa_decode import GqaDecode
from fib_apply.report.contents import ReportContents
from tests.records import marked, measured, ones, solution, store
from tests.report.made_up import norm
from tests.substitution import normal
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


def measure_norm(root, width, sizes, ratio, **facts):
    """flashinfer takes `10 * ratio` microseconds at each size."""
    definition, adapted = norm(width)
    own = solution(f"mine_{width}", "def run(x, weight):\n    return x\n", definition)
    traces = [measured(own, {"batch_size": n}, ratio, rows=n, **adapted, **facts) for n in sizes]
    store(root, [own], traces, definition)


@pytest.mark.usefixtures("unchecked", "shipped")
def test_time_is_calls_times_flashinfers_and_winners_are_applys(
    visualize, dataset_path, flashinfer
):
    measure_norm(dataset_path, 64, [1, 4], 3)
    measure_norm(dataset_path, 128, [2], 0.5)
    measure_norm(dataset_path, 192, [2], 2, digest="older")
    store(dataset_path, [marked(1)], [measured(marked(1), 2)])

    def application():
        for rows, width, calls in ((3, 64, 3), (99, 64, 1), (2, 128, 38), (2, 192, 1), (2, 256, 9)):
            for _ in range(calls):
                flashinfer.rmsnorm(normal(rows, width), normal(width))
        fib_apply.apply("scale_w4", args=(ones(2), 3), fallback=torch.mul)

    with fib_apply.enable_tracing():
        application()
    before = fib_apply.stats()["hits"]
    with fib_apply.enable_apply():
        application()
    assert fib_apply.stats()["hits"] - before == 3 + 1

    reader = visualize()
    changed, beyond = "has changed since it was measured", "not measured around this size"
    assert [" | ".join(row.values()) for row in reader.rows("#time")] == [
        "rmsnorm_h128 | 63.3% | 190 µs | 38 | 0 | 0% | no winner loses on GPU time",
        f"rmsnorm_h64 | 30.0% | ≥ 90.0 µs | 4 | 0 | 75% | mine_64 elsewhere: {beyond}",
        f"rmsnorm_h192 | 6.7% | 20.0 µs | 1 | 0 | 0% | no winner {changed}",
        "rmsnorm_h256 | not timed |  | 9 | 0 | 0% | no winner never measured",
        "scale_w4 | not timed |  | 1 | 0 | 100% | adds_1",
    ]
    unserved = reader.page.locator("#no-winner a").all_inner_texts()
    assert unserved == ["rmsnorm_h128", "rmsnorm_h192", "rmsnorm_h256"]


def test_shipped_evidence_is_shown_for_the_calls_that_reach_it(visualize, flashinfer):
    wide, narrow = (normal(2, 4096), normal(4096)), (normal(2, 2048), normal(2048))
    with fib_apply.enable_tracing():
        flashinfer.rmsnorm(*wide, 1e-5)
        flashinfer.fused_add_rmsnorm(wide[0], normal(2, 4096), wide[1], 1e-3)
        fib_apply.apply("rmsnorm_h2048_eps1e-05", args=narrow, fallback=torch.mul)
    shown = {name.split()[0] for name in visualize().column("#definitions", "Definition")}
    assert shown == {"rmsnorm_h4096", "rmsnorm_h2048_eps1e-05"}


def test_calls_traced_before_their_op_gained_a_constant_reach_it_too(dataset_path):
    definition = Definition(**GqaDecode("bfloat16", 32, 8, 128, 1).definition())
    origin = {"op": identity(definition.fib_apply["op"])}
    assert origin != definition.fib_apply
    workload = {"uuid": "old", "axes": {}, "inputs": {}, "fib_apply": origin}
    dataset = store(dataset_path, definition=definition)
    dataset.add_workload_traces([Trace(definition=definition.name, workload=workload)])
    boards = ReportContents(dataset_path, None, all_shipped=False).boards
    assert {board.scope.definition for board in boards} == {definition.name}


@pytest.mark.usefixtures("shipped")
def test_another_machines_dataset_is_judged_for_it_on_request(visualize, dataset_path, flashinfer):
    measure_norm(dataset_path, 64, [2], 3, gpu="theirs")
    with fib_apply.enable_tracing():
        flashinfer.rmsnorm(normal(2, 64), normal(64))
    for options, verdict, freshness in (
        ((), "no winner the evidence is stale: another GPU", "stale another GPU"),
        (("--gpu", "theirs"), "mine_64", "current"),
    ):
        reader = visualize(*options)
        (row,) = reader.rows("#time")
        assert (row["Time"], row["Winner, or why none"]) == ("30.0 µs", verdict)
        assert reader.column("#definitions", "Evidence") == [freshness]
