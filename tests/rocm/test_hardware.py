"""Which GPU is which, with torch's device properties replaced by those of each part."""

import functools
from types import SimpleNamespace

import pytest
import torch

from fib_apply import hardware, torch_internals
from fib_apply.adapters.base import adapters
from fib_apply.bench.harness import timing
from fib_apply.data import Definition, Environment, Evaluation, Trace, TraceSet, Workload
from fib_apply.evidence.records import Clock, Evidence, installed_versions
from fib_apply.evidence.table import Table
from fib_apply.kernels.launch import catalog

MIB = 1 << 20
NORM = catalog.kernels()["fib_apply.rmsnorm"]


def instinct(name, arch, units, mib, kilohertz=2_100_000):
    return SimpleNamespace(
        name=name,
        gcnArchName=f"{arch}:sramecc+:xnack-",
        major=9,
        minor=int(arch[4]),
        multi_processor_count=units,
        total_memory=mib * MIB,
        warp_size=64,
        kilohertz=kilohertz,  # not torch's: the stand-in for HIP reports it
        L2_cache_size=4 * MIB,
    )


MI300X = instinct("AMD Instinct MI300X", "gfx942", 304, 196592)
MI325X = instinct("AMD Instinct MI325X", "gfx942", 304, 262128)
MI355X = instinct("AMD Instinct MI355X", "gfx950", 256, 294896, 2_400_000)
MI350X = instinct("AMD Instinct MI350X", "gfx950", 256, 294896, 2_200_000)
OTHERS = {
    "MI325X": MI325X,
    "MI355X": MI355X,
    "an eighth of an MI300X": instinct(MI300X.name, "gfx942", 38, 24574),
    "an eighth that sees all memory": instinct(MI300X.name, "gfx942", 38, 196592),
    "half of an MI300X": instinct(MI300X.name, "gfx942", 152, 98296),
}


@pytest.fixture
def fit(monkeypatch, flashinfer):
    """`fit(*parts)` puts these GPUs in the machine."""

    def fit(*parts, hip="7.1.0"):
        def attribute(value, number, device):
            value._obj.value = {5: parts[device].kilohertz}[number]

        monkeypatch.setattr(hardware, "_runtime", lambda: {"hipDeviceGetAttribute": attribute})
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", parts.__getitem__)
        hardware.identify.cache_clear()

    yield fit
    hardware.identify.cache_clear()


def call_on(device):
    x = SimpleNamespace(shape=torch.Size([8, 512]), dtype=torch.bfloat16, get_device=lambda: device)
    adapter = adapters()["rmsnorm"]
    return adapter.describe(adapter.read(x, None, 1e-6, None)[0])


def record_a_win(root, device, config):
    call, gpu = call_on(device), hardware.identify(device)
    clock = Clock(stock=4, ours=2, spread=(0, 0))
    facts = {"op": call.op.constants, "form": call.form, "gpu": gpu.model, "digest": NORM.digest}
    size = {"rows": call.size.rows, "length": 1, "longest": 1}
    evidence = Evidence(**facts, **size, config=config, sweep="1", device=clock, host=clock)
    evaluation = Evaluation(
        status="PASSED",
        environment=Environment(hardware=gpu.name, libs=installed_versions()),
        timestamp="2026-01-01T00:00:00+00:00",
        correctness={"max_absolute_error": 0, "max_relative_error": 0},
        performance={"latency_ms": 0.002, "reference_latency_ms": 0.02, "speedup_factor": 10},
        fib_apply=evidence.model_dump(mode="json"),
    )
    workload = Workload(uuid="w", axes={"batch_size": call.size.rows}, inputs={})
    dataset = TraceSet.from_path(root)
    dataset.add_definition(Definition.model_validate(call.op.definition()))
    dataset.add_evidence(
        [
            Trace(
                definition=call.op.name,
                workload=workload,
                solution=NORM.name,
                evaluation=evaluation,
            )
        ]
    )


def chosen(table, device):
    candidate = table.choose(call_on(device)).eager
    return candidate and candidate.config


