"""Reaching Ray's workers, which inherit nothing from the driver. This does not import Ray."""

import os
from collections.abc import Mapping
from typing import Any

from fib_apply import settings, usage

_HOOK_FIELD, _HOOK = "worker_process_setup_hook", "fib_apply.install"


def ray_runtime_env(base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A `runtime_env` for `ray.init`: workers get the adapters and this process's FIB_ variables.

    It extends `base`, whose own variables win. A setup hook in `base` is kept in the place of
    ours, so it must `import fib_apply`.
    """
    variables = {name: value for name, value in os.environ.items() if name.startswith("FIB_")}
    folders = {"FIB_DATASET_PATH": settings.dataset_path, "FIB_CACHE_PATH": settings.cache_path}
    for name, folder in folders.items():
        if variables.get(name, "").strip():
            variables[name] = str(folder())  # workers have another working directory
    # No process of a cluster can tell that none of the others made an adapted call.
    usage.note_call()
    variables[usage._VARIABLE] = "nobody"
    base = base or {}
    return {
        **base,
        _HOOK_FIELD: base.get(_HOOK_FIELD) or _HOOK,
        "env_vars": {**variables, **(base.get("env_vars") or {})},
    }
