"""`Benchmark` and the flags of `run`, as a user of flashinfer-bench writes them."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import fib_apply
from fib_apply.bench import Benchmark, BenchmarkConfig
from fib_apply.cli import main
from fib_apply.data import TraceSet, read_definitions
from tests.bench import datasets
from tests.bench.datasets import MATMUL, RIGHT_GEMM, RIGHT_NORM, evaluations, statuses
from tests.cli.commands import refusal
from tests.dispatch.counting import counted
from tests.tracing.calls import norm_inputs

NORM, GEMM = datasets.norm(), datasets.gemm()
PLAIN = "def run(x, w): return right(x, w)"
ROUGH = "def run(x, w): return right(x, w) * 1.04"
FLAGS = ["--warmup-runs", "1", "--iterations", "2", "--num-trials", "1"]
PEERS_APPLY = """
    import sys, torch, flashinfer_bench

    with flashinfer_bench.enable_apply(sys.argv[1]):
        for name, shapes in [(sys.argv[2], [(2, 128), (128,)]), (sys.argv[3], [(2, 64), (48, 64)])]:
            inputs = tuple(torch.randn(shape).bfloat16() for shape in shapes)
            flashinfer_bench.apply(name, inputs, fallback=lambda *_: print("fallback"))
    """


def test_flashinfer_benchs_example(corpus, dataset_path):
    """With a kernel that is right, but not the reference's bit for bit."""
    trace_set, name = TraceSet.from_path(dataset_path), "gemm_n128_k2048"
    sources = {"quick": PLAIN, "slow": "def run(x, w): time.sleep(0.2); return x @ w.T * 2"}
    datasets.add(trace_set, read_definitions(corpus / "public")[name], [5], sources, RIGHT_GEMM)
    config = BenchmarkConfig(warmup_runs=10, iterations=100, num_trials=5, rtol=1e-3, atol=1e-3)
    benchmark = Benchmark(trace_set, config)
    result = benchmark.run_all(save_results=True)
    benchmark.close()
    assert benchmark.get_trace_set() is trace_set
    for each in (trace_set, result, TraceSet.from_path(dataset_path)):
        best = each.get_best_trace(name)
        assert best.solution == f"{name}.quick" and best.evaluation.performance.speedup_factor > 0
        verdicts = {(t.solution.rpartition(".")[2], t.is_successful()) for t in each.traces[name]}
        assert verdicts == {("quick", True), ("slow", False), ("gemm", True)}


