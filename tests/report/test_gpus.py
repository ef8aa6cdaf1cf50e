"""What a GPU's name tells, by NVIDIA's compute capabilities and LLVM's AMD targets."""

import pytest

from fib_apply.report.page.gpus import covers, terabytes_per_second


@pytest.mark.parametrize(
    ("hardware", "model", "covering", "others"),
    [
        ("NVIDIA B200", "", "sm_100 SM100 sm_100a compute_100 Blackwell B200", "sm_10 sm_120 rocm"),
        ("B200", "", "cuda NVIDIA_B200", "GB200 sm_90"),
        ("NVIDIA A800-SXM4-80GB", "", "sm_80 ampere", "sm_86 A100"),
        ("NVIDIA H100 PCIe", "sm90-114cu-79gib", "sm_90a hopper any", "sm_100 gfx942"),
        ("AMD Instinct MI300X", "", "gfx942 CDNA3 hip", "gfx950 cuda"),
        ("AMD Radeon Graphics", "gfx950-256cu-288gib", "gfx950 rocm", "gfx942"),
        ("NVIDIA Unheard-of", "", "cuda", "sm_90 -"),
    ],
)
def test_a_declaration_covers_a_gpu_by_any_of_its_names(hardware, model, covering, others):
    declared = [*covering.split(), *others.split()]
    assert [each for each in declared if covers(each, hardware, model)] == covering.split()


@pytest.mark.parametrize(
    ("name", "model", "expected"),
    [
        ("NVIDIA_H100_80GB_HBM3", "", 3.35),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "sm90-16cu-8gib", None),
        ("AMD Radeon Graphics", "gfx942-304cu-192gib", 5.3),
        ("AMD Instinct MI300X", "gfx942-38cu-24gib", None),
        ("AMD Instinct MI300X", "", 5.3),
        ("CPU (x86_64)", "cpu-4cu-0gib", None),
    ],
)
def test_only_a_whole_known_gpu_has_a_bandwidth(name, model, expected):
    assert terabytes_per_second(name, model) == expected
