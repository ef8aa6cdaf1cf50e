"""Why no traced call can reach a winner: the public GEMMs, for one, are fp16, and servers bf16."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fib_apply.data import Definition, TraceSet
from fib_apply.data.workload import CALL_FIELD

Constants = Mapping[str, Any]


class TracedDefinition(NamedTuple):
    definition: Definition
    constants: Constants
    by_name: bool  # through `apply`, which reaches only the definition that it names


class Reach:
    def __init__(self, dataset: TraceSet) -> None:
        traced = {}
        for name, definition in dataset.definitions.items():
            for trace in dataset.workloads.get(name, ()):
                op = (trace.workload.fib_apply or {}).get("op")
                call = (trace.workload.model_extra or {}).get(CALL_FIELD)
                known = op or (call.get("differs") if isinstance(call, dict) else None)
                if isinstance(known, dict):
                    traced[name, repr(known)] = TracedDefinition(
                        definition, {**_constants(definition), **known}, not op
                    )
        self._traced = list(traced.values())

    def why_not(self, definition: Definition, op: Constants) -> str | None:
        """`op` is that of the winner's evidence. None if it is reached, or nothing was traced."""
        ours = {**_constants(definition), **op}
        gaps = []
        for each in self._traced:
            theirs = each.constants
            if _family(each.definition) == _family(definition):
                gap = [
                    f"{name} is {value}, and traced calls have {theirs[name]}"
                    for name, value in ours.items()
                    if theirs.get(name, value) != value
                ]
                if each.by_name and each.definition is not definition:
                    gap = gap or [f"traced calls name {each.definition.name}"]
                gaps.append(gap)
        if not gaps:
            return "no traced call is of this op" if self._traced else None
        nearest = min(gaps, key=len)
        return "; ".join(nearest) or None


def _family(definition: Definition) -> tuple[str, int]:
    return definition.op_type, len(definition.inputs)


def _constants(definition: Definition) -> Constants:
    dtypes = [str(spec.dtype) for spec in definition.inputs.values() if spec.shape]
    return {**({"dtype": dtypes[0]} if dtypes else {}), **definition.const_axes}
