"""`report summary`, `best` and `merge`."""

import pytest
import torch

from fib_apply import apply, enable_apply, enable_tracing
from fib_apply.data import Trace, TraceSet
from tests.cli.commands import merge, output
from tests.data.samples import contents
from tests.records import SCALE, imported, marked, measured, ones, solution, store
from tests.report.made_up import H100, foreign, norm, timed
from tests.substitution import normal

FIRST, SECOND = marked(1), marked(2)


def report(*arguments):
    """The output, on one line with single spaces."""
    return " ".join(output("report", *arguments).split())


def test_summary_of_the_public_dataset(corpus):
    assert "156 definitions 680 0 294 78 0 0 294" in report("summary", "--local", corpus / "public")


def test_current_stale_and_imported_results_are_told_apart(dataset_path):
    traces = [measured(FIRST, 2, 2), measured(FIRST, 8, 8), measured(SECOND, 2, 3)]
    elsewhere = measured(SECOND, 2, 50, gpu="another")
    elsewhere.evaluation.environment.hardware = "that"
    store(dataset_path, [FIRST, SECOND], [*traces, elsewhere, imported(measured(SECOND, 2, 90))])
    assert "scale_w4 0 2 5 5 3 1 1" in report("summary")
    best = report("best")
    assert "adds_1 this current 2/2 4x (2-8)" in best
    assert "adds_2 that stale: another GPU 1/1 50x" in best
    assert "adds_2 this imported 1/1 90x" in best


def test_the_best_fit_100_columns_with_long_names_whole(dataset_path):
    definition = SCALE.model_copy(update={"name": "d" * 75})
    own = solution("s" * 45, "run = None", definition)
    store(dataset_path, [own], [timed(own, 2, 1, definition=definition, gpu="other")], definition)
    text = output("report", "best")
    assert max(map(len, text.splitlines())) <= 100
    assert all(name in text for name in (definition.name, own.name, H100))


def test_a_banned_leader_is_marked(dataset_path):
    store(dataset_path, [FIRST], [measured(FIRST, 2)])
    output("ban", FIRST.name)
    assert "current, banned" in report("best")


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([(9, "2026-01-01T10:00:00"), (None, "2026-01-02T10:00:00")], None),
        ([(None, "2026-01-02T10:00:00"), (9, "2026-01-01T10:00:00")], None),
        ([(None, "2026-01-01T09:00:00-08:00"), (9, "2026-01-01T10:00:00Z")], None),
        ([(9, "Monday"), (None, "Friday")], None),
        ([(3, "2026-01-02"), (None, "2026-01-01")], "1/1 3x"),
        ([(9, "2026-01-01"), (3, "2026-01-02")], "1/1 3x"),
    ],
)
def test_an_imported_solutions_latest_run_stands(dataset_path, runs, verdict):
    store(dataset_path, [FIRST], [foreign(FIRST, *run) for run in runs])
    assert (verdict or "No solution of scale_w4 passed its latest run") in report("best")
    passed = sum(bool(ratio) for ratio, _ in runs) if verdict else 0
    assert f"scale_w4 0 1 2 {passed} 0 0 2" in report("summary")


def test_a_copy_of_a_result_counts_once(dataset_path):
    store(dataset_path, [FIRST], [measured(FIRST, 2)]).add_evidence([measured(FIRST, 2)])
    assert "scale_w4 0 1 1 1 1 0 0" in report("summary")


def test_a_name_cannot_steer_the_terminal(dataset_path):
    store(dataset_path, [FIRST], [foreign(FIRST, 2, "2026-01-01", hardware="\x1b[2J[b]")])
    assert "adds_1 \\u001b[2J[b] imported" in report("best")


def test_an_edited_solution_is_stale(dataset_path):
    store(dataset_path, [solution(FIRST.name, "run = None")], [measured(FIRST, 2)])
    assert "stale: the solution has changed" in report("best")


