"""Puts the adapters in place when flashinfer is imported, and takes them out again."""

import sys
import threading

import wrapt

from fib_apply.log import summarise, warn_once

_lock = threading.RLock()
_wanted = False


def install() -> None:
    """Patch flashinfer now, or when it is imported. `import fib_apply` has done this already."""
    global _wanted
    with _lock:
        if _wanted:
            return
        _wanted = True
    # The root package, since the ROCm port swaps submodules at the end of its import.
    wrapt.register_post_import_hook(_patch, "flashinfer")


def uninstall() -> None:
    """Restore flashinfer's own functions. A wrapper that somebody still holds passes calls on."""
    global _wanted
    with _lock:
        _wanted = False
        if targets := sys.modules.get(f"{__name__}.targets"):
            targets.restore()


def _patch(_: object) -> None:
    with _lock:
        if not _wanted:
            return
        try:
            from fib_apply.patching import targets

            targets.patch()
        except Exception as error:  # Raising would fail the application's own import.
            warn_once(f"flashinfer runs unmodified, since patching it failed: {summarise(error)}")
