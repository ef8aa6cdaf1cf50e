"""Trace flashinfer calls, measure faster kernels, and substitute the winners.

Importing this package patches flashinfer, now or when it is imported. The patches do nothing
until FIB_ENABLE_TRACING=1, FIB_ENABLE_APPLY=1 or the functions below switch them on.
"""

import logging
import os
from typing import TYPE_CHECKING

from fib_apply import lazy, log, settings, usage
from fib_apply.api import stats, wait_for_builds
from fib_apply.apply import apply, disable_apply, enable_apply
from fib_apply.patching import install, uninstall
from fib_apply.ray_env import ray_runtime_env
from fib_apply.tracing import disable_tracing, enable_tracing

if TYPE_CHECKING:
    from fib_apply.agents import FFI_PROMPT, FFI_PROMPT_SIMPLE
    from fib_apply.apply.config import ApplyConfig, ApplyConfigRegistry
    from fib_apply.bench import Benchmark, BenchmarkConfig
    from fib_apply.data import (
        AxisConst,
        AxisVar,
        BuildSpec,
        Correctness,
        Definition,
        Environment,
        Evaluation,
        EvaluationStatus,
        Performance,
        RandomInput,
        SafetensorsInput,
        Solution,
        SourceFile,
        SupportedLanguages,
        TensorSpec,
        Trace,
        TraceSet,
        Workload,
    )
    from fib_apply.tracing.config import TracingConfig, TracingConfigRegistry

__all__ = [
    "FFI_PROMPT",
    "FFI_PROMPT_SIMPLE",
    "ApplyConfig",
    "ApplyConfigRegistry",
    "AxisConst",
    "AxisVar",
    "Benchmark",
    "BenchmarkConfig",
    "BuildSpec",
    "Correctness",
    "Definition",
    "Environment",
    "Evaluation",
    "EvaluationStatus",
    "Performance",
    "RandomInput",
    "SafetensorsInput",
    "Solution",
    "SourceFile",
    "SupportedLanguages",
    "TensorSpec",
    "Trace",
    "TraceSet",
    "TracingConfig",
    "TracingConfigRegistry",
    "Workload",
    "apply",
    "disable_apply",
    "disable_tracing",
    "enable_apply",
    "enable_tracing",
    "install",
    "ray_runtime_env",
    "stats",
    "uninstall",
    "wait_for_builds",
]
__getattr__, __dir__ = lazy.exports(
    globals(),
    [f"{__name__}.{name}" for name in ("data", "apply", "tracing", "agents", "bench")],
)

if _level := settings.log_level():
    log.show(_level)
    if _level <= logging.INFO:
        from fib_apply.report import tally as _tally

        _tally.report_at_exit()
if settings.toggle(settings.METRICS):
    from fib_apply.report import metrics as _metrics

    _metrics.publish_once_called()
settings.warn_of_unknown_variables()
for _toggle, _enable in ((settings.APPLY, enable_apply), (settings.TRACING, enable_tracing)):
    if settings.toggle(_toggle):
        _enable()
        usage.watch()
if _folder := os.environ.get(settings.STEPS):
    from fib_apply.tracing import steps as _steps

    _steps.watch(_folder)
if settings.toggle(settings.AUTOTUNE):
    from fib_apply import autotune as _autotune

    _autotune.enable()
install()
