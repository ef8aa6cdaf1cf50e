"""Finds compilers where torch and tvm-ffi will look for them, and says which one is missing."""

import importlib.util
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from fib_apply.builders.errors import BuildError

# The compiler, the variables that name its installation, and the usual place of that.
_PLATFORMS = {
    "cuda": ("nvcc", ("CUDA_HOME", "CUDA_PATH"), "/usr/local/cuda"),
    "hip": ("hipcc", ("ROCM_HOME", "ROCM_PATH"), "/opt/rocm"),
}
_LIBRARIES = {("cublas", "cuda"): ["-lcublas", "-lcublasLt"], ("hipblas", "hip"): ["-lhipblas"]}


def home(platform: str) -> Path:
    compiler, variables, usual = _PLATFORMS[platform]
    if named := next(filter(None, map(os.environ.get, variables)), None):
        return Path(named)
    # What is on PATH may be a link or a script, away from the installation.
    found = shutil.which(compiler)
    folders = [*([Path(found).resolve().parents[1]] if found else []), Path(usual)]
    return next((each for each in folders if any(each.glob(f"include/{platform}*"))), folders[0])


def require(platform: str | None, by_torch: bool) -> None:
    """`platform` is None for code that runs only on the host."""
    for program, remedy in (
        (os.environ.get("CXX", "c++").split()[0], "install a C++ compiler, or set CXX"),
        ("ninja", "`pip install ninja`, and put it on PATH"),
    ):
        if not shutil.which(program):
            raise BuildError(f"the toolchain is missing: {program} was not found; {remedy}")
    if platform is None:
        return
    compiler, (variable, _), _ = _PLATFORMS[platform]
    if not (home(platform) / "bin" / compiler).exists():
        raise BuildError(
            f"the toolchain is missing: {compiler} was not found; install it, or set {variable}"
        )
    if by_torch and not getattr(torch.version, platform):
        raise BuildError(
            f"the toolchain is missing: torch {torch.__version__} has no {platform.upper()} support"
        )


def flags(names: Sequence[str], platform: str | None) -> tuple[list[str], list[str]]:
    """Include folders and linker flags, given the names of a solution's dependencies."""
    names = [re.split(r"[^\w-]", name.strip())[0].lower() for name in names]  # without versions
    libraries = [flag for name in names for flag in _LIBRARIES.get((name, platform or ""), ())]
    includes = []
    if "cutlass" in names and (spec := importlib.util.find_spec("flashinfer")) and spec.origin:
        bundled = Path(spec.origin).parent / "data" / "cutlass"
        includes = [str(bundled / "include"), str(bundled / "tools" / "util" / "include")]
    if platform:  # both bindings take the compiler's place on PATH for the installation
        includes += map(str, {*home(platform).glob("include")} - {Path("/usr/include")})
        libraries += [f"-L{folder}" for folder in home(platform).glob("lib*")]
    return includes, libraries
