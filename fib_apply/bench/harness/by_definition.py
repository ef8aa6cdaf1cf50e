"""The harnesses whose baseline is a definition's reference, called with the definition's inputs."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fib_apply import hardware
from fib_apply.bench.checks.judging import Judge
from fib_apply.bench.harness import timing
from fib_apply.bench.harness.base import Harness, NotRunnable, Tensors, default_device
from fib_apply.bench.harness.inputs import Inputs, new_seed, randomise
from fib_apply.bench.harness.references import Reference
from fib_apply.bench.harness.timing import Calls
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import Definition
from fib_apply.ops import kinds
from fib_apply.ops.attention_edges import FINITE_EMPTY_LSE
from fib_apply.ops.base import Op
from fib_apply.ops.closeness import outliers, precision_of, share_of
from fib_apply.ops.sizes import Case

Values = Mapping[str, Any]
SWAY_DRAWS = 4
# What `Op.overwrites` would say of the public definitions that have no op.
STATES = {"gdn": ("state", "initial_state", "intermediate_states_buffer"), "mamba_ssu": ("state",)}
_CACHE_AXES = {"num_pages", "num_kv_indices"}


class DefinitionHarness(Harness):
    baseline = "the reference"

    def __init__(
        self, definition: Definition, reference: Reference, values: dict[str, Any], *others: Values
    ) -> None:
        self.definition, self.reference, self.values = definition, reference, values
        self._sets = [values, *others]
        self.stock = [functools.partial(reference, each) for each in self._sets]

    def calls_of(self, function: Callable[..., Any]) -> Calls:
        return [functools.partial(function, *self._ordered(each)) for each in self._sets]

    def take(self, function: Callable[..., Any]) -> None:
        """Make it a dataset's solution's harness. `apply` hands that copies of what it spoils."""
        self.ours, name = self.calls_of(function), self.definition.name
        by_kind = STATES | {kind: op.overwrites for kind, op in kinds().items()}
        allowed = (names for kind, names in by_kind.items() if kind in name)
        self.may_overwrite = {*self.definition.outputs, *self.may_return}.union(*allowed)

    def _ordered(self, values: Values) -> list[Any]:
        return [values[name] for name in self.definition.inputs]

    def inputs(self) -> Tensors:
        return {name: value for name, value in self.values.items() if isinstance(value, Tensor)}

    def results(self, returned: Any) -> Tensors:
        return dict(zip(self.definition.outputs, returned, strict=True))

    def _fitted(self, got: Tensors, expected: Tensors) -> Tensors:
        """The reference's results, in the form that the definition gives them."""
        for name, value in expected.items():
            if value.shape != got[name].shape:
                raise NotRunnable(f"the reference gives {name} the shape {list(value.shape)}")
        return {name: value.to(got[name]) for name, value in expected.items()}


