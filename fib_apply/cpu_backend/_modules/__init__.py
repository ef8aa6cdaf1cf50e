"""Stand-ins for flashinfer's compiled modules. Each file's `patch` puts its own in place.

Public functions and wrapper methods are left alone, so adapters may wrap them at any time.
"""

from fib_apply.discovery import modules_of


def patch() -> None:
    for module in modules_of(__name__):
        module.patch()
