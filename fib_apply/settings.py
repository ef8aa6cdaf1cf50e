"""The environment variables that configure the package."""

import contextlib
import fnmatch
import logging
import os
from pathlib import Path
from typing import TypeVar

from fib_apply.log import warn_once

APPLY = "FIB_ENABLE_APPLY"
TRACING = "FIB_ENABLE_TRACING"
AUTOTUNE, AUTOTUNE_SECONDS = "FIB_AUTOTUNE", "FIB_AUTOTUNE_SECONDS"
SAMPLING = "FIB_APPLY_SAMPLING"
PATCH_TORCH = "FIB_PATCH_TORCH"
TRUST_PLAN = "FIB_TRUST_PLAN"
INCLUDE, EXCLUDE = "FIB_INCLUDE", "FIB_EXCLUDE"
MIN_SPEEDUP = "FIB_MIN_SPEEDUP"
LOG_LEVEL = "FIB_LOG_LEVEL"
VERIFY = "FIB_VERIFY"
METRICS = "FIB_METRICS"
DATASET_PATH, CACHE_PATH = "FIB_DATASET_PATH", "FIB_CACHE_PATH"
WORKLOADS, BLOB_MIB = "FIB_MAX_WORKLOADS", "FIB_MAX_BLOB_MIB"
DEFAULT_MIN_SPEEDUP = 1.02
EXIT_SECONDS = 2.0  # for the dataset's lock. What is not written by then stays in its journal
JOURNAL_PREFIX = "fib-apply-journal-"  # then the parent's process id
# flashinfer-bench's four are among these.
VARIABLES = (
    *(APPLY, TRACING, SAMPLING, PATCH_TORCH, INCLUDE, EXCLUDE, MIN_SPEEDUP, LOG_LEVEL, VERIFY),
    *(DATASET_PATH, CACHE_PATH, WORKLOADS, BLOB_MIB, TRUST_PLAN, METRICS),
    *(AUTOTUNE, AUTOTUNE_SECONDS),
)
STEPS = "_FIB_STEPS"  # where the command of `fib-apply tune` notes its steps
TURNS = "_FIB_TURNS"  # where the workers that share a GPU have their locks
_NAMED = "_FIB_UNKNOWN_VARIABLES"  # so that descendants do not repeat a warning
SHIPPED_DATASET = Path(__file__).parent / "dataset"
NumberT = TypeVar("NumberT", int, float)


def warn_of_unknown_variables() -> None:
    named = os.environ.get(_NAMED, "").split()
    for name in sorted(os.environ):
        upper = name.upper()
        if sorted(upper[:3]) != ["B", "F", "I"] or name in VARIABLES or name in named:
            continue
        import difflib

        # Without the prefix it may be anybody's, so it must be nearly ours.
        cutoff = 0 if upper.startswith("FIB_") else 0.85
        if close := difflib.get_close_matches(upper, VARIABLES, n=1, cutoff=cutoff):
            warn_once(f"{name} is no setting, so it is ignored. The nearest is {close[0]}.")
            named.append(name)
            os.environ[_NAMED] = " ".join(named)


def toggle(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value not in ("", "0", "false", "no", "off"):
        warn_once(f"{name}={os.environ[name]!r} is neither on nor off, so it is off. Use 1 or 0.")
    return False


def dataset_path(given: "str | os.PathLike[str] | None" = None) -> Path:
    return _folder(given or os.environ.get(DATASET_PATH, "").strip(), "dataset")


def default_dataset_path() -> Path:
    return _folder("", "dataset")


def cache_path() -> Path:
    return _folder(os.environ.get(CACHE_PATH, "").strip(), "cache")


def journal_places() -> list[str]:
    """Memory if possible, since a call must not wait for a disk."""
    return ["/dev/shm", "/tmp"]


def journals() -> list[Path]:
    """This user's, on this machine."""
    found = []
    for place in journal_places():
        with contextlib.suppress(OSError), os.scandir(place) as entries:
            for entry in (each for each in entries if each.name.startswith(JOURNAL_PREFIX)):
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_uid == os.geteuid():
                        found.append(Path(entry.path))
    return found


def min_speedup() -> float:
    return number(MIN_SPEEDUP, float, DEFAULT_MIN_SPEEDUP, "a ratio such as 1.05")


def autotune_seconds() -> float:
    return number(AUTOTUNE_SECONDS, float, 120, "a number of seconds")


def verify_period() -> int:
    """One eager substituted call in this many is checked, besides the first. 0 for no more."""
    return number(VERIFY, int, 0, "a number of calls such as 100")


def number(name: str, kind: type[NumberT], default: NumberT, expected: str) -> NumberT:
    """Never negative. `expected` is for the warning about any other text."""
    text = os.environ.get(name, "").strip()
    with contextlib.suppress(ValueError):
        if (value := kind(text or default)) >= 0:
            return value
    warn_once(f"{name}={text!r} is not {expected}, so {default} is used.")
    return default


def log_level() -> int | None:
    """None leaves the level to the application."""
    text = os.environ.get(LOG_LEVEL, "").strip()
    level = logging.getLevelName(text.upper())
    if isinstance(level, int):
        return level
    if text:
        warn_once(f"{LOG_LEVEL}={text!r} is ignored. Use debug, info, warning or error.")
    return None


def patterns(name: str) -> list[str]:
    return os.environ.get(name, "").replace(",", " ").lower().split()


def why_left_out(*names: str) -> str:
    """Given the names of a solution and of its definition. Empty if apply may use it."""
    wanted, unwanted = patterns(INCLUDE), patterns(EXCLUDE)

    def matches(pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(name.lower(), pattern) for name in names)

    if any(map(matches, unwanted)):
        return f"matches {EXCLUDE}"
    return f"does not match {INCLUDE}" if wanted and not any(map(matches, wanted)) else ""


def _folder(given: "str | os.PathLike[str]", default: str) -> Path:
    # Path.expanduser would raise where there is no home, as in some containers.
    path = os.path.expanduser(given or f"~/.cache/flashinfer_bench/{default}")
    return Path(path).absolute()  # the application may change directory afterwards
