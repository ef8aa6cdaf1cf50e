"""SIGKILL at random moments. Chance decides where a kill lands, but never what must then hold."""

import contextlib
import itertools
import json
import random
import shutil
import time

import pytest
import safetensors.torch

import fib_apply
from fib_apply.bench import BenchmarkConfig
from fib_apply.bench.scheduling.driver import Driver
from fib_apply.cli import main
from fib_apply.data import Trace, TraceSet
from fib_apply.data.merging import DatasetMerge
from tests.bench import datasets
from tests.bench.datasets import wait_until
from tests.reliability.processes import FORK, PATIENCE_SECONDS, child
from tests.tracing.calls import Decoder, norms, on_the_cpu_back_end, trace_norms
from tests.tracing.written import calls_by_size, counts, workloads

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("flashinfer")]
GEMM = datasets.gemm()


def kills(few, many):
    return pytest.mark.parametrize("kills", [few, pytest.param(many, marks=pytest.mark.slow)])


def kill_during(work, seconds, seed):
    """`work` gets a function, which it calls when it is about to write."""
    ours, theirs = FORK.Pipe()
    with child(work, lambda: theirs.send(None)) as process, ours:
        theirs.close()
        assert ours.poll(PATIENCE_SECONDS) and ours.recv() is None
        time.sleep(random.Random(seed).uniform(0, seconds))
    assert process.exitcode in (0, -9)


def sound_state(root, before=None):
    """Every whole record and count, after checking that none of `before` has been harmed."""
    state = {}
    for path in root.rglob("*.json"):
        document = json.loads(path.read_bytes())
        if path.is_relative_to(root / "counts"):
            state |= {uuid: tally["calls"] for uuid, tally in document.items()}
        else:
            state[path] = document
    for path in root.rglob("*.jsonl"):
        # The kernel may cut the last line short. The next writer must then remove it.
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1]):
            state[path, number] = trace = json.loads(line)
            assert (root / "definitions" / path.parent.name / f"{path.stem}.json") in state
            inputs = trace["workload"]["inputs"].values()
            for blob in {root / spec["path"] for spec in inputs if "path" in spec}:
                state[blob] = blob.read_bytes()
                if blob not in (before or {}):
                    assert safetensors.torch.load(state[blob])
    for key, value in (before or {}).items():
        assert state[key] >= value if isinstance(value, int) else state[key] == value
    return state


