"""The three steps on the CPU back end, each in a process of its own."""

import json
import shutil
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

import fib_apply
from fib_apply.data import TraceSet
from tests.builders.solutions import NORM, TRITON_NORM, returning, solution
from tests.cli.commands import QUICKLY, refusal
from tests.data.samples import write
from tests.dispatch.counting import counted
from tests.tracing.calls import norm_inputs, on_the_cpu_back_end
from tests.tracing.written import lines_of

pytestmark = on_the_cpu_back_end

PLAIN, FUSED = "rmsnorm_h128_eps1e-05", "fused_add_rmsnorm_h128"
DECODE = "gqa_paged_decode_h2_kv1_d64_ps16"
# Written on flashinfer alone.
APP = """
import json, sys, torch, flashinfer

torch.manual_seed(0)
x, residual, cache = torch.randn(2, 128), torch.randn(2, 128), torch.randn(4, 2, 16, 1, 64)
x, residual, cache, weight = (t.bfloat16() for t in (x, residual, cache, torch.randn(128)))
normalised = flashinfer.rmsnorm(x, weight, eps=1e-5)
flashinfer.fused_add_rmsnorm(x, residual, weight)
wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.zeros(1 << 20, dtype=torch.uint8))
table = [torch.tensor(each, dtype=torch.int32) for each in ([0, 2], [3, 1], [9])]
wrapper.plan(*table, 2, 1, 64, 16, q_data_type=torch.bfloat16)
attended = wrapper.run(torch.randn(1, 2, 64).bfloat16(), cache)
torch.save([normalised, x, residual, attended], sys.argv[1])
print(json.dumps(sys.modules["fib_apply"].stats()))
"""
FUSED_NORM = NORM.replace("hidden_states, weight", "hidden_states, residual, weight").replace(
    "hidden_states.float()", "hidden_states.float() + residual"
)
RIGHT = NORM.format(eps=1e-5)
# Right after each call, but the next call overwrites what the application still holds.
ONE_BUFFER = f"""{RIGHT}
right, kept = run, {{}}

def run(x, weight):
    return kept.setdefault(x.shape, torch.empty_like(x)).copy_(right(x, weight))
"""
SOLUTIONS = {
    "PASSED": [
        solution("in_python", "print('chatter')" + RIGHT, PLAIN),
        solution("in_triton", TRITON_NORM.format(eps=1e-5), PLAIN, language="triton"),
        # As the public ones, it leaves the residual to the adapter.
        solution("output_only", FUSED_NORM.format(eps=1e-6), FUSED),
    ],
    "INCORRECT_NUMERICAL": [
        solution("wrong_eps", NORM.format(eps=1e-6), PLAIN),
        solution(
            "spoils_its_input", RIGHT.replace("return", "hidden_states[0] = 0; return"), PLAIN
        ),
        solution("reuses_its_output", ONE_BUFFER, PLAIN),
        solution("writes_nothing", "def run(x, weight, output): pass", PLAIN),
        solution(
            "forgets_the_residual", FUSED_NORM.format(eps=1e-6).replace("+ residual", ""), FUSED
        ),
    ],
    "INCORRECT_SHAPE": [returning("flat", "x.flatten()", PLAIN)],
    "INCORRECT_DTYPE": [returning("wide", "x.float()", PLAIN)],
    "COMPILE_ERROR": [solution("unfinished", "def run(:", PLAIN)],
    "RUNTIME_ERROR": [returning("raises", "1 / 0", PLAIN), returning("exits", "exit(0)", PLAIN)],
}


def evaluations(root, folder):
    """By definition and solution."""
    found = defaultdict(list)
    for trace in lines_of(root / folder):
        found[trace["definition"], trace["solution"]].append(trace["evaluation"])
    return dict(found)


def statuses(root, folder):
    found = evaluations(root, folder)
    return {key: {each["status"] for each in listed} for key, listed in found.items()}


