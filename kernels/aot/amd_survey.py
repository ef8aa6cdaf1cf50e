"""Builds trials for an AMD architecture in parallel, and judges each of their binaries."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from fib_apply.kernels.aot import amd_report
from fib_apply.kernels.aot.amd_report import Binary
from fib_apply.kernels.aot.trials import TrialBuild, has_aligned_rows
from fib_apply.kernels.launch import precompile

# FlashInfer-Trace's types of attention and of matrix products begin with these.
MATRIX_OP_TYPES = ("gqa", "mla", "gemm", "moe")


@dataclass(frozen=True)
class BuildResult:
    trial: TrialBuild
    function: str
    binary: Binary | None  # None if it does not compile
    faults: Sequence[str]


def survey(arch: str, trials: Sequence[TrialBuild], jobs: int) -> Iterator[list[BuildResult]]:
    """For each trial in turn, a finding about each of its launches."""
    gpu = amd_report.ARCHITECTURES[arch].gpu
    pool = precompile.pool(jobs)
    try:
        # Configurations that differ only in run-time limits share their binaries.
        builds: dict[str, Future[Binary]] = {}
        planned = []
        for trial in trials:
            inputs = trial.placed(trial.inputs())
            recipes = [precompile.Recipe.of(step) for step in trial.launches(gpu, inputs)[0]]
            for recipe in recipes:
                if repr(recipe) not in builds:
                    builds[repr(recipe)] = pool.submit(_build, arch, recipe)
            planned.append((trial, has_aligned_rows(inputs), recipes))
        for trial, aligned, recipes in planned:
            findings = [_judge(trial, r.kernel, builds[repr(r)], aligned) for r in recipes]
            yield _expect_mfma(findings)
    finally:
        pool.shutdown(cancel_futures=True)


def _build(arch: str, recipe: precompile.Recipe) -> Binary:
    try:
        return amd_report.build(arch, recipe)
    except Exception as error:  # some of Triton's exceptions cannot be unpickled
        reason = str(error.__cause__ or error).strip().rpartition("\n")[2]
        raise RuntimeError(reason or type(error).__name__) from None


def _judge(
    trial: TrialBuild, function: str, build: Future[Binary], aligned_rows: bool
) -> BuildResult:
    if error := build.exception():
        return BuildResult(trial, function, None, [f"does not compile: {error}"])
    faults = build.result().faults(aligned_rows, may_spill=trial.number > 0)
    return BuildResult(trial, function, build.result(), faults)


def _expect_mfma(findings: list[BuildResult]) -> list[BuildResult]:
    """Attention written without `tl.dot` looks sound one binary at a time."""
    first = findings[0]
    dotless = all(f.binary and not f.binary.multiplies_matrices for f in findings)
    # A product of the very fewest rows is meant to do without.
    plain = first.trial.case.rows <= first.trial.config.get("plain_rows", 0)
    if dotless and not plain and first.trial.op.op_type.startswith(MATRIX_OP_TYPES):
        faults = [*first.faults, f"computes {first.trial.op.op_type} without MFMA"]
        return [BuildResult(first.trial, first.function, first.binary, faults), *findings[1:]]
    return findings
