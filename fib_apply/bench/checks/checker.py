"""Makes one call each way on a harness, and holds a candidate to all that the baseline did."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fib_apply.bench.checks import tampering
from fib_apply.bench.checks.guard_bands import GuardBands, bits, poison
from fib_apply.bench.checks.judging import Judge, Mismatch
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.base import Harness, Tensors, default_device
from fib_apply.bench.harness.by_definition import DefinitionHarness
from fib_apply.bench.harness.inputs import new_seed
from fib_apply.builders import WrongDtype

Blaming = Callable[[], contextlib.AbstractContextManager[None]]  # around the candidate's code
Made = TypeVar("Made")
HOLD_UP_MICROSECONDS = 5000  # long enough for a call to be issued


class Baseline:
    """A harness's inputs as they are now, and what its baseline makes of them."""

    def __init__(self, harness: Harness) -> None:
        self._harness, self.inputs = harness, harness.inputs()
        self.before = {name: bits(tensor).clone() for name, tensor in self.inputs.items()}

    @functools.cached_property
    def outcome(self) -> tuple[Tensors, set[str], tuple[float, float]]:
        """Its results, the inputs that it changed, and its times."""
        for destination in self._harness.destinations:
            poison(destination)
        returned, issued, done = timing.eager_time(self._harness.stock[0])
        results = self._harness.results(returned).items()
        expected = {name: torch.as_tensor(each).clone() for name, each in results}
        return expected, _restore(self.inputs, self.before), (issued, done)


class Checker:
    """For one candidate on one workload. Each check raises Mismatch."""

    def __init__(
        self, judge: Judge | None = None, blaming: Blaming = contextlib.nullcontext
    ) -> None:
        self.judge, self.blaming = judge or Judge(), blaming
        self.device = default_device()
        self.overwritten: set[str] = set()
        self.reference_times: list[tuple[float, float]] = []

    def check(
        self,
        harness: Harness,
        call: Callable[[], Any],
        warm: bool = False,
        given: GuardBands | None = None,
        shared: Baseline | None = None,
    ) -> None:
        """`given` are the bands around the harness's tensors. A `warm` call has been made before.

        The candidate goes first, so that the baseline's result is nowhere in memory. Only a
        shipped kernel, which does not look for that, may have a baseline `shared` with others.
        """
        baseline = shared or Baseline(harness)
        inputs, before = baseline.inputs, baseline.before
        for destination in harness.destinations:
            poison(destination)
        threads = threading.enumerate() if warm else None
        with self.blaming():
            if warm and self.device.type != "cpu":
                _deliver_late(inputs, before)
            with GuardBands(self.device) as bands:
                returned = call()
            tampering.refuse_threads(threads)
            # At once, and on this stream: what is written later or elsewhere comes too late.
            results = harness.results(returned)
            got = {name: _copy(name, each) for name, each in results.items()}
        updated = {n for n in harness.may_return if id(inputs[n]) in map(id, results.values())}
        changed = _restore(inputs, before)
        if given and given.breached():
            raise Mismatch("it wrote outside the tensors that it was given")
        if bands.breached():
            raise Mismatch("it wrote outside a tensor that it allocated, or outside an output")
        del returned, results, bands

        expected, theirs, times = baseline.outcome
        if harness.primary:
            self.reference_times.append(times)
        harness.submit(self.judge, got, expected)
        if spoiled := ", ".join(sorted(changed - theirs - updated - {*harness.may_overwrite})):
            raise Mismatch(f"it overwrote {spoiled}, which {harness.baseline} does not")
        if isinstance(harness, DefinitionHarness):
            self.overwritten |= changed
            if unseen := ", ".join(sorted(theirs - expected.keys())):
                self.judge.matches_reference = False
                self.judge.remarks.add(
                    f"the reference also changes {unseen}, which is no output and is not compared, "
                    "so apply will not use it"
                )

    def check_results_are_new(self, harness: Harness, call: Callable[[], Any]) -> None:
        with self.blaming():
            first, second = (harness.results(call()) for _ in range(2))
        given = {each.data_ptr() for each in (*harness.inputs().values(), *harness.destinations)}
        for name, result in first.items():
            if result.numel() and result.data_ptr() in {second[name].data_ptr()} - given:
                raise Mismatch(f"it returns one buffer as every call's {name}, spoiling the last")


def guarded(make: Callable[[], Made]) -> tuple[Made, GuardBands]:
    """With fresh random values, and guard bands around the tensors that it allocates."""
    torch.manual_seed(new_seed())  # or a solution that seeds it would see the same inputs again
    with GuardBands(default_device()) as bands:
        return make(), bands


def _deliver_late(inputs: Tensors, values: Tensors) -> None:
    """Work on a stream that does not wait for the current one then reads zeros."""
    floats = [name for name, tensor in inputs.items() if tensor.is_floating_point()]
    for name in floats:
        bits(inputs[name]).zero_()
    torch.cuda.synchronize()
    timing.keep_busy(HOLD_UP_MICROSECONDS)
    for name in floats:
        bits(inputs[name]).copy_(values[name])


def _restore(inputs: Tensors, values: Tensors) -> set[str]:
    """Returns the names of those that had changed."""
    changed = {name for name, tensor in inputs.items() if not _same(bits(tensor), values[name])}
    for name in changed:
        if inputs[name].shape != values[name].shape:
            raise Mismatch(f"it changed the shape of {name}")
        bits(inputs[name]).copy_(values[name])
    return changed


def _same(first: Tensor, second: Tensor) -> bool:
    """A large cache is compared eight bytes at a time, which takes less time and memory."""
    wide = first.nbytes >= 1 << 20 and first.shape == second.shape and first.dtype == second.dtype
    both = first, second
    if wide and all(x.is_contiguous() and not (x.nbytes | x.data_ptr()) % 8 for x in both):
        first, second = (each.view(-1).view(torch.int64) for each in both)
    return torch.equal(first, second)


def _copy(name: str, result: Tensor) -> Tensor:
    if type(result) is not Tensor:  # it could compute when looked at, or claim to equal anything
        raise WrongDtype(f"{name} is a {type(result).__name__}, and not a plain tensor")
    return torch.clone(result)