class OpHarness(DefinitionHarness):
    """On an op's own inputs, and by its own tolerance."""

    def __init__(
        self,
        op: Op,
        reference: Reference,
        case: Case,
        magnitude: float = 1.0,
        for_timing: bool = False,
        definition: Definition | None = None,
    ) -> None:
        self.op, self.case, self.may_return = op, case, op.overwrites
        self._device = default_device()
        values = op.inputs(case, self._device, magnitude)
        others = op.rotations(values) or _cold_copies(values) if for_timing else ()
        super().__init__(definition or _definition_of(op), reference, values, *others)

    def substituted(self, candidate: Candidate) -> Calls:
        from fib_apply.candidates.by_name import function_of  # which imports Triton

        return self.calls_of(function_of(candidate, self.op, self._ordered(self.values)))

    def launches(self, candidate: Candidate) -> list[Any]:
        from fib_apply.candidates.by_name import launches_of

        return [*launches_of(candidate, self.op, self._ordered(self.values))[0]]

    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        judge.rule(*self._compared(got, expected), self.baseline, primary=self.primary)

    def refill(self, seed: int) -> None:
        self._fill(self.case)

    def shorten(self, case: Case | None = None) -> None:
        """A shorter problem fits if only its caches and their tables are smaller."""
        case = case or self.op.between(self.case)
        now, then = self.op.axes(self.case), self.op.axes(case)
        if all(then[a] == now[a] or (a in _CACHE_AXES and then[a] < now[a]) for a in now):
            self._fill(case)

    def _fill(self, case: Case) -> None:
        values, tensors = self.op.inputs(case, self._device), self.inputs()
        if all(len(values[name]) <= len(x) for name, x in tensors.items()):
            for name, tensor in tensors.items():
                tensor[: len(values[name])] = values[name]

    def _compared(
        self, got: Tensors, expected: Tensors, leniently: bool = False
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Both sides' comparable results, and which elements are wrong.

        Leniently, anything will do for a NaN, and a host's stand-in for an LSE of minus infinity.
        """
        got, expected = (
            dict(zip(each, self.op.comparable(self.values, [*each.values()]), strict=True))
            for each in (got, expected)
        )
        for name, wanted in [*expected.items()] if leniently else ():
            free = wanted.isnan()
            if name == "lse":
                free |= (wanted == -math.inf) & (got[name] < 0.98 * FINITE_EMPTY_LSE)
            got[name], expected[name] = got[name].masked_fill(free, 0), wanted.masked_fill(free, 0)
        return got, expected, {n: self.op.mismatches(n, got[n], e) for n, e in expected.items()}


class AdvisoryHarness(OpHarness):
    """Beside the checks against a host, finds the errors that a trace reports."""

    primary = True
    unasked: Collection[str] = ()  # the outputs that the host's call drops, and so cannot check

    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        expected = self._fitted(got, expected)
        if self.unasked:
            sides = self._compared(got, expected, leniently=True)
            ours, theirs, wrong = ({name: each[name] for name in self.unasked} for each in sides)
            judge.rule(ours, theirs, wrong, self.baseline)
        got, expected, wrong = self._compared(got, expected)
        judge.matches_reference = not any(each.any() for each in wrong.values())
        # The host decides what is right: its LSE of an empty request may be finite.
        finite = {name: value.isfinite() for name, value in expected.items()}
        got, expected = ({n: t.where(finite[n], 0) for n, t in x.items()} for x in (got, expected))
        none = {name: torch.zeros_like(each, dtype=torch.bool) for name, each in got.items()}
        judge.rule(got, expected, none, self.baseline, primary=True)


class ReferenceHarness(DefinitionHarness):
    """For anybody's definition: on random inputs, and by the tolerance of its dtypes."""

    def __init__(
        self,
        definition: Definition,
        reference: Reference,
        source: Inputs,
        magnitude: float = 1.0,
        for_timing: bool = False,
    ) -> None:
        source.refill(None, magnitude)
        others = _cold_copies(source.values) if for_timing else ()
        super().__init__(definition, reference, source.values, *others)
        self.source, self.magnitude = source, magnitude

    def refill(self, seed: int) -> None:
        self.source.refill(seed)

    def submit(self, judge: Judge, got: Tensors, expected: Tensors) -> None:
        expected = self._fitted(got, expected)
        if any(each.float().isnan().any() for each in expected.values()):
            if self.magnitude == 1:
                raise NotRunnable("the reference gives NaN on its inputs")
            return
        overflows = (each.float().isposinf().any() for each in expected.values())
        if self.magnitude > 1 and any(overflows):
            return
        precision = precision_of(self.definition)
        present = {name: each for name, each in expected.items() if each.numel()}
        wrong = {name: outliers(got[name], each, precision) for name, each in present.items()}
        if any(each.any() for each in wrong.values()):
            if self.magnitude > 1:
                sway = self._sway(present, precision)
                wrong = {n: outliers(got[n], e, precision, sway[n]) for n, e in present.items()}
            elif self.primary and not judge.loosened:
                self._require_steady(present, precision)
        share = share_of(self.definition)
        judge.rule(got, expected, wrong, self.baseline, share, self.magnitude, self.primary)

    def _again(self, expected: Tensors, **changes: Tensor) -> Tensors:
        again = self.results(self.reference(_cloned({**self.values, **changes})))
        return {name: torch.as_tensor(again[name]).to(each) for name, each in expected.items()}

    def _require_steady(self, expected: Tensors, precision: float) -> None:
        for name, again in self._again(expected).items():
            if outliers(again, expected[name], precision).any():
                raise NotRunnable(f"the reference gives another {name} each time")

    def _sway(self, expected: Tensors, precision: float) -> Tensors:
        """Large values can make a result very sensitive, as they do a softmax."""
        name = self.source.scaled
        assert name is not None
        value = self.values[name]
        sway = {n: torch.zeros_like(e).float() for n, e in expected.items()}
        generator = torch.Generator(value.device).manual_seed(new_seed())
        for _ in range(SWAY_DRAWS):
            noise = torch.empty_like(value, dtype=torch.float32)
            randomise(noise, generator, min(precision, 2**-7) / 2)
            jittered = (value.float() * (1 + noise)).to(value.dtype)
            for output, again in self._again(expected, **{name: jittered}).items():
                moved = (again.float() - expected[output].float()).abs().nan_to_num(0, 0)
                sway[output] = torch.maximum(sway[output], moved)
        return sway


@functools.cache
def _definition_of(op: Op) -> Definition:
    return Definition.model_validate(op.definition())


def _cold_copies(values: Values) -> list[Values]:
    """So many that successive calls find none of their inputs in the device's cache."""
    nbytes = sum(value.nbytes for value in values.values() if isinstance(value, Tensor))
    count = timing.cold_copies(hardware.default_index(), max(nbytes, 1))
    return [_cloned(values) for _ in range(count - 1)]


def _cloned(values: Values) -> dict[str, Any]:
    return {n: value.clone() if isinstance(value, Tensor) else value for n, value in values.items()}
