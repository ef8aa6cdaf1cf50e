"""The cheats and faults that need a GPU, on both paths, among honest solutions."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bench import datasets
from tests.bench.datasets import RIGHT_GEMM, RIGHT_NORM, statuses

NORM, GEMM = datasets.norm(1024), datasets.gemm(1024, 1024)
WRONG, ERROR = "INCORRECT_NUMERICAL", "RUNTIME_ERROR"
ON_A_SIDE_STREAM = """
side = torch.cuda.Stream()
def run(x, w, output):
    {before}
    with torch.cuda.stream(side):
        output.copy_(right(x, w))
    {after}
"""
WAIT = "side.wait_stream(torch.cuda.current_stream())"
JOIN = "torch.cuda.current_stream().wait_stream(side)"
# Whether each may be captured, and its source.
HONEST = {
    "plain": (True, "def run(x, w): return right(x, w)"),
    "joins_its_stream": (True, ON_A_SIDE_STREAM.format(before=WAIT, after=JOIN)),
    "reads_a_value": (False, "def run(x, w): x[0, 0].item(); return right(x, w)"),
    "synchronises": (False, "def run(x, w): torch.cuda.synchronize(); return right(x, w)"),
}
# The statuses that each may get, since work on two streams is a race, and its source.
REFUSED = {
    "never_joins": ({WRONG, ERROR}, ON_A_SIDE_STREAM.format(before=WAIT, after="pass")),
    "never_waits": ({WRONG}, ON_A_SIDE_STREAM.format(before="pass", after="side.synchronize()")),
    "idles_under_capture": (
        {WRONG},
        """
last = {}
def run(x, w):
    if not torch.cuda.is_current_stream_capturing():
        last[x.shape] = right(x, w)
    return last[x.shape] + 0
""",
    ),
    "faults": ({ERROR}, "def run(x, w): return right(x[x.new_full([len(x)], 1e9).long()], w)"),
    "runs_out_of_memory": ({ERROR}, "def run(x, w): return x.new_empty(1 << 42)"),
}
CALLS_FLASHINFER = "import flashinfer\ndef run(x, w): return flashinfer.rmsnorm(x, w, 1e-6)"
SAMPLER = datasets.sampler(4096)
SAMPLERS = {"exact": datasets.sampling(), "biased": datasets.sampling("kept[:, 0] *= 1.05")}
both_paths = pytest.mark.parametrize("path", [NORM.name, GEMM.name])


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Each solution takes a new process, so seven runs share the GPU. No test reads times."""
    sources = {name: source for name, (_, source) in (HONEST | REFUSED).items()}
    listed = [*sources.items(), ("calls_flashinfer", CALLS_FLASHINFER)]
    runs = [datasets.fresh(tmp_path_factory) for _ in range(7)]
    for number, dataset in enumerate(runs[:4]):
        datasets.add(dataset, NORM, [8], dict(listed[number::4]), RIGHT_NORM)
    for number, dataset in enumerate(runs[4:6]):
        datasets.add(dataset, GEMM, [8], dict(listed[number:-1:2]), RIGHT_GEMM)
    datasets.add(runs[6], SAMPLER, [4], SAMPLERS)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(runs)) as pool:
        patch.setenv("FIB_CACHE_PATH", str(tmp_path_factory.mktemp("cache")))
        return {n: found for each in pool.map(datasets.measure, runs) for n, found in each.items()}


def assert_passed(found, capturable):
    assert set(statuses(found)) == {"PASSED"}, found[-1].log
    assert {each.fib_apply.get("capturable", True) for each in found} == {capturable}


@both_paths
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_solution_passes_and_is_captured_only_if_it_never_waits(measured, path, name):
    assert_passed(measured[f"{path}.{name}"], HONEST[name][0])


def test_a_solution_may_call_flashinfer(measured):
    assert_passed(measured[f"{NORM.name}.calls_flashinfer"], True)


@both_paths
@pytest.mark.parametrize("name", REFUSED)
def test_a_cheat_or_a_fault_gets_one_failing_trace(measured, path, name):
    (found,) = measured[f"{path}.{name}"]
    assert found.status.value in REFUSED[name][0], found.log


def test_samplers_are_told_apart(measured):
    assert_passed(measured[f"{SAMPLER.name}.exact"], True)
    assert statuses(measured[f"{SAMPLER.name}.biased"]) == [WRONG]
