"""Others that patch the same functions: flashinfer's trace_apply, and flashinfer-bench."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from fib_apply.log import warn_once

TRACE_APPLY, BENCH = "flashinfer's own trace_apply", "flashinfer-bench"


def patcher_of(function: object) -> str | None:
    if getattr(function, "_trace_apply", False):
        return TRACE_APPLY
    module = getattr(function, "__module__", None) or ""
    return BENCH if module.startswith("flashinfer_bench.") else None


def warn_of_patcher(patcher: str, target: str, consequence: str) -> None:
    advice = " Both obey the same FIB_ variables: import only one." if patcher == BENCH else ""
    warn_once(
        f"{patcher} has patched {target}, so {consequence}. The same goes for any other function "
        f"that it patches.{advice}",
        cause=f"{patcher} {consequence}",
    )


@functools.cache
def after_bench_patches(notify: Callable[[], None]) -> None:
    """flashinfer-bench patches when it is switched on, which may be at any later time."""

    def patch(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        notify()
        return result

    def watch(module: Any) -> None:
        if hasattr(getattr(module, "PatchManager", None), "patch"):
            wrapt.wrap_function_wrapper(module, "PatchManager.patch", patch)

    wrapt.register_post_import_hook(watch, "flashinfer_bench.integration.patch_manager")
