"""The table of hits, misses and reasons that a process logs as it ends."""

import atexit
import multiprocessing.util
import os
from collections import Counter

from fib_apply.api import stats
from fib_apply.log import logger

_HIT, _MISS = "hit", "miss"
# By adapter and outcome: calls that were reported already, or that a forked child's parent made.
_settled: Counter[tuple[str, str]] = Counter()


def report_at_exit() -> None:
    atexit.register(_report)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_take)
    # multiprocessing ends a forked child with os._exit, and clears the finalizers that it inherits.
    _finalize(None)
    multiprocessing.util.register_after_fork(logger, _finalize)


def _finalize(_: object) -> None:
    multiprocessing.util.Finalize(None, _report, exitpriority=0)


def _take() -> Counter[tuple[str, str]]:
    """The calls since it was last asked."""
    calls: Counter[tuple[str, str]] = Counter()
    for name, counts in stats()["adapters"].items():
        outcomes = {_HIT: counts["hits"], _MISS: counts["misses"], **counts["declined"]}
        calls.update({(name, outcome): count for outcome, count in outcomes.items()})
    calls -= _settled
    _settled.update(calls)
    return calls


def _report() -> None:
    if not (calls := _take()):
        return
    names = sorted({name for name, _ in calls})
    width = max(map(len, ["Call", *names]))
    row = f"  {{:{width}}} {{:>10}} {{:>10}} {{:>10}}  {{}}".format
    lines = [row("Call", "Hits", "Misses", "Declined", "Reasons")]
    for name in names:
        hits, misses = calls.pop((name, _HIT), 0), calls.pop((name, _MISS), 0)
        declined = {reason: count for (each, reason), count in calls.most_common() if each == name}
        reasons = "; ".join(f"{reason} ({count})" for reason, count in declined.items())
        lines.append(row(name, hits, misses, sum(declined.values()), reasons))
    lines.append("  A miss had no winning solution: `fib-apply explain` says why.")
    logger.info(
        "fib_apply: calls in process %d\n%s", os.getpid(), "\n".join(map(str.rstrip, lines))
    )
