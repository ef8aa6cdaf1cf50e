"""The adapters of torch's linear and `_scaled_mm`."""

from fib_apply import settings
from fib_apply.adapters.hosts import Host

HOST = Host("torch", "torch", settings.PATCH_TORCH, required=True)