def test_without_saving_a_dataset_in_memory_is_measured_and_left_alone():
    dataset = TraceSet()
    datasets.add(dataset, GEMM, [1, 2], {"plain": PLAIN}, RIGHT_GEMM)
    config = BenchmarkConfig(**datasets.QUICKLY, profile_baseline=False)
    result = Benchmark(dataset, config).run_all(dump_traces=False)
    assert statuses(evaluations(result)[f"{GEMM.name}.plain"]) == ["PASSED"] * 2
    assert not dataset.traces


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A finished run that no test changes."""
    dataset, say = datasets.fresh(tmp_path_factory), "\n    print('called')\n    return "
    returns = {"destination_passing_style": False}
    exact = NORM.reference.replace("\n    return rmsnorm(", f"{say}rmsnorm(")
    datasets.add(dataset, NORM, [2], {"exact": exact, "rough": RIGHT_NORM + ROUGH}, **returns)
    exact = MATMUL.replace("\n    return ", say)
    datasets.add(dataset, GEMM, [1, 2], {"exact": exact, "rough": RIGHT_GEMM + ROUGH}, **returns)
    assert main(["run", "--local", str(dataset.root), *FLAGS]) == 0
    return SimpleNamespace(root=dataset.root, traces=TraceSet.from_path(dataset.root).traces)


@pytest.fixture
def again(first, dataset_path):
    return TraceSet.from_path(shutil.copytree(first.root, dataset_path))


@pytest.mark.slow
def test_flashinfer_benchs_apply_picks_the_users_solutions(python, first, tmp_path):
    pytest.importorskip("flashinfer_bench")
    shipped = [each for each in first.traces[NORM.name] if each.solution == "fib_apply.rmsnorm"]
    assert {"batch_size": 2} in [each.workload.axes for each in shipped]
    finished = python(PEERS_APPLY, first.root, NORM.name, GEMM.name, FIB_CACHE_PATH=tmp_path)
    assert [w for w in finished.stdout.split() if w in ("called", "fallback")] == ["called"] * 2


@pytest.mark.slow
def test_resuming_measures_exactly_what_has_no_current_evidence(again):
    def rewrite(folder, name, change):
        (path,) = again.root.glob(f"{folder}/*/{name}.jsonl")
        path.write_text("".join(change(path.read_text().splitlines(keepends=True))))

    def aged(lines):
        """The first is from another torch, and the second from another GPU."""
        older = lines[0].replace(f'"torch":"{torch.__version__}"', '"torch":"1.0.0"')
        return [older, lines[1].replace('"gpu":"', '"gpu":"other-'), *lines[2:]]

    rewrite("evidence", NORM.name, lambda lines: lines[:1])  # as if interrupted
    rewrite("traces", GEMM.name, aged)
    dataset = TraceSet.from_path(again.root)
    datasets.add_sizes(dataset, GEMM, [3])
    edited = datasets.solution(f"{NORM.name}.rough", "import torch\n" + RIGHT_NORM + PLAIN)
    dataset.add_solution(edited, replace=True)

    def resume():
        found = Benchmark(dataset, BenchmarkConfig(**datasets.QUICKLY)).run_all(resume=True).traces
        return {(t.solution, *t.workload.axes.values()) for each in found.values() for t in each}

    ladder = [size for t in again.traces[NORM.name] for size in t.workload.axes.values()]
    assert resume() == {
        *(("fib_apply.rmsnorm", size) for size in ladder if size > min(ladder)),
        *((edited.name, size) for size in ladder),
        *((f"{GEMM.name}.exact", size) for size in (1, 2, 3)),
        (f"{GEMM.name}.rough", 3),
    }
    shipped = evaluations(dataset)["fib_apply.rmsnorm"]
    assert len({each.fib_apply["sweep"] for each in shipped}) == 1  # or no range would span them
    assert resume() == set()


@pytest.mark.exhaustive
def test_loosened_tolerances_pass_a_solution_but_never_for_flashinfer(
    again, flashinfer, tmp_path, monkeypatch, capsys
):
    names = [f"{each.name}.rough" for each in (NORM, GEMM)]
    assert {statuses(evaluations(again)[name])[0] for name in names} == {"INCORRECT_NUMERICAL"}
    for folder in ("evidence", "traces"):
        shutil.rmtree(again.root / folder)
    (tmp_path / "limits.yaml").write_text("\ufeffop_type_config:\r\n  gemm: {rtol: 1e-6}\r\n")
    flags = ["--config", str(tmp_path / "limits.yaml"), "--rtol", "0.08", "--atol", "1e-3"]
    assert main(["run", *FLAGS, *flags, "--log-level", "error", "--solutions", *names]) == 0
    printed = capsys.readouterr()
    assert "serves no adapted call" in printed.out and not printed.err.strip()
    found = evaluations(TraceSet.from_path(again.root))
    for name in names:
        assert set(statuses(found[name])) == {"PASSED"}
        assert all(each.fib_apply["loosened"] for each in found[name])
        assert found[name][0].fib_apply["tolerances"] == {"rtol": 0.08, "atol": 1e-3}
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    with fib_apply.enable_apply(again.root), counted() as calls:
        flashinfer.rmsnorm(*norm_inputs(2), eps=1e-6)
    assert calls == {"misses": 1}


@pytest.mark.slow
def test_tight_tolerances_refuse_a_solution_and_spare_the_shipped_kernels(again, capsys):
    datasets.add(again, GEMM, [], {"one_step_off": ROUGH.replace("1.04", "1.005")}, RIGHT_GEMM)
    before = {path: path.read_bytes() for path in again.root.rglob("*.jsonl")}
    flags = ["--rtol", "1e-6", "--atol", "1e-6", "--no-save-results", "--use-isolated-runner"]
    names = ["fib_apply.rmsnorm", f"{GEMM.name}.one_step_off"]
    assert main(["run", *FLAGS, *flags, "--no-profile-baseline", "--solutions", *names]) == 0
    refused = [line for line in capsys.readouterr().out.splitlines() if "refused" in line]
    assert len(refused) == 1 and names[1] in refused[0]
    assert {path: path.read_bytes() for path in again.root.rglob("*.jsonl")} == before


@pytest.mark.parametrize(
    "setting",
    [
        {"iterations": 0},
        {"rtol": -1.0},
        {"required_matched_ratio": 1.5},
        {"timeout_seconds": float("inf")},
        {"definitions": "gemm"},
        {"warm_up": 1},
        {"op_type_config": {"sampling": {"extra": {"sampling_tvd_threshold": 2}}}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_wrong_setting_is_a_value_error(setting):
    with pytest.raises(ValueError):
        BenchmarkConfig(**setting)


@pytest.mark.parametrize("text", ["iterations: [", "iterations: 0", "- 1", "iteration: 5"])
def test_a_wrong_config_file_gets_one_line(tmp_path, dataset_path, text):
    (tmp_path / "run.yaml").write_text(text)
    assert "run.yaml" in refusal("run", "--config", tmp_path / "run.yaml")
    assert not dataset_path.exists()


def test_a_definitions_settings_come_before_its_op_types():
    layers = {
        "op_type_config": {"gemm": {"iterations": 7, "num_trials": 2}},
        "definition_config": {GEMM.name: {"iterations": 9}},
    }
    config = BenchmarkConfig(warmup_runs=4, **layers)
    for definition, expected in ((GEMM, (4, 9, 2)), (NORM, (4, 50, 3))):
        own = config.for_definition(definition)
        assert (own.warmup_runs, own.iterations, own.num_trials) == expected
