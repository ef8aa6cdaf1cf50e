"""Run flashinfer and Triton kernels on a machine without a GPU.

flashinfer's own Python layer runs on CPU tensors, with torch code in place of its compiled
modules. Importing this package changes nothing, and loads neither torch nor flashinfer.
"""

import functools
import importlib
import os
from types import ModuleType

import wrapt

from fib_apply.log import summarise, warn_once

__all__ = ["install", "installed"]

_PATCHES = {"triton": "_patch_triton", "flashinfer": "_modules"}
_installed = False


def install() -> None:
    """Switch this process to the CPU back end for good, before or after flashinfer's import."""
    global _installed
    if _installed:
        return
    _installed = True
    os.environ["TRITON_INTERPRET"] = "1"
    # Root packages only: while they load, submodules are incomplete or yet to be aliased.
    for package in _PATCHES:
        wrapt.register_post_import_hook(functools.partial(_patch, package), package)


def installed() -> bool:
    """Whether `install` has been called in this process."""
    return _installed


def _patch(package: str, _: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{_PATCHES[package]}").patch()
    except Exception as error:  # Raising here would fail the application's own import.
        warn_once(
            f"the CPU back end does not fit this {package} ({summarise(error)}), so its kernels "
            "may fail or be wrong on CPU tensors. Install the `cpu` extra's releases."
        )