def add(root, *solutions):
    dataset = TraceSet.from_path(root)
    for each in solutions:
        dataset.add_solution(each)


@pytest.fixture(scope="module")
def command(python, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def command(*arguments, **variables):
        return python("-m", "fib_apply", *arguments, FIB_CACHE_PATH=cache, **variables)

    return command


@pytest.fixture(scope="module")
def app(command, tmp_path_factory):
    """Runs the application. Returns its counters, its results and its log."""
    results = tmp_path_factory.mktemp("app") / "results.pt"

    def app(root, **variables):
        arguments = ["exec", "--cpu", "--", sys.executable, "-c", APP, results]
        finished = command(*arguments, FIB_DATASET_PATH=root, **variables)
        return json.loads(finished.stdout.splitlines()[-1]), torch.load(results), finished.stderr

    return app


@pytest.fixture(scope="module")
def traced(app, tmp_path_factory):
    """A dataset that no test changes, and stock flashinfer's results."""
    root = tmp_path_factory.mktemp("traced") / "my données"
    return SimpleNamespace(root=root, results=app(root, FIB_ENABLE_TRACING="1")[1])


@pytest.fixture(scope="module")
def measured(command, traced, tmp_path_factory):
    root = shutil.copytree(traced.root, tmp_path_factory.mktemp("measured") / "dataset")
    add(root, *(each for group in SOLUTIONS.values() for each in group))
    # A user may well have left the toggles on.
    toggles = {"FIB_ENABLE_TRACING": "1", "FIB_ENABLE_APPLY": "1"}
    finished = command("run", *QUICKLY, FIB_DATASET_PATH=root, **toggles)
    return SimpleNamespace(root=root, stdout=finished.stdout, stderr=finished.stderr)


def test_the_shipped_kernels_pass_with_both_clocks(measured):
    assert statuses(measured.root, "evidence") == {
        (PLAIN, "fib_apply.rmsnorm"): {"PASSED"},
        (FUSED, "fib_apply.rmsnorm"): {"PASSED"},
        (DECODE, "fib_apply.gqa_decode"): {"PASSED"},
    }
    found = evaluations(measured.root, "evidence")
    assert [each["fib_apply"]["rows"] for each in found[PLAIN, "fib_apply.rmsnorm"]] == [1, 2, 4]
    for evaluation in found[DECODE, "fib_apply.gqa_decode"]:
        assert {"flashinfer", "torch", "triton"} <= set(evaluation["environment"]["libs"])
        for clock in ("device", "host"):
            assert set(evaluation["fib_apply"][clock]) == {"stock", "ours", "spread"}


def test_each_solution_gets_its_verdict(measured):
    assert statuses(measured.root, "traces") == {
        (each.definition, each.name): {status}
        for status, group in SOLUTIONS.items()
        for each in group
    }


def test_the_closing_table_names_each_solution_and_each_cause(measured):
    lines = measured.stdout.splitlines()
    for status, group in SOLUTIONS.items():
        for each in group:
            told = " ".join(line for line in lines if each.name in line.split())
            assert each.definition in told
            assert ("refused" in told and status in told) == (status != "PASSED"), told
    assert "ZeroDivisionError" in measured.stdout and "chatter" not in measured.stdout
    assert "fib_apply:" not in measured.stderr and "Traceback" not in measured.stderr


def test_measuring_adds_no_workloads(traced, measured):
    before, after = (TraceSet.from_path(each.root) for each in (traced, measured))
    assert after.workloads == before.workloads and set(after.definitions) == {PLAIN, FUSED, DECODE}
    assert not after.problems


def test_flashinfer_bench_loads_the_results_and_has_each_solution_that_they_name(measured):
    theirs = pytest.importorskip("flashinfer_bench.data").TraceSet.from_path(measured.root)
    named = {trace.solution for traces in theirs.traces.values() for trace in traces}
    assert named == {each.name for group in SOLUTIONS.values() for each in group}
    assert all(map(theirs.get_solution, named))


def test_apply_serves_every_call_of_the_application_with_the_same_results(app, traced, measured):
    stats, results, log = app(measured.root, FIB_ENABLE_APPLY="1", FIB_MIN_SPEEDUP="0")
    assert (stats["hits"], stats["misses"], stats["declined"]) == (3, 0, {})
    torch.testing.assert_close(results[:3], traced.results[:3])
    torch.testing.assert_close(results[3], traced.results[3], rtol=2**-7, atol=2**-8)
    assert "fib_apply:" not in log


def test_a_refused_solution_is_not_applied_at_any_margin(
    flashinfer, measured, tmp_path, monkeypatch
):
    root = shutil.copytree(measured.root, tmp_path / "only_failures")
    shutil.rmtree(root / "evidence")
    for each in SOLUTIONS["PASSED"]:
        next(root.rglob(f"{each.name}.json")).unlink()
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    with fib_apply.enable_apply(root), counted() as calls:
        for rows in (1, 2):
            flashinfer.rmsnorm(*norm_inputs(rows), eps=1e-5)
    assert calls == {"misses": 2}


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_only_itself(command, traced, tmp_path):
    root = shutil.copytree(traced.root, tmp_path / "dataset")
    chosen = [
        returning("a_crashes", "os.kill(os.getpid(), 9)", PLAIN),
        returning("b_hangs", "time.sleep(3600)", PLAIN),
        solution("c_works", RIGHT, PLAIN),
    ]
    add(root, *chosen, solution("not_asked_for", RIGHT, PLAIN))
    names = [each.name for each in chosen]
    finished = command("run", "--local", root, "--timeout", 8, *QUICKLY, "--solutions", *names)
    verdicts = [{"RUNTIME_ERROR"}, {"TIMEOUT"}, {"PASSED"}]
    assert statuses(root, "traces") == {(PLAIN, n): v for n, v in zip(names, verdicts, strict=True)}
    assert "SIGKILL" in finished.stdout and not (root / "evidence").exists()


@pytest.mark.exhaustive
def test_a_public_dataset_is_measured_around_its_faults(command, corpus, dataset_path):
    """It was not traced here, so its reference must say which call it means."""
    for folder, suffix in (("definitions", "json"), ("workloads", "jsonl")):
        for name in ("rmsnorm_h128", "fused_add_rmsnorm_h4096"):
            (path,) = corpus.glob(f"public/{folder}/**/{name}.{suffix}")
            write(dataset_path / folder / path.name, path.read_bytes())
    before = {path: path.read_bytes() for path in dataset_path.glob("*/*")}
    later = {"uuid": "w", "axes": {"batch_size": 1}, "inputs": {}, "fib_apply": {"version": 2}}
    line = json.dumps({"definition": "fused_add_rmsnorm_h4096", "workload": later})
    (dataset_path / "workloads/torn.jsonl").write_text(f"{line[:20]}\n{line}")
    write(dataset_path / "counts/rmsnorm/fused_add_rmsnorm_h4096.json", "")
    finished = command("run", *QUICKLY, "--definitions", "fused_add_rmsnorm_h4096")
    ((key, found),) = evaluations(dataset_path, "evidence").items()
    assert key == ("fused_add_rmsnorm_h4096", "fib_apply.rmsnorm")
    assert {(each["status"], each["fib_apply"]["op"]["eps"]) for each in found} == {
        ("PASSED", 1e-5)
    }
    assert "torn.jsonl:1" in finished.stdout
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "name"), [("--definitions", "rmsnorm_h12"), ("--solutions", "fib_apply.rms")]
)
def test_a_bad_name_gets_one_line_and_nothing_is_measured(traced, flag, name):
    assert name in refusal("run", "--local", traced.root, flag, name)
    assert not (traced.root / "evidence").exists()
