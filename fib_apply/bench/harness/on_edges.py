"""The harness for one of an op's edges.

Its baseline is the op's reference even where a host computes the op, since the host may itself
give NaN on such inputs, or fault. All of the definition's outputs are compared.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fib_apply.bench.checks.checker import guarded
from fib_apply.bench.checks.guard_bands import GuardBands
from fib_apply.bench.checks.judging import Judge
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.base import Tensors, default_device
from fib_apply.bench.harness.by_definition import OpHarness, Values
from fib_apply.data import Definition
from fib_apply.ops.base import Op
from fib_apply.ops.edges import Edge, make_stale
from fib_apply.ops.sizes import Case

# Signed or not, a 32-bit offset past this wraps to the start of the same tensor. So a faulty
# solution reads or writes other pages of that, and does not fault the device.
FAR = 1 << 32
BLOCK = 1 << 29  # far caches are multiples of this, so that torch can use their memory again
SPARE_BYTES = 2 << 30  # for the reference and the solution, beside far caches


class NoRoom(Exception):
    """Memory is too short for an edge with far pages."""


class EdgeHarness(OpHarness):
    def __init__(self, op: Op, edge: Edge, definition: Definition | None = None) -> None:
        super().__init__(op, op.reference, edge.case, definition=definition)
        self.may_overwrite = op.overwrites
        self.far: Tensors = {}  # what a candidate gets in place of some of the values
        edge.change(self.values)
        # Once for all of a kernel's configurations.
        self.stock = [functools.cache(self.stock[0])]

    def move_far(self) -> None:
        """Put the pages at the end of huge caches. The reference still sees only those pages."""
        indices = self.op.looked_up
        caches = {name: self.values[name] for name in indices}
        first = -(-FAR // max(each[0].numel() for each in caches.values()))
        needed = sum(each.nbytes + first * each[0].nbytes for each in caches.values())
        if needed + SPARE_BYTES > free_bytes(self._device):
            raise NoRoom
        for name, cache in caches.items():
            count = (first + len(cache)) * cache[0].numel()
            block = cache.new_empty(-(-count // BLOCK) * BLOCK)
            whole = self.far[name] = block[:count].view(-1, *cache.shape[1:])
            make_stale(whole[: len(cache) + 1])  # where wrapped offsets land
            self.values[name] = whole[first:].copy_(cache)
            self.far[indices[name]] = self.values[indices[name]] + first

    def results(self, returned: Any) -> Tensors:
        """A cache that was updated counts by its used pages."""
        used = {self.far[n].shape: len(self.values[n]) for n in self.far if n in self.may_return}
        results = super().results(returned).items()
        return {n: each[-used[each.shape] :] if each.shape in used else each for n, each in results}

    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        judge.rule(*self._compared(got, expected, leniently=True), self.baseline)

    def _ordered(self, values: Values) -> list[Any]:
        return super()._ordered({**values, **self.far})


@contextlib.contextmanager
def harness_on(
    op: Op, edge: Edge, definition: Definition | None = None
) -> Iterator[tuple[EdgeHarness, GuardBands]]:
    """With its guard bands. Raises NoRoom, also if the solution is what needs too much."""
    if edge.far and free_bytes(default_device()) < FAR * len(op.looked_up):
        raise NoRoom
    harness, bands = guarded(functools.partial(EdgeHarness, op, edge, definition))
    if not edge.far:
        yield harness, bands
        return
    try:
        harness.move_far()  # outside the guard, which would fill all of each cache
        yield harness, bands
    except torch.OutOfMemoryError:
        raise NoRoom from None
    finally:
        # Whoever still refers to them. A graph's capture cannot draw on torch's pool, so that
        # must leave room too. After a device error, the error to report is the first.
        with contextlib.suppress(RuntimeError):
            for name in harness.far.keys() & op.looked_up:
                harness.far[name].untyped_storage().resize_(0)
            timing.make_room(2 * FAR)


def occasion_of(op: Op, edge: Edge, case: Case) -> str:
    """For a log. `case` is the workload's."""
    return edge.name + ("" if edge.case == case else f", at {op.axes(edge.case)}")


def free_bytes(device: torch.device) -> int:
    """None of the host's: there, a solution that converts a whole cache would be killed."""
    if device.type == "cpu":
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
