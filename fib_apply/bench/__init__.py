"""Checks and times solutions: against a host's own call, or against a definition's reference."""

from typing import TYPE_CHECKING

from fib_apply import lazy

if TYPE_CHECKING:
    from fib_apply.bench.benchmark import Benchmark
    from fib_apply.bench.config import BenchmarkConfig, EvalConfig

__all__ = ["Benchmark", "BenchmarkConfig", "EvalConfig"]
__getattr__, __dir__ = lazy.exports(globals(), [f"{__name__}.config", f"{__name__}.benchmark"])
