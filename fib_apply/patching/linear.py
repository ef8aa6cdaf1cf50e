"""Torch's products as sites, which override them only while that is both allowed and of use."""

from collections.abc import Callable

from fib_apply import settings, usage
from fib_apply.adapters.base import adapters
from fib_apply.adapters.torch import dispatcher, scaled_mm
from fib_apply.dispatch import active
from fib_apply.dispatch.route import Record
from fib_apply.dispatch.site import Choose, Site
from fib_apply.log import summarise, warn_once
from fib_apply.torch_internals import Feature, available

ADAPTER = adapters()["linear"]


class _LinearSite(Site):
    _undo: Callable[[], None] | None = None

    def configure(self, choose: Choose | None, record: Record | None) -> None:
        super().configure(choose, record)
        wanted = not self.idle and settings.toggle(ADAPTER.host.setting)
        if self._undo and not wanted:
            self._undo()
            self._undo = None
        elif wanted and not available(Feature.LINEAR):
            usage.note_call()  # or a second line would ask why no call was adapted
        elif wanted and not self._undo:
            try:
                self._undo = self._override()
            except Exception as error:
                warn_once(f"torch's {self.adapter.name} runs unmodified: {summarise(error)}")

    def _override(self) -> Callable[[], None]:
        if self.adapter is not ADAPTER:
            return scaled_mm.override(self.wrapper)
        if dispatcher.taken():
            raise RuntimeError("another library has overridden it")
        return dispatcher.override(self.wrapper)


def patch() -> None:
    """`targets.restore` takes the site away with the others."""
    if not any(isinstance(site, _LinearSite) for site in active.sites):
        active.sites.append(_LinearSite(ADAPTER, dispatcher.own_linear))
        active.sites.extend(_LinearSite(x, scaled_mm.own_scaled_mm) for x in scaled_mm.ADAPTERS)
        active.refresh()
