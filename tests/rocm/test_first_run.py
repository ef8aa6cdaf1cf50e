"""`fib-apply run` as the self-test on new hardware."""

import pickle

import pytest
import triton

import fib_apply
from fib_apply import settings
from fib_apply.bench import BenchmarkConfig
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.sweep import Sweep
from fib_apply.bench.scheduling import compiling, planning
from fib_apply.bench.scheduling.messages import Order
from fib_apply.bench.scheduling.selection import JobFilter
from fib_apply.candidates import by_name
from fib_apply.data import Trace, TraceSet
from fib_apply.dispatch import active
from fib_apply.kernels.launch import catalog, launcher
from tests.substitution import normal
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
QUICKLY = ["--num-trials", "1", "--iterations", "1", "--warmup-runs", "0"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kernels", "op_types"),
    [
        (["rmsnorm"], ["rmsnorm"]),
        (
            ["activation", "append", "merge", "rope"],
            ["activation", "page_append", "cascade", "rope"],
        ),
    ],
    ids=["norms", "layers"],
)
def test_a_dataset_without_workloads_gets_the_standard_ones(
    python, dataset_path, kernels, op_types
):
    solutions = [f"fib_apply.{name}" for name in kernels]
    output = python("-m", "fib_apply", "run", *QUICKLY, "--solutions", *solutions).stdout
    assert "the standard ones are measured" in output
    folders = (settings.SHIPPED_DATASET / "workloads" / name for name in op_types)
    standard = [path for folder in folders for path in folder.iterdir()]
    measured = TraceSet.from_path(dataset_path)
    assert set(measured.traces) == {path.stem for path in standard} != set()
    statuses = {t.evaluation.status.value for traces in measured.traces.values() for t in traces}
    assert statuses == {"PASSED"}
    assert not measured.workloads  # so that the next bare run is a self-test too


def test_every_standard_definition_gets_a_job_unless_it_is_too_large_to_interpret(
    flashinfer, dataset_path, monkeypatch
):
    monkeypatch.setattr(active, "choosers", [])  # a worker switches apply on for good
    bundles = JobFilter(TraceSet.from_path(dataset_path), [], []).bundles
    plans = [(each.definition, planning.plan(each, None, lambda _: None)) for each in bundles]
    monkeypatch.undo()
    active.refresh()
    assert len(plans) == len([*(settings.SHIPPED_DATASET / "definitions").rglob("*.json")])
    for definition, plan in plans:
        too_large = any("not measured on matrices" in note for note in plan.notes)
        assert bool(plan.tickets) != too_large, definition.name
        assert too_large == (definition.op_type in ("gemm", "moe"))


@pytest.fixture
def search(flashinfer, dataset_path, monkeypatch):
    """Searches gfx942's norm configurations as on a GPU, with the eager clock for both clocks."""
    with fib_apply.enable_tracing():
        flashinfer.rmsnorm(normal(1, 128), normal(128))
    (bundle,) = JobFilter(TraceSet.from_path(dataset_path), [], []).bundles
    monkeypatch.setattr(active, "choosers", [])  # a worker switches apply on for good
    (ticket,) = planning.plan(bundle, None, lambda message: None).tickets
    job = pickle.loads(ticket.job)
    order = Order(ticket.job, BenchmarkConfig(warmup_runs=0, iterations=1, num_trials=1), [])
    space = catalog.kernels()[job.name].space("gfx942")
    monkeypatch.setattr(catalog.Kernel, "space", lambda self, arch: space)
    monkeypatch.setattr(compiling, "compile_all", lambda launches: None)
    monkeypatch.setattr(
        timing,
        "device_samples",
        lambda sides, rounds, **_: timing.eager_samples(sides, 0, 1, rounds)[1],
    )
    bind = launcher.bind

    def search(errors_by_warps):
        def bind_or_fail(launches):
            if error := errors_by_warps.get(launches[0].config["num_warps"]):
                raise error
            return bind(launches)

        monkeypatch.setattr(launcher, "bind", bind_or_fail)
        monkeypatch.setattr(by_name, "_launchers", {})  # or an earlier test's would serve
        sent = []
        sweep = Sweep(job, order, sent.append)
        sweep.on_gpu = True
        outcome = sweep.run()
        evaluations = [message.evaluation for message in sent if isinstance(message, Trace)]
        return outcome, [(e.fib_apply["config"]["num_warps"], e.status, e.log) for e in evaluations]

    yield search
    monkeypatch.undo()
    active.refresh()


def test_a_configuration_that_fails_to_build_or_load_is_recorded_and_skipped(search):
    too_big = triton.OutOfResources(131072, 65536, "shared memory")
    outcome, recorded = search({4: RuntimeError("PassManager::run failed"), 16: too_big})
    failed = {warps: log for warps, status, log in recorded if status.value == "COMPILE_ERROR"}
    passed = [warps for warps, status, _ in recorded if status.value == "PASSED"]
    assert len(recorded) == 2 + len(passed)
    assert "PassManager::run failed" in failed[4]
    assert "out of resource: shared memory" in failed[16]
    assert set(passed) <= {2, 8}
    assert len(passed) >= outcome.sizes > 0
    assert outcome.remark.startswith("COMPILE_ERROR")


def test_when_every_configuration_fails_the_job_ends_with_the_reason(search):
    outcome, recorded = search(dict.fromkeys([2, 4, 8, 16], RuntimeError("no linker")))
    assert sorted(warps for warps, _, _ in recorded) == [2, 4, 8, 16]
    assert outcome.sizes == 0
    assert "no linker" in outcome.remark


def test_a_name_without_a_kernel_in_flashinfer_is_held_to_the_reference(
    search, flashinfer, monkeypatch
):
    def build():
        raise FileNotFoundError("norm.cu")

    monkeypatch.setattr(flashinfer.norm, "get_norm_module", build)
    monkeypatch.setattr(flashinfer.norm, "_USE_CUDA_NORM", True, raising=False)
    outcome, recorded = search({})
    assert outcome.by_reference and outcome.sizes == len(recorded) > 0
    assert {status for _, status, _ in recorded} == {"PASSED"}
    assert "against the reference" in outcome.remark and "norm.cu" in outcome.remark
