"""The package's logger. Each cause is reported once, however often it recurs."""

import logging

logger = logging.getLogger("fib_apply")
_reported: set[str] = set()


def warn_once(message: str, cause: str | None = None) -> None:
    """Log `message` unless its `cause` (by default the message itself) was reported before."""
    cause = cause or message
    if cause not in _reported:
        _reported.add(cause)
        logger.warning("fib_apply: %s", message)


def summarise(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
