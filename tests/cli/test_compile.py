"""`fib-apply compile`. The shipped kernels' whole sample is built and judged in tests/cdna."""

import json
import re
import sys
from unittest import mock

import pytest

from fib_apply.kernels.aot import amd_loops, amd_report, trials
from fib_apply.kernels.launch import catalog
from tests.cdna.device import is_usual
from tests.cli import faulty_kernels
from tests.cli.commands import refusal, run

FAULTY = [
    {"function": "copies"},
    {"function": "gathers", "num_warps": 16},
    {"function": "hoards", "waves_per_eu": 8},
    {"function": "dots"},
    {"function": "misaligns"},
    {"function": "nibbles"},
    {"function": "breaks"},
]


def run_on(space, *arguments):
    kernel = catalog.Kernel(faulty_kernels)
    with (
        mock.patch.object(catalog, "kernels", return_value={kernel.name: kernel}),
        mock.patch.object(catalog.Kernel, "space", return_value=space),
    ):
        return run("compile", "--jobs", "1", *arguments)


@pytest.fixture(scope="module")
def faulty():
    return run_on(FAULTY, "--arch", "gfx942", "gfx950")


def faults_of(output, arch, function):
    return set(re.findall(rf"^{arch}: {function}, configuration \d+, [^:]+: (.*)", output, re.M))


@pytest.mark.slow
def test_shipped_defaults_pass_even_where_kernels_are_interpreted(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    usual = list(filter(is_usual, trials.trials("gfx950")))
    monkeypatch.setattr(trials, "trials", lambda arch, everything: usual)
    status, output, _ = run("compile", "--arch=gfx950", "--jobs=2", "--json", tmp_path / "builds")
    assert status == 0, output
    for name in catalog.kernels():
        assert f"{name} on gfx950" in output
    assert re.search(r"VGPRs +SGPRs +LDS KiB +Spills +Waves +MFMA +Load", output)
    assert re.search(r"0 +_attend( +[\d.-]+){3} +0 +[\d.-]+ +16x16x\d+ +16", output)
    assert re.search(r"gfx950: \d+ builds with Triton \S+, 0 faults", output)
    builds = json.loads((tmp_path / "builds").read_text())
    loop = next(x["main_loop"] for x in builds if x["solution"] == "fib_apply.unplanned_decode")
    assert (loop["branches"], loop["lane_loops"]) == (1, 0) and loop["mfma"]


@pytest.mark.parametrize("arch", amd_report.ARCHITECTURES)
@pytest.mark.parametrize(
    ("function", "fault"),
    [
        ("hoards", r"spills [1-9]\d* registers, with [1-9]\d* bytes of scratch"),
        ("dots", "multiplies matrices without MFMA"),
        ("misaligns", "loads aligned rows 2 bytes at a time"),
        ("nibbles", "loads aligned rows 4 bytes at a time"),
        ("breaks", "does not compile: seeded"),
    ],
)
def test_each_fault_is_named_and_fails_the_command(faulty, arch, function, fault):
    status, output, _ = faulty
    assert status == 1
    (found,) = faults_of(output, arch, function)
    assert re.fullmatch(fault, found)
    assert not faults_of(output, arch, "copies")


def test_lds_is_held_to_each_architectures_own_limit(faulty):
    expected = "needs 131072 bytes of LDS, and gfx942 has 65536"
    assert faults_of(faulty.out, "gfx942", "gathers") == {expected}
    assert not faults_of(faulty.out, "gfx950", "gathers")


@pytest.mark.slow
def test_attention_without_a_matrix_product_fails_on_either_size_of_storage(monkeypatch):
    monkeypatch.setattr(faulty_kernels, "OPS", (faulty_kernels.Attention,))
    status, output, _ = run_on(FAULTY[:1], "--arch", "gfx942")
    assert status == 1
    assert "rmsnorm_h4096: computes gqa_paged without MFMA" in output
    assert "rmsnorm_h4096 over 2 GiB: computes gqa_paged without MFMA" in output


@pytest.mark.slow
def test_all_builds_what_the_sample_leaves_out():
    pairs = [(4, 1), (8, 2), (4, 2)]
    space = [{"function": "copies", "num_warps": warps, "num_stages": n} for warps, n in pairs]
    assert trials.sample(space) == [0, 1]
    status, output, _ = run_on(space, "--arch", "gfx942", "--all")
    assert status == 0
    assert "gfx942: 6 builds" in output


@pytest.mark.parametrize(
    ("arch", "by_registers", "waves", "lds", "occupancy"),
    [
        ("gfx942", 8, 4, 0, 8),
        ("gfx942", 8, 4, 32768, 2),
        ("gfx942", 8, 4, 32769, 1),
        ("gfx950", 8, 4, 32000, 5),
        ("gfx942", 8, 1, 65536, 0.25),
        ("gfx942", 3, 8, 0, 2),  # half a workgroup cannot be resident
        ("gfx942", 8, 4, 65537, 0),
    ],
)
def test_occupancy_counts_lds_and_whole_workgroups(arch, by_registers, waves, lds, occupancy):
    binary = amd_report.Binary("f", arch, f"; Occupancy: {by_registers}", waves, lds, False)
    assert binary.occupancy == occupancy


def test_the_main_loop_holds_its_inner_loops_and_nothing_around_it():
    assembly = """
; %bb.0:
\ts_waitcnt vmcnt(0)
.LBB0_1:                                ; =>This Loop Header: Depth=1
                                        ;     Child Loop BB0_2 Depth 2
\tv_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
\ts_barrier
.LBB0_2:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
\ts_waitcnt vmcnt(0)
\ts_cbranch_execnz .LBB0_2
; %bb.3:                                ;   in Loop: Header=BB0_1 Depth=1
\ts_cbranch_scc1 .LBB0_1
\ts_branch .LBB0_4
.LBB0_4:                                ; =>This Inner Loop Header: Depth=1
\ts_cbranch_scc1 .LBB0_4
; %bb.5:
\ts_endpgm
"""
    counts = {"instructions": 5, "branches": 2, "barriers": 1, "waits": 1, "mfma": 1}
    assert amd_loops.main_loop(assembly) == amd_loops.Loop(**counts, lane_loops=0)


def test_a_load_that_takes_the_lanes_in_turn_is_counted():
    assembly = """
.LBB0_1:                                ; =>This Loop Header: Depth=1
                                        ;     Child Loop BB0_2 Depth 2
\ts_mov_b64 s[2:3], exec
.LBB0_2:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
\tv_readfirstlane_b32 s8, v0
\tv_readfirstlane_b32 s9, v1
\ts_and_saveexec_b64 s[0:1], vcc
\tbuffer_load_dword v4, v5, s[8:11], 0 offen
\ts_xor_b64 exec, exec, s[0:1]
\ts_cbranch_execnz .LBB0_2
; %bb.3:                                ;   in Loop: Header=BB0_1 Depth=1
\ts_cbranch_scc1 .LBB0_1
"""
    assert amd_loops.main_loop(assembly).lane_loops == 1


def test_without_triton_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert re.search(r"compile needs Triton\..*`cpu` extra", refusal("compile"))
