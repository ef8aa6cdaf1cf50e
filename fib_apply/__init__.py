"""Trace flashinfer calls, measure faster kernels, and substitute the winners.

Importing this package patches flashinfer, now or when it is imported. The patches do nothing
until FIB_ENABLE_TRACING=1, FIB_ENABLE_APPLY=1 or the functions below switch them on.
"""

from fib_apply import settings, usage
from fib_apply.api import disable_apply, disable_tracing, enable_apply, enable_tracing, stats
from fib_apply.patching import install, uninstall

__all__ = [
    "disable_apply",
    "disable_tracing",
    "enable_apply",
    "enable_tracing",
    "install",
    "stats",
    "uninstall",
]

for _toggle, _enable in ((settings.APPLY, enable_apply), (settings.TRACING, enable_tracing)):
    if settings.toggle(_toggle):
        _enable()
        usage.watch()
install()
