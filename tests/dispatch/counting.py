"""Counts what served the calls of a block."""

import contextlib
from collections import Counter

import fib_apply


@contextlib.contextmanager
def counted(adapter=None):
    """Afterwards, holds what `stats` gained in the block: hits, misses, and each reason."""

    def now():
        stats = fib_apply.stats()["adapters"][adapter] if adapter else fib_apply.stats()
        return Counter(hits=stats["hits"], misses=stats["misses"], **stats["declined"])

    before, gained = now(), {}
    yield gained
    gained.update(now() - before)
