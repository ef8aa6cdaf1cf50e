"""The full collection that our imports bring forward is made at once, and only where it is safe."""

import gc
import sys
import types
import weakref

import pytest

from fib_apply import hardware
from fib_apply.dispatch import collecting


def collects(device=0):
    """Whether a cycle in the oldest generation is freed."""
    cycle = types.FunctionType(collects.__code__, {})
    cycle.itself, alive = cycle, weakref.ref(cycle)
    gc.collect(1)
    del cycle
    collecting.after_imports(device)
    return alive() is None


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(collecting, "_modules", 0)
    monkeypatch.setattr(hardware, "capturing", lambda _: False)


def test_once_and_again_after_more_imports(monkeypatch):
    assert [collects(), collects()] == [True, False]
    for number in range(collecting.MANY_MODULES):
        monkeypatch.setitem(sys.modules, f"made_up{number}", types.ModuleType("made_up"))
    assert collects()


def test_not_on_a_cpu_under_capture_or_against_the_applications_wish(monkeypatch):
    assert not collects(hardware.CPU_INDEX)
    gc.disable()
    try:
        assert not collects()
    finally:
        gc.enable()
    monkeypatch.setattr(hardware, "capturing", lambda _: True)
    assert not collects()
