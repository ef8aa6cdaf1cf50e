"""Keeps Python's next full collection, which our imports bring forward, out of serving.

One is due once the heap has grown by a quarter, and holds up an engine's step for some 0.3 s.
"""

import gc
import sys

from fib_apply import hardware

MANY_MODULES = 20
_modules = 0  # at the last collection


def after_imports(device: int) -> None:
    """For the first adapted call, or the first after autotuning, as a rule in a warm-up."""
    global _modules
    if device == hardware.CPU_INDEX or len(sys.modules) < _modules + MANY_MODULES:
        return
    if gc.isenabled() and not hardware.capturing(device):  # freeing a graph would end a capture
        _modules = len(sys.modules)
        gc.collect()
