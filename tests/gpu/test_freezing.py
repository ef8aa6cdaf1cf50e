"""A frozen dataset, served from empty caches and without a C compiler."""

import json
import shutil

import pytest

from fib_apply import hardware, settings
from fib_apply.errors import BUILDING

APPLICATION = """
    import json, sys, fib_apply, flashinfer, torch, triton
    from fib_apply.kernels.launch import background
    from tests.attention import Problem, assert_output
    from tests.substitution import normal

    compiled, rows = [], int(sys.argv[1])
    triton.knobs.compilation.listener = lambda **facts: compiled.append(not facts["cache_hit"])
    problem = Problem((700,) * rows, heads=32, kv_heads=8, spare_pages=1000)
    wrapper = problem.planned(problem.wrapper(graph=True, use_tensor_cores=True))
    gates, weight = normal(rows, 2 * 14336), normal(4096)
    fib_apply.wait_for_builds()  # as a server loads its weights meanwhile

    def step():
        x = flashinfer.silu_and_mul(gates)[:, :4096].contiguous()
        q = flashinfer.rmsnorm(x, weight, 1e-5).view(rows, 32, 128)
        return q, wrapper.run(q, problem.cache)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        problem.q, output = step()
    graph.replay()
    assert_output(output, problem.exact()[0])
    fib_apply.wait_for_builds()
    facts = {"compiled here": sum(compiled), "server": bool(background._client.server)}
    print(json.dumps(fib_apply.stats() | facts))
    """


def binaries(folder):
    return {x.parent.name for x in folder.rglob("*") if x.suffix in (".cubin", ".hsaco", ".so")}


@pytest.mark.slow
@pytest.mark.usefixtures("flashinfer")
def test_it_gives_every_hit_at_once_and_compiles_nothing(python, dataset_path, tmp_path):
    if hardware.identify(hardware.default_index()).model != "sm90-132cu-80gib":
        pytest.skip("it borrows the shipped evidence")
    python(APPLICATION, 16, FIB_ENABLE_TRACING=1)
    for path in dataset_path.glob("workloads/*/*.jsonl"):
        place = "evidence" / path.relative_to(dataset_path / "workloads")
        if (settings.SHIPPED_DATASET / place).exists():
            (dataset_path / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(settings.SHIPPED_DATASET / place, dataset_path / place)
    frozen = python("-m", "fib_apply", "freeze", "--output", tmp_path / "frozen")
    print(frozen.stdout, frozen.stderr)
    shutil.unpack_archive(next(tmp_path.glob("frozen/binaries/*.zip")), tmp_path / "unpacked")
    caches = {name: tmp_path / "new" / name for name in ("TRITON_CACHE_DIR", "FIB_CACHE_PATH")}
    given = {"FIB_DATASET_PATH": tmp_path / "frozen", "FIB_ENABLE_APPLY": 1, "CC": "/absent"}
    stats = json.loads(python(APPLICATION, 12, **given, **caches).stdout)  # another batch size
    print(stats)
    assert (stats["compiled here"], stats["server"]) == (0, False)
    assert binaries(tmp_path / "new") == binaries(tmp_path / "unpacked")
    assert BUILDING not in stats["declined"] and stats["hits"] >= 3
