"""A dataset's Triton solution is launched directly only where that cannot differ.

Triton's real compiler and AMD driver run on a stand-in HIP, which reports what it is given.
"""

import pytest

from fib_apply.kernels.launch import precompile
from tests.kernels.launch import solution_scenarios as scenarios

LAUNCH = "kernel[(len(x),)](x, w, y, len(x))"
DIRECT, ORDINARY = (True, True), (False, True)
# It takes 2 warps for up to 8 rows, and otherwise 1.
TUNER = """
def timed(call, quantiles):
    call()
    timed.calls = getattr(timed, "calls", 0) + 1
    return [timed.calls % 2 == (kernel.nargs["rows"] <= 8)] * 3

@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], ["rows"], do_bench=timed)"""


def run(*lines, signature="x, w"):
    return "\n    ".join([f"def run({signature}):", "y = torch.empty_like(x)", *lines, "return y"])


@pytest.fixture(scope="module")
def observe(tmp_path_factory):
    with precompile.pool(1) as pool:
        pool.submit(scenarios.start, tmp_path_factory.mktemp("hip")).result()
        yield lambda scenario, *arguments: pool.submit(scenario, *arguments).result()


@pytest.mark.parametrize(
    "body",
    [
        run(LAUNCH),
        f"def run(x, w, y):\n    {LAUNCH}",
        f"def run(*args):\n    x, w = args\n    y = x.new_empty(x.shape)\n"
        f"    {LAUNCH}\n    return y",
        "ROWS = (2, 1)\n@torch.no_grad()\n"
        + run("kernel[lambda m: (math.ceil(m['rows'] / ROWS[1]),)](x, w, rows=len(x), out=y)"),
        run("x = x.to(x.device).contiguous().view(-1, 128)", LAUNCH),
        run("for n in (0, 2):", "    kernel[(2,)](x[n:], w, y.view(2, -1)[n // 2], 2)"),
        run("kernel[(len(x),)](x.clone(), w, y, len(x))"),
    ],
    ids=["plain", "fills", "any arguments", "keywords", "views", "offsets", "scratch"],
)
def test_hip_gets_what_the_solution_itself_would_give_it(observe, body):
    assert observe(scenarios.compared, body) == [DIRECT] * 2


@pytest.mark.parametrize(
    "body",
    [
        "calls = 0\n" + run("global calls", "calls += 1", LAUNCH),
        "seen = {}\n" + run("seen[len(x)] = 1", LAUNCH),
        run("seen.append(1)", LAUNCH, signature="x, w, seen=[]"),
        run("assert not os.getenv('SLOW')", LAUNCH),
        run("assert torch.is_grad_enabled() in (0, 1)", LAUNCH),
        run("assert x.data_ptr()", LAUNCH),
        run("assert w[0].item()", LAUNCH),
        run("w = w[w > 0]", LAUNCH),
        run(LAUNCH, "try: y.mul_(2)", "except Exception: pass"),
        "ONES = torch.ones(128)\n" + run("w = ONES", LAUNCH),
    ],
    ids=[
        *("global", "dictionary", "default", "environment", "mode", "address", "value", "mask"),
        *("other maths", "tensor"),
    ],
)
def test_one_that_might_do_otherwise_next_time_runs_as_it_is(observe, body):
    assert observe(scenarios.compared, body) == [ORDINARY] * 2


def test_another_shape_or_alignment_runs_as_it_is(observe):
    outcomes = observe(scenarios.compared, run(LAUNCH), "", [(5,), (4, 1), (4,)])
    assert outcomes == [DIRECT, DIRECT, ORDINARY, ORDINARY, DIRECT]


def test_fills_and_copies_are_made_once_in_each_call(observe):
    body = run(
        "y = torch.zeros_like(x)", LAUNCH, "y[1:].add_(x[:-1])", "x.add_(x)", "y[0].fill_(3)"
    )
    x, y = observe(scenarios.result_of, body)
    assert y[1:].equal(x[:-1]) and y[0].eq(3).all()


def test_an_autotuner_takes_its_nearest_choice_under_run_and_times_nothing(observe):
    sizes = (4, 64), (4, 6, 40, 64)
    choices, threads = observe(scenarios.tuned_and_then_served, run(LAUNCH), TUNER, *sizes)
    assert choices == {"kernel 4": 1, "kernel 64": 0}
    assert threads == [[128], [128], [64], [64]]
    assert observe(scenarios.compared, run(LAUNCH), TUNER) == [DIRECT] * 2
