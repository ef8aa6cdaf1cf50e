"""From an application's calls to a dataset's workloads."""

from typing import TYPE_CHECKING

from fib_apply import lazy
from fib_apply.tracing.runtime import TracingRuntime, disable_tracing, enable_tracing

if TYPE_CHECKING:
    from fib_apply.tracing.config import TracingConfig, TracingConfigRegistry
    from fib_apply.tracing.policy import (
        FilterPolicy,
        InputDumpPolicy,
        PolicyRegistry,
        WorkloadEntry,
    )
    from fib_apply.tracing.presets import (
        get_attention_only_configs,
        get_default_configs,
        get_full_configs,
    )

__all__ = [
    "FilterPolicy",
    "InputDumpPolicy",
    "PolicyRegistry",
    "TracingConfig",
    "TracingConfigRegistry",
    "TracingRuntime",
    "WorkloadEntry",
    "disable_tracing",
    "enable_tracing",
    "get_attention_only_configs",
    "get_default_configs",
    "get_full_configs",
]
__getattr__, __dir__ = lazy.exports(globals(), [f"{__name__}.policy", f"{__name__}.presets"])