def test_both_ratios_are_shown_and_an_unreachable_winner_is_marked(dataset_path, flashinfer):
    definition, adapted = norm(64)
    mine = solution("mine", "run = None", definition)
    trace = measured(mine, {"batch_size": 2}, 1.5, **adapted)
    trace.evaluation.performance.speedup_factor = 12
    store(dataset_path, [mine], [trace], definition)
    assert "mine this current 1/1 12x 1.5x" in report("best")
    with enable_tracing():
        flashinfer.rmsnorm(normal(2, 64), normal(64), 1e-5)
    assert "reach mine on rmsnorm_h64: eps is 1e-06, and traced calls have 1e-05" in report("best")
    with enable_tracing():
        flashinfer.rmsnorm(normal(2, 64), normal(64), 1e-6)
    assert "reach" not in report("best")


def test_a_winner_in_another_dtype_than_the_calls_is_marked(dataset_path):
    store(dataset_path, [FIRST], [measured(FIRST, 2)])
    with enable_tracing():
        apply("scale_w4", args=(ones(2, dtype=torch.bfloat16), 3), fallback=torch.mul)
    best = report("best")
    assert "current, unreachable" in best
    assert "dtype is float32, and traced calls have bfloat16" in best


def test_the_public_dataset_survives_a_merge_with_itself(corpus, tmp_path):
    public, target = corpus / "public", tmp_path / "merged"
    assert merge(target, public).status == 0
    once = contents(target)
    assert merge(target, public, target).status == 0
    assert contents(target) == once
    assert TraceSet.from_path(target).to_dict() == TraceSet.from_path(public).to_dict()
    assert len(list(target.rglob("*.safetensors"))) == 17 + 85
    peer = pytest.importorskip("flashinfer_bench.data").TraceSet.from_path(str(target))
    assert (len(peer.definitions), peer.summary()["total"]) == (156, 294)


def test_unknown_fields_evidence_and_clashing_blobs_survive(tmp_path, dataset_path):
    roots = [tmp_path / "a", tmp_path / "b"]
    for number, (root, winner) in enumerate(zip(roots, (FIRST, SECOND), strict=True)):
        definition = SCALE.model_copy(update={f"from_{root.name}": number})
        dataset = store(root, [winner.model_copy(update={"licence": "MIT"})], [], definition)
        dataset.add_evidence([measured(winner, number + 1)])
        blob = dataset.add_workload_blob_tensor(SCALE.name, "u", {"x": torch.tensor([number])})
        x = {"type": "safetensors", "path": blob, "tensor_key": "x", "note": root.name}
        workload = {"uuid": "u", "axes": {"rows": 1}, "inputs": {"x": x}}
        dataset.add_workload_traces([Trace(definition=SCALE.name, workload=workload, by="me")])
    assert merge(dataset_path, *roots).status == 0
    merged = TraceSet.from_path()
    assert merged.definitions[SCALE.name].model_extra == {"from_a": 0, "from_b": 1}
    assert merged.get_solution(SECOND.name).licence == "MIT"
    specs = [(trace.by, trace.workload.inputs["x"]) for trace in merged.workloads[SCALE.name]]
    values = [(by, x.note, merged.get_workload_blob_tensor(x.path)["x"].item()) for by, x in specs]
    assert values == [("me", "a", 0), ("me", "b", 1)]
    assert not (dataset_path / "traces").exists()
    with enable_apply():
        assert [apply(SCALE.name, args=(ones(rows), 0)).max() for rows in (1, 2)] == [1, 2]


def test_one_name_for_two_things_stops_a_merge_before_it_writes(tmp_path):
    store(tmp_path / "a", [FIRST])
    store(tmp_path / "b", [solution(FIRST.name, "run = None")])
    status, _, complaint = merge(tmp_path / "merged", tmp_path / "a", tmp_path / "b")
    assert status == 1 and "differ, yet are both 'adds_1'" in complaint
    assert not (tmp_path / "merged").exists()
