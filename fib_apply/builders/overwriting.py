"""Lets a solution overwrite the inputs that flashinfer's own op overwrites.

It gets copies of those, so the caller's stay intact: the adapter can then commit the result, or
fall back after a failure. Overwriting any other input is a fault, for the benchmark to find.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fib_apply import hardware
from fib_apply.builders.calling import Function

_OVERWRITTEN_BY_KIND = {"fused_add_rmsnorm": ("hidden_states", "residual")}
_PROBE = 38.5  # unlike any normalised value


def sparing_inputs(function: Function, definition: Mapping[str, Any]) -> Function:
    kind = (definition.get("fib_apply") or {}).get("op", {}).get("kind")
    allowed = [list(definition["inputs"]).index(n) for n in _OVERWRITTEN_BY_KIND.get(kind, ())]
    if not allowed:
        return function
    copied: list[int] | None = None

    def sparing(*inputs: Any, out: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        nonlocal copied
        if copied is None:
            if hardware.capturing(inputs[allowed[0]].get_device()):  # a probe synchronises
                return function(*_copying(inputs, allowed), out=out)
            copied = _probe(function, inputs, allowed)
        return function(*(_copying(inputs, copied) if copied else inputs), out=out)

    return sparing


def _probe(function: Function, inputs: Sequence[Any], allowed: list[int]) -> list[int]:
    """Which it does overwrite. With made-up values: a warm-up's zeros would show no change."""
    values = _copying(inputs, allowed)
    for number in allowed:
        values[number].fill_(_PROBE)
    function(*values)
    return [number for number in allowed if (values[number] != _PROBE).any()]


def _copying(inputs: Sequence[Any], numbers: list[int]) -> list[Any]:
    return [value.clone() if number in numbers else value for number, value in enumerate(inputs)]
