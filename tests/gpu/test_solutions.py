"""Outside Triton solutions through `run` and apply: direct launches, tuning, and far pages."""

import json

from fib_apply.data import TraceSet
from tests.builders.solutions import TRITON_ADD_NORM, TRITON_NORM, solution

APPLICATION = """
    import json, fib_apply, flashinfer, torch, triton
    from tests.attention import assert_output
    from tests.servers.stand_ins.server_maths import norm
    from tests.substitution import normal

    triton.testing.do_bench = None  # so that tuning would fail the solution
    for _ in range(6):
        x, residual, weight = normal(8, 512), normal(8, 512), normal(512)
        assert_output(flashinfer.rmsnorm(x, weight), norm(x, weight, 1e-6))
        total = x.double() + residual.double()
        flashinfer.fused_add_rmsnorm(x, residual, weight)
        assert_output(x, norm(total, weight, 1e-6))
        assert_output(residual, total)
        fib_apply.wait_for_builds()
    print(json.dumps(fib_apply.stats()["adapters"]))
    """
TUNER = "@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 4)], ['WIDTH'])\n@triton.jit"
DECODE = """
    import fib_apply, flashinfer
    from tests.attention import Problem
    problem = Problem((5, 9), heads=4, kv_heads=1)
    problem.planned().run(problem.q, problem.cache)
    """


def verdicts(path):
    found = {}
    for trace in (each for own in TraceSet.from_path(path).traces.values() for each in own):
        found.setdefault(trace.solution, []).append(trace.evaluation)
    return found


def test_a_tuned_norm_and_one_in_place_serve_with_no_tuning_in_the_call(python, dataset_path):
    python(APPLICATION, FIB_ENABLE_TRACING=1)
    dataset, tuned = TraceSet.from_path(dataset_path), TRITON_NORM.replace("@triton.jit", TUNER)
    dataset.add_solution(solution("tuned", tuned.replace("{eps}", "1e-6"), "rmsnorm_h512"))
    added = solution("added", TRITON_ADD_NORM, "fused_add_rmsnorm_h512", fib_apply_in_place=True)
    dataset.add_solution(added)
    report = python("-m", "fib_apply", "run", "--num-trials", 1, "--solutions", "tuned", "added")
    found = verdicts(dataset_path)
    assert {x.status.value for each in found.values() for x in each} == {"PASSED"}, report.stdout
    assert found["tuned"][0].fib_apply["tuned"].keys() == {"kernel 512"}
    served = python(APPLICATION, FIB_ENABLE_APPLY=1, FIB_MIN_SPEEDUP=0)
    stats = json.loads(served.stdout)
    assert all(stats[name]["hits"] >= 3 for name in ("rmsnorm", "fused_add_rmsnorm")), stats
    assert "failed" not in served.stderr


def test_offsets_of_32_bits_are_caught_on_far_pages(python, dataset_path):
    python(DECODE, FIB_ENABLE_TRACING=1)
    dataset = TraceSet.from_path(dataset_path)
    (name,) = dataset.workloads
    source = dataset.definitions[name].reference + (
        "\nexact = run\n"
        "def run(q, k, v, indptr, indices, *rest):\n"
        "    wrapped = (indices * k.stride(0)).long() % 2**32 // k.stride(0)\n"
        "    return exact(q, k, v, indptr, wrapped.int(), *rest)\n"
    )
    dataset.add_solution(solution("narrow", source, name, destination_passing_style=False))
    python("-m", "fib_apply", "run", "--num-trials", 1, "--solutions", "narrow", check=False)
    failure = verdicts(dataset_path)["narrow"][-1]  # it needs 18 GiB
    assert failure.status.value == "INCORRECT_NUMERICAL" and "page" in failure.log, failure.log
