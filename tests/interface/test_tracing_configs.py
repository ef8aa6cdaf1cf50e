"""Tracing through `apply`, and configs and policies for it and for the adapters."""

import os
import threading
import time

import pytest
import torch

from fib_apply import TraceSet, TracingConfig, apply, enable_apply, enable_tracing
from fib_apply.data import Definition
from fib_apply.tracing import PolicyRegistry, get_attention_only_configs, get_full_configs
from fib_apply.tracing.collector import MOST_EXACT
from tests.records import DEVICE, ROWS, SCALE, marked, measured, ones, store
from tests.substitution import normal
from tests.tracing.written import batch_sizes, calls_by_size, page_table, workloads

scale = apply("scale_w4")(lambda x, factor: x * factor)


def saved_tensors(root, name="scale_w4"):
    """Of the only workload."""
    (workload,) = workloads(root)[name]
    return page_table(root, workload)


def sizes(root):
    return batch_sizes(root, "scale_w4")


def trace_sizes(root, config, *rows):
    store(root)
    with enable_tracing(root, config):
        for each in rows:
            scale(ones(each), 3)


@pytest.fixture
def largest_only(monkeypatch):
    monkeypatch.setattr(PolicyRegistry, "_filter_policies", {**PolicyRegistry._filter_policies})

    @PolicyRegistry.register_filter_policy("largest")
    class Largest:
        def __init__(self):
            self.kept = []

        def submit(self, entry):
            self.kept = [max([*self.kept, entry], key=lambda each: max(each.axes.values()))]

        def drain(self):
            kept, self.kept = self.kept, []
            return kept

    return TracingConfig(filter_policy="largest")


def test_by_default_a_size_is_written_once_and_its_calls_are_counted(dataset_path):
    trace_sizes(dataset_path, None, 2, 2, 5)
    trace_sizes(dataset_path, None, 2)
    assert calls_by_size(dataset_path, "scale_w4") == {2: 3, 5: 1}
    inputs = workloads(dataset_path)["scale_w4"][0]["inputs"]
    assert inputs == {"x": {"type": "random"}, "factor": {"type": "scalar", "value": 3}}


def test_ever_new_sizes_do_not_grow_the_dataset_without_bound(dataset_path):
    trace_sizes(dataset_path, None, *range(1, 600))
    assert sizes(dataset_path) == [*range(1, MOST_EXACT + 2), 128, 256, 512]


def test_index_tensors_are_saved_so_that_the_workload_runs(dataset_path):
    gather = Definition(
        name="gather",
        op_type="gather",
        axes={**SCALE.axes, "n": {"type": "var"}},
        inputs={"x": ROWS, "indices": {"shape": ["n"], "dtype": "int64"}},
        outputs={"y": {**ROWS, "shape": ["n", "width"]}},
        reference="def run(x, indices):\n    return x[indices]\n",
    )
    store(dataset_path, definition=gather)
    indices = torch.tensor([2, 0], device=DEVICE)
    with enable_tracing():
        apply("gather", args=(ones(3), indices), fallback=lambda x, i: i.zero_())
    dataset = TraceSet.from_path()
    assert saved_tensors(dataset_path, "gather") == {"indices": [2, 0]}
    assert dataset.why_not_runnable("gather", dataset.workloads["gather"][0].workload) is None


@pytest.mark.parametrize(
    ("policy", "arguments", "expected"),
    [
        ("keep_all", {}, [2, 2, 5, 2]),
        ("keep_none", {}, []),
        ("keep_first", {}, [2]),
        ("keep_first_k", {"k": 3}, [2, 2, 5]),
        ("keep_first_k_by_axes", {}, [2, 5]),
    ],
)
def test_each_filter(dataset_path, policy, arguments, expected):
    config = TracingConfig(filter_policy=policy, filter_policy_kwargs=arguments)
    trace_sizes(dataset_path, config, 2, 2, 5, 2)
    assert sizes(dataset_path) == expected


def test_the_attention_filter_groups_by_mean_length():
    policy = get_full_configs().get("gqa_paged_decode_h8").create_filter_policy()
    first = {"len_indptr": 3, "num_kv_indices": 20, "num_pages": 100}
    assert policy.group(first) == policy.group({**first, "num_pages": 7})
    assert policy.group(first) != policy.group({**first, "num_kv_indices": 40})
    assert get_attention_only_configs().get("rmsnorm_h128") is None


@pytest.mark.parametrize(
    ("policy", "saved"), [("dump_all", True), (["x", "factor"], True), ("dump_int", False)]
)
def test_each_dump_policy(dataset_path, policy, saved):
    trace_sizes(dataset_path, TracingConfig(input_dump_policy=policy), 2)
    assert saved_tensors(dataset_path) == ({"x": [[1] * 4] * 2} if saved else {})


def test_a_users_policy_decides_at_the_end(dataset_path, largest_only):
    trace_sizes(dataset_path, largest_only, 2, 9, 5)
    assert sizes(dataset_path) == [9]


def test_the_adapters_follow_the_config_of_their_definition(dataset_path, flashinfer, largest_only):
    with enable_tracing(dataset_path, {"rmsnorm_h64": largest_only}):
        for rows, width in ((2, 64), (9, 64), (5, 64), (2, 128)):
            flashinfer.rmsnorm(normal(rows, width), normal(width))
    assert list(TraceSet.from_path().workloads) == ["rmsnorm_h64"]
    assert batch_sizes(dataset_path, "rmsnorm_h64") == [9]


def test_mistakes_in_a_config_are_raised_before_any_call():
    with pytest.raises(ValueError, match="Unknown filter_policy 'keep'"):
        TracingConfig(filter_policy="keep")
    with pytest.raises(TypeError, match="'k'"):
        enable_tracing(None, TracingConfig(filter_policy="keep_first_k"))


def test_a_call_that_cannot_be_traced_still_runs(dataset_path, caplog):
    trace_sizes(dataset_path, TracingConfig(input_dump_policy=["absent"]), 2, 2)
    assert caplog.text.count("invalid input name 'absent'") == 1
    assert sizes(dataset_path) == []


@pytest.mark.usefixtures("unchecked")
def test_tracing_and_apply_work_together(dataset_path):
    store(dataset_path, [marked(1)], [measured(marked(1), 2)])
    with enable_apply(), enable_tracing() as tracing:
        assert scale(ones(2), 3).max() == 4
        tracing.flush()
        assert sizes(dataset_path) == [2]


def test_an_adapter_saves_what_it_is_asked_to_before_flashinfer_overwrites_it(
    dataset_path, flashinfer
):
    x, residual = normal(2, 64), normal(2, 64)
    before = residual.tolist()
    with enable_tracing(dataset_path, TracingConfig(input_dump_policy=["residual"])):
        flashinfer.fused_add_rmsnorm(x, residual, normal(64))
    assert saved_tensors(dataset_path, "fused_add_rmsnorm_h64") == {"residual": before}
    assert residual.tolist() != before


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_fork_waits_for_a_users_policy(dataset_path, flashinfer, largest_only, monkeypatch):
    entered, left = threading.Event(), threading.Event()

    def slowly(policy, entry):
        entered.set()
        time.sleep(0.2)
        left.set()

    monkeypatch.setattr(PolicyRegistry.get_filter_policy("largest"), "submit", slowly)
    with enable_tracing(dataset_path, largest_only):
        flashinfer.rmsnorm(normal(2, 64), normal(64))
        assert entered.wait(60)
        if not (child := os.fork()):
            os._exit(not left.is_set())
        assert os.waitpid(child, 0)[1] == 0
