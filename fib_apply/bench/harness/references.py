"""Binds a definition to an op. A name never stands for the maths: the references must agree."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fib_apply import ops
from fib_apply.builders import as_outputs
from fib_apply.data import AxisConst, Definition
from fib_apply.errors import Declined
from fib_apply.ops.base import DTYPES, Op
from fib_apply.ops.sizes import Size
from fib_apply.tracing.workloads import same_interface

Reference = Callable[[Mapping[str, Any]], tuple[Any, ...]]


def reference_of(definition: Definition) -> Reference:
    """Executes the definition's source. Inputs are passed by name, as their order may differ."""
    scope: dict[str, Any] = {"__name__": "reference"}
    exec(definition.reference, scope)
    entry = scope[definition.reference_entry or "run"]
    by_name = set(inspect.signature(entry).parameters) >= set(definition.inputs)

    def reference(inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        returned = entry(**inputs) if by_name else entry(*inputs.values())
        return as_outputs(returned, definition.outputs)

    return reference


def bound_op(definition: Definition, traced: Iterable[Op]) -> Op | None:
    """The op whose maths is this definition's, among those traced and those its sizes suggest."""
    axes = {n: a.value for n, a in definition.axes.items() if isinstance(a, AxisConst) and a.value}
    dtypes = {str(spec.dtype) for spec in definition.outputs.values()} & set(DTYPES.values())
    guesses = [op for kind in ops.kinds().values() for d in dtypes for op in kind.guesses(axes, d)]
    try:
        stated = [ops.from_constants(definition.fib_apply["op"])] if definition.fib_apply else []
    except Declined:  # an older release traced constants that no op has now
        return None
    return next((op for op in [*stated, *traced, *guesses] if _agrees(definition, op)), None)


def _agrees(definition: Definition, op: Op) -> bool:
    ours = Definition.model_validate(op.definition())
    if definition.flaws or not same_interface(definition, ours):
        return False
    if definition.reference == ours.reference:
        return True
    reference = reference_of(definition)
    # Long requests, so that a window shows.
    ladder = op.ladder([Size(4, 64)], small=True)
    case = op.between(max(ladder, key=lambda each: (sum(each.lengths), each.rows)))
    for magnitude in op.magnitudes:
        inputs = op.inputs(case, torch.device("cpu"), magnitude)
        outputs = zip(ours.outputs, op.reference(inputs), reference(inputs), strict=True)
        if any(op.mismatches(name, theirs, expected).any() for name, expected, theirs in outputs):
            return False
    return True
