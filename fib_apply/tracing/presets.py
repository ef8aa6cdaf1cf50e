"""Ready-made tracing configs, and the built-in policies."""

from fib_apply.tracing.config import TracingConfig, TracingConfigRegistry
from fib_apply.tracing.policy import (
    AttentionFilterPolicy,
    DumpAllPolicy,
    DumpIntPolicy,
    DumpNonePolicy,
    KeepAllPolicy,
    KeepFirstKByAxesPolicy,
    KeepFirstKPolicy,
    KeepFirstPolicy,
    KeepNonePolicy,
)

__all__ = [
    "AttentionFilterPolicy",
    "DumpAllPolicy",
    "DumpIntPolicy",
    "DumpNonePolicy",
    "KeepAllPolicy",
    "KeepFirstKByAxesPolicy",
    "KeepFirstKPolicy",
    "KeepFirstPolicy",
    "KeepNonePolicy",
    "get_attention_only_configs",
    "get_default_configs",
    "get_full_configs",
]


class _WithAttention(TracingConfigRegistry):
    def get(self, def_name: str) -> TracingConfig | None:
        if def_name.startswith(("gqa_", "mla_")) and def_name not in self.per_definition:
            return TracingConfig(filter_policy="attention")
        return super().get(def_name)


def get_default_configs() -> TracingConfigRegistry:
    """Every call of every definition."""
    return TracingConfigRegistry(default=TracingConfig())


def get_full_configs() -> TracingConfigRegistry:
    """One workload for each mean length of attention, and for each size of anything else."""
    return _WithAttention(default=TracingConfig(filter_policy="keep_first_k_by_axes"))


def get_attention_only_configs() -> TracingConfigRegistry:
    return _WithAttention()
