"""An AMD GPU made of Triton's compiler and the emulator, and the check of a trial on it."""

import dataclasses
import os

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode

from fib_apply.kernels.aot import amd_report, trials
from fib_apply.kernels.launch import precompile
from tests.cdna import emulator

_WIDE_FP8 = "gqa_paged_prefill_h2_kv1_d512_ps16_e4m3fnuz_fp16"
ON_TRITON_3_4 = {  # docs/rocm.md lists these
    ("gfx942", "gemm_n19_k77_bias_bf16"): "spills 2 registers",
    ("gfx942", _WIDE_FP8): "spills 5 registers",
    ("gfx950", "gqa_paged_prefill_causal_h6_kv1_d256_ps5_hnd_alibi_e4m3fn"): "gives wrong results",
    ("gfx950", _WIDE_FP8): "has no e4m3fnuz here",
    ("gfx950", "gqa_paged_decode_h4_kv1_d128_ps1_e4m3fnuz_fp16"): "has no e4m3fnuz here",
    ("gfx950", "mla_paged_prefill_causal_h2_ckv512_kpe64_ps16_e4m3fnuz"): "has no e4m3fnuz here",
}
VARIANTS = ("_sinks", "decode_fp8", "causal_fp8")  # kinds of op whose kernels others cover too


class EmulatedGpu:
    """Compiles in a process of its own, since the tests' process interprets kernels."""

    def __init__(self, arch):
        self.arch, self.gpu = arch, amd_report.ARCHITECTURES[arch].gpu
        self.compiler = precompile.pool(1)

    def build(self, launch):
        recipe = precompile.Recipe.of(launch)
        return self.compiler.submit(amd_report.build, self.arch, recipe).result()

    def run(self, launch, binary=None):
        emulator.run(binary or self.build(launch), launch.grid, [*launch.tensors, *launch.scalars])


class _PoisonEmpty(TorchFunctionMode):
    """Fresh memory often holds the previous test's right answer."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" in function.__name__:
            result.fill_(torch.nan if result.is_floating_point() else -1)
        return result


@dataclasses.dataclass
class Problem:
    """A trial with inputs, ready to launch."""

    trial: trials.TrialBuild
    inputs: dict
    expected: tuple
    launches: list
    outputs: tuple

    @classmethod
    def of(cls, trial, gpu, magnitude=1.0):
        torch.manual_seed(0)
        inputs = trial.inputs(magnitude)
        expected, placed = trial.op.reference(inputs), trial.placed(inputs)
        with _PoisonEmpty():
            return cls(trial, inputs, expected, *trial.launches(gpu, placed))

    def assert_solved(self):
        names = self.trial.op.definition()["outputs"]
        sides = (self.trial.op.comparable(self.inputs, x) for x in (self.outputs, self.expected))
        for name, output, expected in zip(names, *sides, strict=True):
            assert_within_tolerance(self.trial.op, name, output, expected)


def assert_within_tolerance(op, name, output, expected):
    output, expected = output.float(), expected.float()
    near = (output - expected).abs() <= op.tolerance(name, expected)
    right = torch.where(expected.isfinite(), near, output == expected)
    assert right.all(), f"{name} is wrong in {(~right).sum()} of {right.numel()} elements"


def check(device, trial):
    """The trial's binaries have no fault, and compute the op's reference."""
    shortfall = ON_TRITON_3_4.get((device.gpu.arch, trial.op.name))
    if shortfall and triton.__version__.startswith("3.4"):
        pytest.skip(f"Triton 3.4 {shortfall}")
    # Over a kernel's trials, each problem meets several of the op's input scales.
    magnitudes = trial.op.magnitudes
    magnitude = magnitudes[(2 * trial.number + trial.large) % len(magnitudes)]
    problem = Problem.of(trial, device.gpu, magnitude)
    for launch in problem.launches:
        binary = device.build(launch)
        faults = binary.faults(trials.has_aligned_rows(problem.inputs), trial.number > 0)
        assert not faults, f"{binary.name}: {faults}"
        device.run(launch, binary)
    problem.assert_solved()


def trials_for(arch):
    """The sample of `fib-apply compile`. ALL_CONFIGURATIONS=1 is the counterpart of its `--all`."""
    chosen = trials.trials(arch, everything=os.environ.get("ALL_CONFIGURATIONS") == "1")
    return [pytest.param(trial, id=_label(trial), marks=_tier(trial, arch)) for trial in chosen]


def _tier(trial, arch):
    """CI has time for the defaults, on one size of storage for each architecture."""
    if trial.number or trial.large != (arch == "gfx942"):
        return [pytest.mark.exhaustive]
    if trial.op.kind.endswith(VARIANTS):
        brief = arch == "gfx942" and "paged_prefill" not in trial.op.kind
        return [pytest.mark.slow if brief else pytest.mark.exhaustive]
    if hasattr(trial.op, "fp8_dtype"):  # these take several times as long to build
        first = trial.case == trial.op.samples()[0][1] and trial.op.fp8_dtype
        return [pytest.mark.slow if first else pytest.mark.exhaustive]
    return [] if is_usual(trial) else [pytest.mark.slow]


def is_usual(trial):
    """The default configuration, on the kernel's first sample of its first and last ops."""
    kernel, kinds = trial.kernel, trial.kernel.module.OPS
    firsts = [next(p for p in kinds[n].samples() if kernel.serves(p[0])) for n in (0, -1)]
    return trial.number == 0 and (trial.op, trial.case) in firsts


def _label(trial):
    configuration = f"config{trial.number}" if trial.number else "default"
    storage = "large" if trial.large else "small"
    return f"{trial.kernel.stem}-{configuration}-{trial.op.name}-{storage}"
