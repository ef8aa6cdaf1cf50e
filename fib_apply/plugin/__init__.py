"""The plugin that vLLM and SGLang load in each of their processes.

It is installed as the top-level package `_fib_apply_plugin`, because importing anything under
`fib_apply` patches flashinfer, and a server must be left alone unless a toggle is set.
"""

import importlib
import logging
import os

_TOGGLES = ("FIB_ENABLE_APPLY", "FIB_ENABLE_TRACING")
_OFF = ("", "0", "false", "no", "off")


def load() -> None:
    if all(os.environ.get(name, "").strip().lower() in _OFF for name in _TOGGLES):
        return
    try:
        importlib.import_module("fib_apply")
    except Exception as error:  # vLLM would not start
        logging.getLogger("fib_apply").warning(
            "fib_apply: could not start (%r), so this process runs without it.", error
        )
