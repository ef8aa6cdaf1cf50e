"""`fib-apply compile` on a dataset's own solutions, written as the public ones are."""

import re

import pytest

from fib_apply.data import Definition, TraceSet
from fib_apply.ops.gqa_decode import GqaDecode
from tests.bench import datasets
from tests.builders.solutions import NORM, solution
from tests.cli.commands import refusal, run
from tests.data.samples import write

KERNELS = """
import os, time, torch, triton
import triton.language as tl

@triton.jit
def copy(x, y, rows, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(y + at, tl.load(x + at, mask=tl.program_id(0) < rows))

@triton.jit
def gather(x, y, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    tl.store(y + at, tl.gather(row, tl.load(y + at).to(tl.int32), 0))

@triton.jit
def hoard(x, y, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    tl.store(y + at, row / tl.sum(row))

def run(*args, **kwargs):
    x, weight = args
    if not torch.cuda.is_available():
        raise RuntimeError("no GPU")
    x = x.cuda().to("cuda:0")
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    assert y.is_cuda and torch.cuda.get_device_properties(x.device).warp_size == 64
    print("chatter")
    {}
    torch.cuda.synchronize()
    return y
"""
CONFIGS = "[triton.Config({'WIDTH': 128}, num_warps=warps) for warps in (32, 2)]"
LAUNCHES = {
    "sound": "copy[(len(x),)](x, y, len(x), WIDTH=128, num_warps=2)",
    "faulty": "gather[(1,)](x, y, 32768, num_warps=16); "
    "hoard[(1,)](x, y, 32768, waves_per_eu=8); copy[(1,)](x, y, 2, 100)",
    "tuned": f"triton.autotune({CONFIGS}, [])(copy)[(1,)](x, y, 2)",
    "raises": "x[999999]",
    "hangs": "time.sleep(3600)",
}


def compiled(root, *arguments):
    return run("compile", "--local", root, "--jobs", "1", *arguments)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    dataset = datasets.fresh(tmp_path_factory)
    datasets.add(dataset, datasets.norm(), [1, 2, 3, 5, 16], {})
    for name, launch in LAUNCHES.items():
        dataset.add_solution(solution(name, KERNELS.format(launch), language="triton"))
    dataset.add_solution(solution("in_torch", NORM.format(eps=1e-6)))
    dataset.add_solution(solution("in_tilelang", "import tilelang", language="tilelang"))
    return dataset.root


@pytest.mark.slow
def test_a_sound_solution_is_built_for_each_kind_of_size(root, capfd):
    status, output, _ = compiled(root, "--arch", "gfx950", "--solutions", "sound", "in_tilelang")
    assert status == 0, output
    assert re.search(r"sound on gfx950(?s:.*)\n +0 +copy( +[\d-]+){2} +0 +0 +8 +2 ", output), output
    assert "0: WIDTH=128 num_warps=2" in output and "in_tilelang is in tilelang" in output
    assert re.search(r"gfx950: 2 builds with Triton \S+, 0 faults", output)
    assert "chatter" not in capfd.readouterr().out and not TraceSet.from_path(root).traces


@pytest.mark.exhaustive
def test_each_fault_is_named_for_each_architecture(root):
    status, output, _ = compiled(root, "--solutions", "faulty")
    pattern = r"^(gfx\d+): faulty: (\w+), configuration \d, batch_size=1: (.*)"
    found = re.findall(pattern, output, re.M)
    faults = {(arch, function): fault for arch, function, fault in found}
    assert status == 1 and len(found) == 5, output
    assert faults["gfx942", "gather"] == "needs 131072 bytes of LDS, and gfx942 has 65536"
    for arch in ("gfx942", "gfx950"):
        assert re.match(r"spills [1-9]", faults[arch, "hoard"])
        assert re.match(r"does not compile: .*power of 2, at `at = tl", faults[arch, "copy"])


@pytest.mark.slow
def test_an_autotuner_needs_one_configuration_that_fits(root):
    status, output, _ = compiled(root, "--arch", "gfx942", "--solutions", "tuned")
    assert status == 0, output
    assert re.search(r"Note: tuned: copy, configuration 0.*: has 32 warps", output)
    assert "1: WIDTH=128 num_warps=2" in output


@pytest.mark.exhaustive
def test_an_error_or_a_hang_costs_only_itself(root):
    names = ["hangs", "raises", "sound", "in_torch"]
    status, output, _ = compiled(root, "--arch", "gfx942", "--timeout", "20", "--solutions", *names)
    assert status == 1 and "sound on gfx942" in output
    assert "gfx942: hangs: its process crashed, or one step took over 20 s" in output
    assert re.search(r"gfx942: raises: stops at batch_size=1: IndexError.*\(main.py:30\)", output)
    assert "in_torch launches no Triton kernel" in output


@pytest.mark.exhaustive
@pytest.mark.parametrize("workloads", ["standard", "without blobs"])
def test_attention_gets_real_indices_and_a_large_cache(dataset_path, corpus, workloads):
    definition = Definition(**GqaDecode("bfloat16", 32, 8, 128, 1).definition())
    source = KERNELS.partition("def run")[0] + (
        "def run(q, k_cache, v_cache, indptr, indices, scale, output, lse):\n"
        "    assert indptr[-1].item() == len(indices)\n"
        "    copy[(1,)](k_cache, output, 2, 128)\n"
    )
    dataset = TraceSet.from_path()
    dataset.add_definition(definition)
    dataset.add_solution(solution("decode", source, definition.name, language="triton"))
    if workloads == "without blobs":
        (path,) = corpus.glob(f"public/workloads/*/{definition.name}.jsonl")
        write(dataset.workloads_path / path.name, path.read_bytes())
    status, output, _ = compiled(dataset_path, "--arch", "gfx942")
    assert status == 0 and "gfx942: 2 builds" in output, output


def test_a_solution_in_another_language_alone_is_refused(root):
    complaint = refusal("compile", "--local", root, "--solutions", "in_tilelang")
    assert "has no such solution in Triton" in complaint
