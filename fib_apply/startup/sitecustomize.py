"""Runs `import fib_apply` as Python starts. `fib-apply exec` puts this folder on PYTHONPATH.

Every Python that the command starts runs this, so it must survive one that is too old for the
package or lacks its dependencies. Any other file in this folder would shadow a user's module.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _run_shadowed_sitecustomize() -> None:
    """Its errors, and its absence, reach `site` just as they would without this file."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


class _CheckoutFinder:
    """Finds an uninstalled fib_apply, without exposing its neighbours as sys.path would."""

    @staticmethod
    def find_spec(
        name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name != "fib_apply":
            return None
        source = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
        return importlib.util.spec_from_file_location(name, source)


def _start() -> None:
    sys.meta_path.append(_CheckoutFinder)
    try:
        importlib.import_module("fib_apply")
        if os.environ.get("_FIB_CPU_BACKEND") == "1":
            importlib.import_module("fib_apply.cpu_backend").install()
    except Exception as error:
        import logging

        sys.meta_path.remove(_CheckoutFinder)
        logging.getLogger("fib_apply").warning(
            "fib_apply: could not start in %s (%r), so this process runs without it. "
            "Install fib-apply for that Python.",
            sys.executable,
            error,
        )


if __name__ == "sitecustomize":
    try:
        _run_shadowed_sitecustomize()  # First, since it may be what makes packages importable.
    finally:
        _start()
