"""What `run` exits with, what it measures again, and which settings it refuses."""

import pytest

import fib_apply
from fib_apply.bench import Benchmark, BenchmarkConfig
from fib_apply.bench.scheduling.resuming import settled
from fib_apply.data import EvaluationStatus, TraceSet
from fib_apply.errors import UserError
from tests.bench import datasets
from tests.bench.datasets import RIGHT_GEMM, RIGHT_NORM, evaluations, statuses
from tests.cli.commands import QUICKLY, output, refusal, run
from tests.dispatch.counting import counted
from tests.records import marked, measured
from tests.tracing.calls import norm_inputs

NORM, GEMM = datasets.norm(), datasets.gemm()


@pytest.mark.slow
def test_a_run_fails_until_a_missing_module_is_there(flashinfer, tmp_path, monkeypatch):
    dataset = TraceSet.from_path()
    early = "import latecomer\ndef run(x, w): return right(x, w)"
    late = "def run(x, w):\n    import latecomer\n    return right(x, w)"
    datasets.add(dataset, NORM, [2], {"early": early}, RIGHT_NORM)
    datasets.add(
        dataset, GEMM, [2], {"late": late, "wrong": "run = lambda x, w: 1 / 0"}, RIGHT_GEMM
    )
    command = ["run", "--resume", *QUICKLY, "--solutions", *datasets.own(dataset)]
    status, _, complaint = run(*command)
    assert status == 1 and complaint.endswith(f"nothing in {dataset.root} passed\n")

    (tmp_path / "latecomer.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    output(*command)
    found = {name: statuses(each) for name, each in evaluations(TraceSet.from_path()).items()}
    assert found == {
        f"{NORM.name}.early": ["COMPILE_ERROR", "PASSED", "PASSED", "PASSED"],
        f"{GEMM.name}.late": ["RUNTIME_ERROR", "PASSED"],
        f"{GEMM.name}.wrong": ["RUNTIME_ERROR"],
    }
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    with fib_apply.enable_apply(dataset.root):
        flashinfer.rmsnorm(*norm_inputs(2), eps=1e-6)
        fib_apply.wait_for_builds()  # a thread imports it
        with counted() as calls:
            flashinfer.rmsnorm(*norm_inputs(2), eps=1e-6)
    assert calls == {"hits": 1}


@pytest.mark.parametrize(
    ("status", "log", "stands"),
    [
        ("COMPILE_ERROR", "BuildError: the toolchain is missing: nvcc was not found", False),
        ("COMPILE_ERROR", "BuildError: SyntaxError: invalid syntax", True),
        ("RUNTIME_ERROR", "OutOfMemoryError: tried to allocate 2 GiB", False),
        ("RUNTIME_ERROR", "the worker died of signal SIGKILL", False),
        ("RUNTIME_ERROR", "the worker died of signal SIGSEGV", True),
        ("TIMEOUT", "no answer in 8 s", False),
        ("TIMEOUT", "no answer in 300 s", True),
        ("INCORRECT_SHAPE", "WrongShape: MemoryError is not a tensor", True),
    ],
)
def test_only_a_failure_that_the_machine_may_have_caused_is_tried_again(status, log, stands):
    passed, failed = measured(marked(1), 1), measured(marked(1), 2, ratio=None)
    failed.evaluation.status, failed.evaluation.log = EvaluationStatus(status), log
    assert settled([passed, failed], 300, shipped=False) == [passed, *[failed] * stands]
    assert settled([passed, failed], 300, shipped=True) == [passed, failed]
    mended = measured(marked(1), 2, sweep="2026-02-02")
    assert mended in settled([failed, mended], 300, shipped=False)


def test_an_override_beats_every_level_of_a_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "rtol: 0.5\nop_type_config: {gemm: {rtol: 0.4, atol: 0.3}}\n"
        f"definition_config: {{{GEMM.name}: {{iterations: 9, extra: {{timeout_seconds: 1}}}}}}"
    )
    config = BenchmarkConfig.from_yaml(
        tmp_path / "c.yaml", rtol=0.1, iterations=50, timeout_seconds=7
    ).for_definition(GEMM)
    assert (config.rtol, config.atol, config.iterations) == (0.1, 0.3, 50)
    assert config.timeout_seconds == 7


@pytest.mark.parametrize(
    ("table", "name", "meant"),
    [("op_type_config", "RMSNorm", "rmsnorm"), ("definition_config", "rmsnorm_128", NORM.name)],
)
def test_a_mistyped_name_in_the_settings_is_refused(tmp_path, table, name, meant):
    (tmp_path / "c.yaml").write_text(f"{table}: {{{name}: {{rtol: 0.001}}}}")
    line = refusal("run", "--config", tmp_path / "c.yaml")
    assert repr(name) in line and f"Did you mean {meant}" in line
    with pytest.raises(UserError, match=name):
        Benchmark(TraceSet(), BenchmarkConfig(**{table: {name: {}}})).run_all()


@pytest.mark.parametrize(
    ("folder", "command"),
    [
        pytest.param("traces", ["run", *QUICKLY], marks=pytest.mark.slow),
        ("evidence", ["tune", "--", "true"]),
        ("solutions", ["add", "k.py", "--definition", GEMM.name]),
    ],
)
def test_a_linked_folder_gets_one_line(tmp_path, monkeypatch, folder, command):
    dataset = TraceSet.from_path()
    datasets.add(dataset, GEMM, [1], {"plain": datasets.MATMUL} if folder == "traces" else {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(datasets.MATMUL)
    (tmp_path / "elsewhere").mkdir()
    (dataset.root / folder).symlink_to(tmp_path / "elsewhere")
    line = refusal(*command)
    assert folder in line and "leads outside the dataset" in line
    assert not any((tmp_path / "elsewhere").iterdir())
