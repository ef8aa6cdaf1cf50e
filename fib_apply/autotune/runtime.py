"""Traces the calls that lack evidence, and picks the moments at which to measure them.

Part of `import fib_apply`, so it imports nothing heavy.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import wrapt

from fib_apply import settings
from fib_apply.log import summarise, warn_once
from fib_apply.tracing.runtime import TracingRuntime

if TYPE_CHECKING:
    from fib_apply.adapters.base import Call
    from fib_apply.apply.runtime import ApplyRuntime
    from fib_apply.autotune.measuring import Measurer
    from fib_apply.dispatch.route import Route

# Once the newest op has been called so often, the model is repeating its layers. Then all of a
# layer's ops are measured in one pause, and later layers can check the winners before a capture.
CALLS_BEFORE_PAUSE = 3


class AutotuneRuntime(TracingRuntime):
    def __init__(self, applying: ApplyRuntime) -> None:
        super().__init__()
        self._applying, self._traces_all = applying, settings.toggle(settings.TRACING)
        self.thorough = self._traces_all  # every size and replay costs a step, and decides nothing
        self._measurers: dict[int, Measurer] = {}  # by process
        self._hosts: set[str] = set()  # whose calls from earlier starts have been looked at
        self._sizes: set[Hashable] = set()  # that have been traced, roughly
        self._waiting: dict[Hashable, int] = {}  # ops to measure, each with its calls since
        self._heard: set[Route] = set()  # traced, and still listened to
        self._device = 0  # of the latest call
        self._captured = False  # since an op began to wait

    def __call__(self, *sighting: Any) -> bool:
        """False asks to hear of the route's next call too."""
        route, _, tensors = sighting
        with _harmless():
            measurer, self._device = self._measurer(), route.call.device
            if route not in self._heard and not self._trace(measurer, sighting):
                return False
            if measurer.is_open() and tensors and self._is_time(route.call):
                self._pause(measurer)
            if measurer.is_open() and (route.call.op, route.call.form) in self._waiting:
                self._heard.add(route)
                return False
        return True

    def _measurer(self) -> Measurer:
        """Its time begins with the process's first adapted call."""
        if (pid := os.getpid()) not in self._measurers:
            from fib_apply.autotune.measuring import Measurer

            self._measurers[pid] = Measurer(self._root, settings.autotune_seconds(), self.flush)
            _at_first_replay(self._finish)
        return self._measurers[pid]

    def _finish(self) -> None:
        """A sampler is called once before the first replay, and so may still be waiting."""
        with _harmless():
            if (measurer := self._measurer()).is_open() and self._waiting:
                self._pause(measurer)
            measurer.close()

    def _trace(self, measurer: Measurer, sighting: tuple[Any, ...]) -> bool:
        from fib_apply.autotune.due import is_measurable

        call = sighting[0].call
        size = (call.op, call.form, (call.size.rows - 1).bit_length(), *call.size[1:])
        new = size not in self._sizes and self._applying.lacks(call) and is_measurable(call)
        new = new and measurer.can_write()
        if (new or self._traces_all) and not super().__call__(*sighting):
            return False
        if new:
            self._sizes.add(size)
            self._waiting.setdefault((call.op, call.form), 0)
        return True

    def _is_time(self, call: Call) -> bool:
        """Never under capture, where no winner could be checked any more."""
        from fib_apply import hardware
        from fib_apply.adapters.base import adapters

        if hardware.capturing(call.device):
            self._captured = bool(self._waiting)
            return False
        if (host := adapters()[call.form.adapter].host.name) not in self._hosts:
            self._hosts.add(host)
            if self._measurer().has_leftovers(call.device):
                return True
        if (kind := (call.op, call.form)) == next(reversed(self._waiting), None):
            self._waiting[kind] += 1
            return self._captured or self._waiting[kind] >= CALLS_BEFORE_PAUSE
        return self._captured

    def _pause(self, measurer: Measurer) -> None:
        self._waiting.clear()
        self._heard.clear()
        self._captured = False
        try:
            measurer.measure(self._device)
        finally:
            self._applying.reload()


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(f"autotuning failed ({summarise(error)}). Please report this.", "autotune")


def _at_first_replay(function: Callable[[], None]) -> None:
    graph = sys.modules["torch"].cuda.CUDAGraph

    def replay(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if handles:
            with contextlib.suppress(Exception):  # another library's wrapper may lie above ours
                wrapt.unwrap_object(graph, "replay", handles.pop())
            function()
        return original(*args, **kwargs)

    handles = [wrapt.wrap_function_wrapper(graph, "replay", replay)]
