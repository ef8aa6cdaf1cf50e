"""Torch's products as sites, which override them only while that is allowed and pays.

A call that is left to torch still pays for the detour through Python. So an override is lifted
once such calls far outnumber the hits, until something suggests that small batches are back.
"""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import wrapt

from fib_apply import settings, usage
from fib_apply.adapters.base import Adapter, Call, adapters
from fib_apply.adapters.torch import dispatcher, scaled_mm
from fib_apply.dispatch import active
from fib_apply.dispatch.probation import FIRST
from fib_apply.dispatch.route import Record, is_thorough
from fib_apply.dispatch.site import Choose, Site
from fib_apply.errors import BUILDING
from fib_apply.log import logger, summarise, warn_once
from fib_apply.torch_internals import Feature, available

ADAPTER = adapters()["linear"]
# Calls beyond the hits that may be left to torch: more than the warm-up before one graph makes.
# Calls are counted, and not time, so that ranks switch together.
ALLOWANCE = 2048
FEW_ROWS = 64  # our products seldom win with more


class _LinearSite(Site):
    def __init__(self, adapter: Adapter, own: Callable[..., Any]) -> None:
        self._undo: Callable[[], None] | None = None
        self._wanted = False
        self._allowance = self._credited = 0
        self._threads: set[int] = set()
        super().__init__(adapter, own)

    def configure(self, choose: Choose | None, record: Record | None) -> None:
        super().configure(choose, record)
        wanted = not self.idle and settings.toggle(ADAPTER.host.setting)
        self._wanted = wanted and available(Feature.LINEAR)
        self._threads.clear()
        if self._wanted:
            _listen_for_captures()
            self.restore()
        else:
            self._lift()
            if wanted:
                usage.note_call()  # or a second line would ask why no call was adapted

    def restore(self) -> None:
        # Earlier hits, such as those on the way into a graph, say nothing of the calls to come.
        self._allowance, self._credited = ALLOWANCE, self._earned()
        if self._wanted and not self._undo:
            try:
                self._undo = self._override()
            except Exception as error:
                self._wanted = False
                warn_once(f"torch's {self.adapter.name} runs unmodified: {summarise(error)}")

    def hear_of(self, call: Call) -> None:
        # A norm comes ahead of a layer's products, and has their rows.
        if not self._undo and call.op.op_type == "rmsnorm" and call.size.rows <= FEW_ROWS:
            self.restore()

    def fallback(self) -> Callable[..., Any]:
        own, note_thread = self.original, self._threads.add

        def counting(*args: Any, **kwargs: Any) -> Any:
            note_thread(get_ident())
            self._allowance -= 1
            if self._allowance < 0:
                self._review()
            return own(*args, **kwargs)

        return counting

    def _review(self) -> None:
        # torch's table of kernels must not change under another thread's call.
        if len(self._threads) > 1 or is_thorough(self.record):
            self._allowance = ALLOWANCE
            return
        earned = self._earned()
        self._allowance += earned - self._credited
        self._credited = earned
        if self._allowance < ALLOWANCE // 8:  # less would soon mean another review
            logger.debug(
                "fib_apply: too few calls of %s are hits to override it", self.adapter.name
            )
            self._lift()

    def _earned(self) -> int:
        """The hits, and the calls that wait to become such."""
        hits, _, declines = self.counts()
        return hits + declines[FIRST] + declines[BUILDING]

    def _lift(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo()

    def _override(self) -> Callable[[], None]:
        if self.adapter is not ADAPTER:
            return scaled_mm.override(self.wrapper)
        if dispatcher.taken():
            raise RuntimeError("another library has overridden it")
        return dispatcher.override(self.wrapper)


@functools.cache
def _listen_for_captures() -> None:
    def capture_begin(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        for site in active.sites:
            if isinstance(site, _LinearSite):
                site.restore()
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_begin", capture_begin)


def patch() -> None:
    """`targets.restore` takes the site away with the others."""
    if not any(isinstance(site, _LinearSite) for site in active.sites):
        active.sites.append(_LinearSite(ADAPTER, dispatcher.own_linear))
        active.sites.extend(_LinearSite(x, scaled_mm.own_scaled_mm) for x in scaled_mm.ADAPTERS)
        active.refresh()
