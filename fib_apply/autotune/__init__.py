"""FIB_AUTOTUNE: while an application warms up, measure the calls that have no evidence."""

from fib_apply import settings
from fib_apply.apply.runtime import ApplyRuntime
from fib_apply.autotune.runtime import AutotuneRuntime
from fib_apply.log import warn_once


def enable() -> None:
    if settings.toggle(settings.APPLY) and (applying := ApplyRuntime.get_instance()):
        AutotuneRuntime(applying).start()
    else:
        warn_once(f"{settings.AUTOTUNE} has no effect without {settings.APPLY}=1.")
