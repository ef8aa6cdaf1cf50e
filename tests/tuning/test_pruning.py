"""`tune` leaves only what decides something, and nothing that was there before goes."""

import torch

import fib_apply
from fib_apply.data import TraceSet
from fib_apply.report.traced import traced_calls
from fib_apply.tuning import pruning
from fib_apply.tuning.traced_run import read_counts
from tests.evidence.measured import KERNEL, NEW, OLD, Dataset, chooser
from tests.tracing.calls import on_the_cpu_back_end
from tests.tuning.test_saving import trace

pytestmark = on_the_cpu_back_end


def traced_in(root):
    dataset = TraceSet.from_path(root)
    return dataset, [*traced_calls(dataset, read_counts(root))]


def test_the_frequent_the_extreme_and_the_earlier_workloads_stay(flashinfer, dataset_path):
    trace({9: 1})
    earlier = read_counts(dataset_path)
    trace({1: 1, 2: 1, 3: 5, 4: 1, 5: 4, 6: 3, 7: 2, 8: 1, 10: 1})
    pruning.drop_workloads(*traced_in(dataset_path), earlier)
    left = {x.call.size.rows: x.counted["calls"] for x in traced_in(dataset_path)[1]}
    assert left == {1: 1, 3: 5, 5: 4, 6: 3, 7: 2, 9: 1, 10: 1}


def test_a_dropped_workloads_blob_goes_with_it(flashinfer, dataset_path):
    with fib_apply.enable_tracing():
        for rows in range(1, 9):
            q, k = torch.ones(2, rows, 1, 64, dtype=torch.bfloat16)
            flashinfer.apply_rope_pos_ids(q, k, torch.arange(rows, dtype=torch.int32))
    pruning.drop_workloads(*traced_in(dataset_path), ())
    assert len(traced_in(dataset_path)[1]) == len([*dataset_path.rglob("*.safetensors")]) == 5


def test_evidence_that_changes_no_choice_goes(flashinfer, dataset_path):
    trace({1: 1})
    dataset = Dataset(dataset_path)
    dataset.file = dataset_path / "evidence" / "rmsnorm" / "rmsnorm_h128.jsonl"
    dataset.measure(KERNEL, 16, 32, device=3, config={"n": 9}, sweep=OLD)
    dataset.measure(KERNEL, 1, 2, 4, 8, config={"n": 0}, sweep=NEW)
    dataset.measure(KERNEL, 16, 32, device=0.5, config={"n": 0}, sweep=NEW)  # overrules the old
    dataset.measure(KERNEL, 1, 2, device=3, host=3, config={"n": 1}, sweep=NEW)
    dataset.measure(KERNEL, 4, device=None, config={"n": 2}, sweep=NEW)
    deciding = dataset.file.read_text()
    dataset.measure(KERNEL, 4, 8, device=1.1, host=1.1, config={"n": 1}, sweep=NEW)
    dataset.measure(KERNEL, 1, 2, 4, device=1.2, host=1.2, config={"n": 3}, sweep=NEW)

    def choices():
        choose = chooser(dataset)
        return [[each and each.config for each in choose(rows)] for rows in range(1, 34)]

    before = choices()
    pruning.drop_evidence(*traced_in(dataset_path), NEW)
    assert dataset.file.read_text() == deciding and choices() == before
    assert before[0] == [{"n": 1}] * 2 and before[20] == [None] * 2
