"""Compiles launches for a named target, with no GPU, in other processes.

The binaries land in Triton's disk cache, where a later launch finds them.
"""

import contextlib
import functools
import hashlib
import importlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path
from typing import Any

import torch
import triton

from fib_apply.hardware import ALIGNMENT, BUFFER_LIMIT
from fib_apply.kernels.launch.launcher import Launch, settle_cache_key


@dataclass(frozen=True)
class Pointer:
    """All that Triton's specialisation reads of a tensor."""

    dtype: torch.dtype
    misalignment: int
    large: bool

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return BUFFER_LIMIT + self.large


@dataclass(frozen=True)
class Recipe:
    """A launch without its tensors, so that it can travel to another process."""

    module: str
    kernel: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    specialised: int  # as the launch's

    @classmethod
    def of(cls, launch: Launch) -> "Recipe":
        pointers = [
            Pointer(t.dtype, t.data_ptr() % ALIGNMENT, t.untyped_storage().nbytes() > BUFFER_LIMIT)
            for t in launch.tensors
        ]
        function, names = launch.kernel.fn, launch.kernel.arg_names[len(pointers) :]
        # Shipped kernels exempt their integers from specialisation, so only the type counts.
        scalars = [
            type(value)(2)
            if value is not None and (abs(value) < 2**31 or name in function.__annotations__)
            else value
            for name, value in zip(names, launch.scalars, strict=False)
        ]
        arguments = (*pointers, *scalars)
        return cls(
            function.__module__, function.__name__, arguments, launch.keywords, launch.specialised
        )

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(self.module), self.kernel)

    @property
    def key(self) -> str:
        """All that decides its binary, apart from Triton and the target."""
        arguments = [
            (
                x.dtype,
                n < self.specialised and (x.misalignment, x.large and bool(torch.version.hip)),
            )
            if isinstance(x, Pointer)
            else x
            for n, x in enumerate(self.arguments)
        ]
        return f"{code_digest()} {self.module} {self.kernel} {arguments} {self.keywords}"


@functools.cache
def code_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def triton_key() -> str:
    """Triton's digest of its own files, which it works out once. It has moved between releases."""
    modules = (triton.runtime.cache, triton.compiler.compiler)
    return "".join(getattr(module, "triton_key", str)() for module in modules)


def marker(target: Any, key: str) -> Path:
    """Exists once `key` is built: Triton cannot say what its cache holds without compiling it."""
    name = hashlib.sha256(f"{triton.__version__} {target} {key}".encode()).hexdigest()
    return markers() / name[:40]


def markers() -> Path:
    return Path(triton.knobs.cache.dir) / "fib_apply"


def mark(target: Any, key: str) -> None:
    with contextlib.suppress(OSError):  # a cache may be complete, and mounted read-only
        path = marker(target, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


class _AbsentDriver:
    def __init__(self, target: Any) -> None:
        self.target = target

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        return self.target  # Triton keeps a compiler for each "device"

    def get_current_stream(self, device: Any) -> int:
        return 0


def aim_at(target: Any) -> None:
    """This replaces the process's driver: never call it in a server."""
    triton.runtime.driver.set_active(_AbsentDriver(target))


def compile_for(target: Any, recipe: Recipe) -> Any:
    """Triton's compiled kernel. It calls `aim_at`."""
    aim_at(target)
    settle_cache_key(recipe.function)
    return recipe.function.warmup(*recipe.arguments, grid=(1,), **recipe.keywords)


class _Compiler(SpawnProcess):
    def start(self) -> None:
        # Triton reads this as it is imported, which is before a pool's initializer could run.
        interpret = os.environ.pop("TRITON_INTERPRET", None)
        try:
            super().start()
        finally:
            if interpret is not None:
                os.environ["TRITON_INTERPRET"] = interpret


class _Compilers(SpawnContext):
    Process = _Compiler


def pool(most: int = 16) -> ProcessPoolExecutor:
    """Processes in which kernels are compiled, even if this one interprets them."""
    return ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), most), _Compilers())
