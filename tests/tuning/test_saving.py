"""The expected saving, from real traces and evidence with chosen timings."""

import itertools
from collections import Counter

import pytest
import torch

import fib_apply
from fib_apply.data import TraceSet
from fib_apply.report.traced import traced_calls
from fib_apply.tracing import steps
from fib_apply.tuning import saving
from fib_apply.tuning.traced_run import counts_since, read_counts
from tests.evidence.measured import DECODE, Dataset
from tests.tracing.calls import norms, on_the_cpu_back_end, trace_norms

pytestmark = on_the_cpu_back_end


def estimate(root, counts):
    return saving.estimate(saving.table_of(root), traced_calls(TraceSet.from_path(root), counts))


def trace(calls_by_rows):
    trace_norms(*Counter(calls_by_rows).elements())


def test_it_is_weighted_by_this_runs_calls(flashinfer, dataset_path, capsys):
    trace({1: 50, 3: 9})
    before = read_counts(dataset_path)
    trace({1: 4, 2: 3, 8: 2, 64: 1})
    dataset = Dataset(dataset_path)  # flashinfer takes 10 us on both clocks
    dataset.measure("fast", 1, device=5, host=2)  # saves 5 eagerly, and 8 in a graph
    dataset.measure("fast", 2, device=1.25, host=2)  # 2 and 2
    dataset.measure("fast", 8, device=2, host=0.5)  # nothing and 5
    dataset.measure("slower", 1, 2, device=1.1, host=1.1)

    savings = estimate(dataset_path, counts_since(before, dataset_path))
    (found,) = savings.values()
    assert (found.calls, found.substituted) == (10, 7)
    assert (found.eager, found.captured) == pytest.approx((4 * 5 + 3 * 2, 4 * 8 + 3 * 2 + 2 * 5))
    saving.show(savings, [], True, "the line")
    printed = " ".join(capsys.readouterr().out.split())
    assert "rmsnorm_h128 10 7 2.6 us 4.8 us" in printed
    assert "save 26.0 us of the 70.0 us" in printed and printed.endswith("the line")


def test_a_graph_wrapper_is_priced_at_its_traced_lengths(flashinfer, dataset_path):
    q, cache = (torch.ones(*x, 64, dtype=torch.bfloat16) for x in [(1, 4), (16, 2, 4, 2)])
    indptr, indices, last = (torch.tensor(x, dtype=torch.int32) for x in ([0, 4], range(16), [4]))
    workspace = torch.empty(1 << 20, dtype=torch.uint8)
    with fib_apply.enable_tracing():
        buffers = (each.clone() for each in (indptr, indices, last))
        wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(workspace, *buffers)
        for _ in range(2):
            wrapper.plan(indptr, indices[:4], last, 4, 2, 64, 4, q_data_type=torch.bfloat16)
            wrapper.run(q, cache)
    graph = DECODE | {"form": ["batch_decode", ["graph"], "cuda-cores"]}
    dataset = Dataset(dataset_path)
    dataset.measure("fast", (1, 1), (1, 64), device=1.25, **graph)
    dataset.measure("fast", (1, 16), device=5, **graph)

    savings = estimate(dataset_path, read_counts(dataset_path))
    (found,) = (each for each in savings.values() if each.wins)
    assert (found.calls, found.substituted, found.captured) == (2, 2, pytest.approx(8))


class Graph:
    """Stands for torch's, which needs a GPU. The calls of a capture are made as they would be."""

    def capture_begin(self): ...

    def capture_end(self): ...

    def replay(self): ...


def test_the_gain_is_a_share_of_a_replayed_step(
    flashinfer, dataset_path, tmp_path, monkeypatch, capsys
):
    kind = type("Graph", (Graph,), {})
    steps.StepTimer(tmp_path).listen(kind)
    clock = itertools.count(step=1e-4)  # read twice in a replay, so a step takes one tick
    monkeypatch.setattr(steps, "time", type("Time", (), {"perf_counter": lambda: next(clock)}))
    graph = kind()
    with fib_apply.enable_tracing():
        norms(2)  # a warm-up, which no step holds
        graph.capture_begin()
        norms(2, 2, 2)
        graph.capture_end()
        for step in range(65):
            graph.replay()
            norms(1)
            if step == 31:  # a prompt, in a step that is sampled
                norms(64)
    dataset = Dataset(dataset_path)  # flashinfer takes 10 us
    dataset.measure("fast", 1, device=5)  # saves 8
    dataset.measure("fast", 5, 64, device=1 / 0.6)  # saves 4, and so 7 at two rows

    found = saving.estimate_steps(saving.table_of(dataset_path), steps.read(tmp_path))
    assert found == [pytest.approx((2, 64, 100, 3 * 7 + 8, True))]
    saving.show({}, found, True, "the line")
    assert "expect to save 29% (1.41x)" in capsys.readouterr().out


def test_replayed_attention_is_priced_between_its_measured_lengths(flashinfer, dataset_path):
    form, dataset = ["batch_decode", ["graph"], "cuda-cores"], Dataset(dataset_path)
    graph = DECODE | {"form": form}
    dataset.measure("fast", (1, 1), device=1.25, **graph)  # saves 2
    dataset.measure("fast", (1, 61), device=5, **graph)  # saves 8
    dataset.measure("fast", (1, 64), device=5, **graph)
    dataset.measure("fast", (1, 8, 64), device=100, **graph)  # a skewed batch is no guide

    def step(*planned):
        sample = steps.ReplayedStep([0], 9, 100, [(DECODE["op"], form, (1, 1, 64), 2)], [], planned)
        return saving.estimate_steps(saving.table_of(dataset_path), [sample])[0][-2:]

    assert step((DECODE["op"], form, (1, 16, 64), 1)) == (pytest.approx(2 * 3.5), True)
    assert step() == (0, False)