def test_identities(fit):
    fit(MI300X, MI325X, MI355X, MI350X)
    models = [hardware.identify(index).model for index in range(4)]
    assert models[:2] == ["gfx942-304cu-192gib", "gfx942-304cu-256gib"]
    assert models[2:] == ["gfx950-256cu-288gib-2400mhz", "gfx950-256cu-288gib-2200mhz"]
    h100 = {"name": "NVIDIA H100", "major": 9, "minor": 0, "multi_processor_count": 132}
    fit(SimpleNamespace(**h100, total_memory=81079 * MIB, warp_size=32), hip=None)
    assert hardware.identify(0).model == "sm90-132cu-80gib"


@pytest.mark.parametrize("other", OTHERS)
def test_mi300x_evidence_is_not_applied_on_another_part(fit, dataset_path, caplog, other):
    fit(MI300X)
    record_a_win(dataset_path, 0, {"num_warps": 8})
    assert chosen(Table(dataset_path, 1.02), 0) == {"num_warps": 8}
    fit(OTHERS[other])
    assert chosen(Table(dataset_path, 1.02), 0) is None
    assert "fib-apply run" in caplog.text


def test_the_name_the_features_and_reserved_memory_play_no_part(fit, dataset_path):
    fit(MI355X)
    record_a_win(dataset_path, 0, {"num_warps": 8})
    same = instinct("AMD Radeon Graphics", "gfx950", 256, 294896 - 600, MI355X.kilohertz)
    same.gcnArchName = "gfx950:sramecc+:xnack+"
    fit(same)
    assert chosen(Table(dataset_path, 1.02), 0) == {"num_warps": 8}


def test_mixed_gpus_in_one_process_each_get_their_own_table(fit, dataset_path):
    fit(MI300X, MI355X, MI325X, MI300X)
    eight, two = {"num_warps": 8}, {"num_warps": 2}
    record_a_win(dataset_path, 0, eight)
    record_a_win(dataset_path, 1, two)
    table = Table(dataset_path, 1.02)
    assert [chosen(table, device) for device in (0, 1, 2, 3, 1)] == [eight, two, None, eight, two]


@pytest.mark.parametrize(
    ("part", "space"),
    [
        (MI300X, "gfx942"),
        (OTHERS["an eighth of an MI300X"], "gfx942"),
        (MI355X, "gfx950"),
        (instinct("AMD Instinct MI250X", "gfx90a", 110, 65520), "portable"),
    ],
)
def test_each_part_gets_its_search_space(fit, part, space):
    fit(part)
    gpu = hardware.identify(0)
    assert gpu.lanes == 64
    assert all(each.space(gpu.arch) == each.space(space) for each in catalog.kernels().values())


def test_timing_flushes_the_infinity_cache_and_keeps_events_outside_the_capture(fit, monkeypatch):
    fit(MI300X)
    log = []

    def noting(entry):
        return lambda *args, **kwargs: log.append(entry)

    def zeros(count, dtype=torch.float32, device=None):
        return SimpleNamespace(sum=noting(count * dtype.itemsize))

    steps = {name: noting(name) for name in ("capture_begin", "capture_end", "replay", "pool")}
    event = SimpleNamespace(record=noting("event"), elapsed_time=lambda end: 0.01)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(**steps))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "Event", lambda *args, **kwargs: event)
    monkeypatch.setattr(torch_internals, "gpu_sleep", noting("sleep"))
    monkeypatch.setattr(torch, "zeros", zeros)
    for name in ("_ballast", "_pool"):  # so that no stand-in stays in their caches
        monkeypatch.setattr(timing, name, functools.cache(getattr(timing, name).__wrapped__))

    timing.device_samples([[noting("call")]], rounds=3)

    starts = [at for at, entry in enumerate(log) if entry == "event"][::2]
    assert len(starts) >= 3
    for at in starts:
        flushed, *timed = log[at - 1 : at + 3]
        assert flushed >= 2 * 256 * MIB
        assert timed == ["event", "replay", "event"]
        assert log[:at].count("capture_begin") == log[:at].count("capture_end")


def test_the_calls_of_one_graph_rotate_through_more_cache_than_it_holds(fit):
    fit(MI300X)
    assert all(timing.cold_copies(0, mib * MIB) * mib > 256 for mib in (16, 100, 256, 1000))