def trace(sizes):
    decoder = Decoder(pages=256)
    for size in sizes:
        norms(1 + size % 500)
        decoder.step(*[2 ** (size % 5)] * (1 + size // 5 % 50))


@kills(8, 100)
def test_killing_a_traced_application(dataset_path, kills):
    def application(ready):
        with fib_apply.enable_tracing() as tracing:
            for size in itertools.count(4 * seed):
                trace([size])
                if size == 4 * seed:
                    ready()
                if size % 3 == 0:
                    tracing.flush()

    with fib_apply.enable_tracing():
        trace([0])
    state = sound_state(dataset_path)
    for seed in range(kills):
        kill_during(application, 0.06, seed)
        state = sound_state(dataset_path, state)
    with fib_apply.enable_tracing():  # a new workload for each file, which mends any torn line
        norms(501)
        Decoder().step(*[1] * 51)
    sound_state(dataset_path, state)
    uuids = [each["uuid"] for listed in workloads(dataset_path).values() for each in listed]
    assert uuids and len(uuids) == len(set(uuids))
    assert not TraceSet.from_path(dataset_path).problems


@kills(4, 60)
def test_killing_a_merge_and_merging_again(tmp_path, kills):
    def merge(ready):
        ready()
        DatasetMerge([source], output)

    source, start, output = (tmp_path / name for name in ("source", "start", "output"))
    for root, sizes in ((source, range(3, 40)), (start, range(6))):
        with fib_apply.enable_tracing(root):
            trace(sizes)
    shutil.copytree(start, output)
    before, began = sound_state(output), time.monotonic()
    DatasetMerge([source], output)
    seconds, undisturbed = time.monotonic() - began, sound_state(output, before)
    for seed in range(kills):
        shutil.rmtree(output)
        shutil.copytree(start, output)
        kill_during(merge, 1.5 * seconds, seed)
        interrupted = sound_state(output, before)
        DatasetMerge([source], output)
        assert sound_state(output, interrupted) == undisturbed


@kills(4, 36)
def test_killing_the_driver_while_it_stores_results(dataset_path, kills):
    """Without workers, which take seconds to start and write nothing."""

    def store(ready):
        driver = Driver(dataset, BenchmarkConfig())
        for number in itertools.count():
            driver.store(result, shipped=bool(number % 2))
            if not number:
                ready()

    dataset = TraceSet.from_path(dataset_path)
    datasets.add(dataset, GEMM, [1], {})
    evaluation = {"status": "RUNTIME_ERROR", "environment": {"hardware": "CPU"}}
    evaluation |= {"timestamp": "2026-01-01T00:00:00", "log": "several pages " * 2000}
    workload = dataset.workloads[GEMM.name][0].workload
    result = Trace(definition=GEMM.name, workload=workload, solution="any", evaluation=evaluation)
    state = sound_state(dataset_path)
    for seed in range(kills):
        kill_during(store, 0.005, seed)
        state = sound_state(dataset_path, state)
    dataset.add_traces([result])
    dataset.add_evidence([result])
    loaded = TraceSet.from_path(dataset_path)
    assert not loaded.problems and len(loaded.traces[GEMM.name]) >= kills + 2


@pytest.mark.slow
def test_killing_run_and_resuming(dataset_path):
    def results():
        return sum(path.read_bytes().count(b"\n") for path in dataset_path.glob("traces/*/*.jsonl"))

    sizes, sources = range(1, 25), {"plain": "def run(x, w): return right(x, w)"}
    datasets.add(TraceSet.from_path(dataset_path), GEMM, sizes, sources, datasets.RIGHT_GEMM)
    command = ["run", "--resume", "--warmup-runs", "1", "--iterations", "2", "--num-trials", "1"]
    state = sound_state(dataset_path)
    for seed in range(4):
        known = results()
        with child(main, command) as run:
            wait_until(lambda known=known: results() > known or not run.is_alive())
            time.sleep(random.Random(seed).uniform(0, 0.02))
        state = sound_state(dataset_path, state)
    assert main(command) == 0
    sound_state(dataset_path, state)
    traces = TraceSet.from_path(dataset_path).traces[GEMM.name]
    assert sorted(each.workload.axes["M"] for each in traces if each.is_successful()) == [*sizes]


@pytest.mark.parametrize("cut", [5, 200, -2, -1])
def test_a_workload_that_a_kill_has_torn_is_written_again(dataset_path, cut):
    trace_norms(1, 2, 3)
    (path,) = dataset_path.glob("workloads/*/*")
    first, second, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + second[:cut])
    trace_norms(1, 2, 3)
    assert path.read_bytes() == first + second + third
    stumps = [each.read_bytes() for each in path.parent.glob("*.torn")]
    assert stumps == ([] if cut == -1 else [second[:cut]])


def test_counts_reach_the_disk_while_a_server_idles_and_the_next_adds_to_them(dataset_path):
    def application():
        fib_apply.enable_tracing()
        norms(*[2] * 7)
        time.sleep(2 * PATIENCE_SECONDS)

    def written():
        with contextlib.suppress(ValueError):  # no file yet
            return counts(dataset_path, "rmsnorm_h128") == [{"calls": 7}]

    with child(application) as process:
        wait_until(written)
    assert process.exitcode == -9 and written()
    trace_norms(2)
    assert calls_by_size(dataset_path) == {2: 8}
