"""The expected saving, from real traces and evidence with chosen timings."""

import pytest
import torch

import fib_apply
from fib_apply.tuning import saving
from fib_apply.tuning.model import LayerSizes
from fib_apply.tuning.model_calls import ModelCalls
from tests.evidence.measured import DECODE, Dataset
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


def trace(flashinfer, calls_by_rows):
    with fib_apply.enable_tracing():
        for rows, calls in calls_by_rows.items():
            x = torch.ones(rows, 128, dtype=torch.bfloat16)
            for _ in range(calls):
                flashinfer.rmsnorm(x, x[0].clone())


def test_it_is_weighted_by_this_runs_calls(flashinfer, dataset_path, capsys):
    trace(flashinfer, {1: 50, 3: 9})
    before = saving.read_counts(dataset_path)
    trace(flashinfer, {1: 4, 2: 3, 8: 2, 64: 1})
    dataset = Dataset(dataset_path)  # flashinfer takes 10 us on both clocks
    dataset.measure("fast", 1, device=5, host=2)  # saves 5 eagerly, and 8 in a graph
    dataset.measure("fast", 2, device=1.25, host=2)  # 2 and 2
    dataset.measure("fast", 8, device=2, host=0.5)  # nothing and 5
    dataset.measure("slower", 1, 2, device=1.1, host=1.1)

    savings = saving.estimate(dataset_path, saving.counts_since(before, dataset_path))
    (found,) = savings.values()
    assert (found.calls, found.substituted) == (10, 7)
    assert (found.eager, found.captured) == pytest.approx((4 * 5 + 3 * 2, 4 * 8 + 3 * 2 + 2 * 5))
    saving.show(savings, True, "the line")
    printed = " ".join(capsys.readouterr().out.split())
    assert "rmsnorm_h128 10 7 2.6 us 4.8 us" in printed
    assert "save 26.0 us of the 70.0 us" in printed and printed.endswith("the line")


def test_a_graph_wrapper_is_priced_at_its_traced_lengths(flashinfer, dataset_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    with fib_apply.enable_tracing():
        ModelCalls(LayerSizes(model_type="llama", **sizes, **heads), 4, "cpu").decode(1, 16, 64)
    graph = DECODE | {"form": ["batch_decode", ["graph"], "cuda-cores"]}
    dataset = Dataset(dataset_path)
    dataset.measure("fast", (1, 1), (1, 64), device=1.25, **graph)
    dataset.measure("fast", (1, 16), device=5, **graph)

    savings = saving.estimate(dataset_path, saving.read_counts(dataset_path))
    (found,) = (each for each in savings.values() if each.wins)
    assert (found.calls, found.substituted, found.captured) == (2, 1, pytest.approx(8))
