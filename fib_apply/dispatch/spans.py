"""Lets batch sizes share a route, since opening one takes a few hundred microseconds."""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable

from fib_apply.adapters.base import Adapter, Call
from fib_apply.dispatch.route import Route


class Spans:
    """A span has one choice. One of misses crosses no power of two: autotuning hears of each."""

    def __init__(self, adapter: Adapter, rows_alike: Callable[[Call], range]) -> None:
        self._adapter, self._rows_alike = adapter, rows_alike
        self._routes: dict[Hashable, list[Route]] = defaultdict(list)

    def find(self, key: Hashable) -> Route | None:
        if apart := self._adapter.rows_apart(key):
            rows, rest = apart
            for route in self._routes.get(rest, ()):
                if rows in (route.span or ()):
                    return route
        return None

    def add(self, key: Hashable, route: Route) -> None:
        """Not for a dataset's own solution, which is built for one shape."""
        apart = self._adapter.rows_apart(key)
        if apart and route.call and not any(each and each.solution for each in route.choice):
            rows, rest = apart
            span, most = self._rows_alike(route.call), 1 << (rows - 1).bit_length()
            least, beyond = (2, sys.maxsize) if any(route.choice) else (most // 2 + 1, most + 1)
            route.span = range(max(span.start, least), min(span.stop, beyond))
            self._routes[rest].append(route)

    def clear(self) -> None:
        self._routes.clear()
