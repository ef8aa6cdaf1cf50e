"""Tracing stops growing at its caps, and says so once."""

import gc

import pytest
import torch

import fib_apply
from fib_apply.data import files
from fib_apply.tracing import TracingConfig, tracer
from tests.records import SCALE, ones, store
from tests.tracing.calls import norms, on_the_cpu_back_end, trace_norms
from tests.tracing.written import calls_by_size, counts, workloads

pytestmark = on_the_cpu_back_end
scale = fib_apply.apply(SCALE.name)(torch.mul)


def test_the_cap_on_workloads_spans_runs_and_spares_known_shapes(dataset_path, caplog, monkeypatch):
    monkeypatch.setenv("FIB_MAX_WORKLOADS", " 3 ")
    for sizes in ((1, 2), (3, 4, 5, 1)):
        with fib_apply.enable_tracing():
            norms(*sizes)
            norms(2, width=64)
    (message,) = caplog.messages
    assert "rmsnorm_h128 has reached FIB_MAX_WORKLOADS=3" in message
    assert calls_by_size(dataset_path) == {1: 2, 2: 1, 3: 1}
    assert counts(dataset_path, "rmsnorm_h64") == [{"calls": 2}]


def test_the_cap_on_workloads_holds_for_apply(dataset_path, caplog, monkeypatch):
    store(dataset_path)
    monkeypatch.setenv("FIB_MAX_WORKLOADS", "2")
    with fib_apply.enable_tracing():
        for rows in range(1, 6):
            scale(ones(rows), 1.0)
    assert len(workloads(dataset_path)[SCALE.name]) == 2 and len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("variable", "cap", "kept"), [("FIB_MAX_WORKLOADS", "5", 5), ("FIB_MAX_BLOB_MIB", "1", 7)]
)
def test_a_config_that_keeps_every_call_copies_none_past_a_cap(
    dataset_path, caplog, monkeypatch, variable, cap, kept
):
    store(dataset_path)
    monkeypatch.setenv(variable, cap)
    x = ones(8576)  # 134 KiB

    def copies():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum(each.shape == x.shape and each is not x for each in tensors)

    before, config = copies(), TracingConfig(input_dump_policy="dump_all")
    with fib_apply.enable_tracing(None, config), files.locked(dataset_path):  # the writer waits
        for _ in range(100):
            scale(x, 1.0)
        assert copies() - before <= kept
    (message,) = caplog.messages
    assert f"{variable}={cap}" in message and len(workloads(dataset_path)[SCALE.name]) == kept


def test_the_cap_on_blobs(dataset_path, caplog, monkeypatch):
    monkeypatch.setenv("FIB_MAX_BLOB_MIB", "1")
    for rows in range(1500, 1504):  # 0.37 MiB each
        trace_norms(rows, config=TracingConfig(input_dump_policy="dump_all"))
    (message,) = caplog.messages
    assert "FIB_MAX_BLOB_MIB=1" in message
    assert len(workloads(dataset_path)["rmsnorm_h128"]) == 2
    assert len([*dataset_path.rglob("*.safetensors")]) == 2


@pytest.mark.parametrize("value", ["many", "-1"])
def test_a_cap_that_is_no_number_is_named(dataset_path, caplog, monkeypatch, value):
    monkeypatch.setenv("FIB_MAX_WORKLOADS", value)
    trace_norms(2)
    (message,) = caplog.messages
    assert repr(value) in message and workloads(dataset_path)


def test_a_full_queue_puts_shapes_off_until_they_recur(dataset_path, caplog, monkeypatch):
    monkeypatch.setattr(tracer, "MOST_WAITING", 4)
    dataset_path.mkdir()
    with fib_apply.enable_tracing() as tracing:
        with files.locked(dataset_path):
            norms(*range(1, 21))
        tracing.flush()
        assert len(workloads(dataset_path)["rmsnorm_h128"]) == 4
        for rows in range(1, 21):
            norms(rows)
            tracing.flush()
    assert counts(dataset_path, "rmsnorm_h128") == [{"calls": 2}] * 20
    assert len(caplog.messages) == 1
