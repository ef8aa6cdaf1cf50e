"""For `fib-apply tune`: how long an application's steps take, and which calls each one holds.

A step lasts from one replay of a graph to its next. Part of `import fib_apply`, so it imports
nothing heavy.
"""

import contextlib
import itertools
import json
import os
import statistics
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import wrapt

from fib_apply.dispatch import active

PERIOD = 32  # steps between samples. A graph's first few are slowed by tracing their new shapes
Tally = Counter[tuple[Any, str]]  # by route and counter


class ReplayedStep(NamedTuple):
    """Each call is a list of its op's constants, its form, its size and how often it is made."""

    graphs: list[int]  # several, if the application captures its model in pieces
    repeats: int
    microseconds: float
    captured: list[Any]
    eager: list[Any]
    planned: list[Any]  # attention that the graphs replay, with the lengths of this step


class _Graph:
    numbers = itertools.count()

    def __init__(self) -> None:
        self.number, self.held = next(self.numbers), _tally()
        self.replays, self.replayed_at = 0, 0.0
        self.seconds: deque[float] = deque(maxlen=PERIOD)
        self.sample: tuple[Tally, int] | None = None  # as its step began, with the replays so far


class StepTimer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._replays = folder, 0
        self._graphs: weakref.WeakKeyDictionary[Any, _Graph] = weakref.WeakKeyDictionary()
        self._recent: deque[_Graph] = deque(maxlen=1024)

    def listen(self, graph_class: Any) -> None:
        for name in ("capture_begin", "capture_end", "replay"):
            wrapt.wrap_function_wrapper(graph_class, name, _before(getattr(self, name)))

    def capture_begin(self, graph: Any) -> None:
        self._graphs[graph] = _Graph()

    def capture_end(self, graph: Any) -> None:
        self._graphs[graph].held = _tally() - self._graphs[graph].held

    def replay(self, graph: Any) -> None:
        own = self._graphs[graph]
        if own.replays:
            own.seconds.append(time.perf_counter() - own.replayed_at)
        if own.sample:
            self._write(own, *own.sample)
        own.replays += 1
        due = own.replays % PERIOD == 0 or own.replays == PERIOD // 2
        own.sample = (_tally(), self._replays) if due else None
        self._recent.append(own)
        self._replays += 1
        own.replayed_at = time.perf_counter()

    def _write(self, own: _Graph, before: Tally, replays: int) -> None:
        """Each sample at once, since a server is ended by a signal."""
        graphs, made = [*self._recent][replays - self._replays :], _tally() - before
        held = sum((each.held for each in graphs), Tally())
        calls = _calls(held, "calls"), _calls(made, "calls"), _calls(made, "replays")
        numbers, usual = sorted({x.number for x in graphs}), statistics.median(own.seconds) * 1e6
        with open(self._folder / f"{os.getpid()}.jsonl", "a") as file:
            file.write(json.dumps(ReplayedStep(numbers, own.replays, usual, *calls)) + "\n")


def watch(folder: str) -> None:
    listen = StepTimer(Path(folder)).listen
    wrapt.register_post_import_hook(lambda torch: listen(torch.cuda.CUDAGraph), "torch")


def read(folder: Path) -> Iterator[ReplayedStep]:
    """The samples of one process, since ranks take the same steps."""
    if longest := max(folder.glob("*.jsonl"), key=os.path.getsize, default=None):
        for line in longest.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a kill has torn it
                yield ReplayedStep(*json.loads(line))


def _before(listener: Callable[[Any], None]) -> Callable[..., Any]:
    def wrapper(original: Any, graph: Any, args: Any, kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # then there is no estimate
            listener(graph)
        return original(*args, **kwargs)

    return wrapper


def _tally() -> Tally:
    routes = [each for site in active.sites for each in [*site.routes.values()] if each.call]
    return Counter({(x, name): getattr(x, name) for x in routes for name in ("calls", "replays")})


def _calls(tally: Tally, counter: str) -> list[Any]:
    found = ((route.call, n) for (route, name), n in tally.items() if name == counter)
    return [(call.op.constants, call.form, tuple(call.size), n) for call, n in found]
