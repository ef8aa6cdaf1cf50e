"""The adapters of vLLM's own attention, products and expert layer, which it uses on ROCm."""

import sys

from fib_apply.adapters.hosts import Host

HOST = Host("vllm", "vllm", lazy=True)


def batch_invariant() -> bool:
    """Whether a row's bits must not depend on its batch. Our choice of a kernel does."""
    return bool(getattr(sys.modules.get("vllm.envs"), "VLLM_BATCH_INVARIANT", False))
