"""Tell the user when a toggle was on and no process of the program made an adapted call.

The first process to watch creates an empty marker file, and names it in the environment for its
descendants. Any adapted call deletes the marker. If it is still there when that first process
ends, nobody made one. Only one deletion can succeed, so there is at most one report.
"""

import atexit
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable

from fib_apply import settings
from fib_apply.log import logger, warn_once

_VARIABLE = "_FIB_USAGE_MARKER"
_PREFIX = "fib-apply-usage-"
_ABOVE_SHELL_DESCRIPTORS = 100  # Scripts reuse the low ones, which would release our lock.
# Waits for the lock on a marker, and reports if that is still there.
_OBSERVER = """
import contextlib, fcntl, os, sys
_, marker, message = sys.argv
with contextlib.suppress(OSError), open(marker) as file:
    fcntl.lockf(file, fcntl.LOCK_SH)
    os.unlink(marker)
    sys.stderr.write(message)
"""

_owner, _, _marker = os.environ.get(_VARIABLE, "").partition(":")
listeners: list[Callable[[], None]] = []  # each hears of adapted calls until it removes itself


def watch() -> None:
    """Report at exit if neither this process nor a descendant has called `note_call`."""
    if not _owner and not _is_worker():
        _create_marker()
    if _is_owner():
        after_workers(functools.partial(_report, _message()))


def watch_command() -> None:
    """Like `watch`, for a process that is about to become another program, perhaps not Python.

    A Python that takes over this process reports for itself. For anything else, a detached
    observer waits on a POSIX lock, which survives exec and is released when the process ends.
    """
    import fcntl
    import subprocess

    if _owner and not _is_owner():
        return
    ignore()
    _create_marker()
    line = f"fib_apply: {_message()}\n" if logger.isEnabledFor(logging.WARNING) else ""
    observer = [sys.executable, "-I", "-S", "-c", _OBSERVER, _marker, line]
    with contextlib.suppress(OSError):
        with open(_marker, "wb") as file:
            descriptor = fcntl.fcntl(file, fcntl.F_DUPFD, _ABOVE_SHELL_DESCRIPTORS)
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        # The shell's child and not the command's, and out of reach of the terminal's signals.
        in_background = ["/bin/sh", "-c", '"$@" </dev/null >/dev/null &', "sh"]
        subprocess.run([*in_background, *observer], start_new_session=True)


def note_call() -> None:
    """Record that the program made an adapted call."""
    for listener in listeners:
        listener()
    _delete_marker()


def ignore() -> None:
    """Cancel this process's report. Its workers stay silent too; an ancestor's is unaffected."""
    if _is_owner():
        _delete_marker()


def after_workers(function: Callable[[], None]) -> None:
    """Call `function` as this process exits, once multiprocessing has ended its workers."""
    pid = os.getpid()

    def at_exit() -> None:
        if pid != os.getpid():  # A forked child inherits exit handlers.
            return
        util = sys.modules.get("multiprocessing.util")
        if util is None or util.is_exiting():
            function()
        else:
            # multiprocessing has yet to wait for its workers; a negative priority runs after that.
            util.Finalize(None, function, exitpriority=-1)

    atexit.register(at_exit)


def _is_owner() -> bool:
    return _owner == str(os.getpid())


def _is_worker() -> bool:
    """A worker whose parent does not watch cannot speak for its siblings."""
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


def _create_marker() -> None:
    global _owner, _marker
    import tempfile

    # Without a temporary folder, the program loses only this hint.
    with contextlib.suppress(OSError):
        descriptor, _marker = tempfile.mkstemp(prefix=_PREFIX)
        os.close(descriptor)
        _owner = str(os.getpid())
        os.environ[_VARIABLE] = f"{_owner}:{_marker}"


def _delete_marker() -> bool:
    """Whether it was still there."""
    global _marker
    path, _marker = _marker, ""
    if path and os.path.basename(path).startswith(_PREFIX):
        with contextlib.suppress(OSError):
            os.unlink(path)
            return True
    return False


def _message() -> str:
    toggles = [name for name in (settings.TRACING, settings.APPLY) if settings.toggle(name)]
    return (
        f"the program ended without one adapted call, so "
        f"{' and '.join(toggles) or 'fib_apply'} had no effect. Check that it uses an op that has "
        "an adapter; if it does so in worker processes, start it with `fib-apply exec -- COMMAND`."
    )


def _report(message: str) -> None:
    if _delete_marker():
        warn_once(message)
