"""A shipped kernel as a function of its definition's inputs, with no adapter in between.

The kernel's `from_inputs` runs once for a shape. Later calls repeat its allocations and launches.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from fib_apply import hardware
from fib_apply.adapters.base import require
from fib_apply.admission import EVER_NEW, Admission
from fib_apply.builders.calling import Function, device_of
from fib_apply.candidates.candidate import Candidate
from fib_apply.candidates.codegen import CallRecorder
from fib_apply.kernels.launch import background, launcher
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.kernels.launch.launcher import Launch
from fib_apply.ops.base import Op

MOST_KEPT = 1024
_EACH_CALL = ("seed", "offset")  # of a draw. Any other scalar may shape the launches.
_launchers: dict[Hashable, launcher.Launcher] = {}
_compile = functools.lru_cache(MOST_KEPT)(compile)


class _Changing(int):
    """A scalar input that can be found again, by identity, among a launch's scalars."""


def function_of(
    candidate: Candidate, op: Op, examples: Sequence[Any], wait: bool = True
) -> Function:
    """Builds and loads it for contiguous tensors of these shapes. No kernel is launched.

    Without `wait`, this and the function decline a call that would be dear.
    """
    first = _bound(candidate, op, examples, wait)
    named = enumerate(zip(_input_names(op), examples, strict=True))
    fixed = [n for n, (name, x) in named if not isinstance(x, Tensor) and name not in _EACH_CALL]
    if not fixed:
        return first
    scalars_of, device = operator.itemgetter(*fixed), _device(examples)
    variants, calls = {scalars_of(examples): first}, 0
    admission = Admission(lambda: calls)

    def function(*inputs: Any, out: Sequence[Tensor] | None = None) -> tuple[Tensor, ...]:
        nonlocal calls
        variant = variants.get(scalars_of(inputs))
        if variant is None:
            require(not hardware.capturing(device), "first seen under graph capture")
            require(wait or admission.admits(scalars_of(inputs)), EVER_NEW)
            if len(variants) >= MOST_KEPT:
                variants.clear()
            variant = variants[scalars_of(inputs)] = _bound(candidate, op, inputs, wait)
        calls += 1
        return variant(*inputs, out=out)

    return function


def launches_of(
    candidate: Candidate, op: Op, inputs: Sequence[Any]
) -> tuple[Sequence[Launch], Sequence[Tensor]]:
    """With the outputs that they write."""
    named = dict(zip(_input_names(op), inputs, strict=True))
    gpu = hardware.identify(_device(inputs))
    module = kernels()[candidate.name].usable(op, gpu)
    launches, outputs = module.from_inputs(op, candidate.config, gpu, named)
    return launches, outputs


def _bound(candidate: Candidate, op: Op, examples: Sequence[Any], wait: bool) -> Function:
    named = zip(_input_names(op), examples, strict=True)
    values = {f"input{n}": _stand_in(*each) for n, each in enumerate(named)}
    tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
    with CallRecorder(tensors) as recorded:
        launches, outputs = launches_of(candidate, op, [*values.values()])
    # A kernel that updates a cache in place returns all of it.
    outputs = [next((x for x in tensors.values() if _holds(x, each)), each) for each in outputs]
    lines = recorded.lines([tensor for each in launches for tensor in each.tensors], outputs)
    changing = {id(x): name for name, x in values.items() if isinstance(x, _Changing)}
    for _, run in itertools.groupby(launches, lambda x: (x.specialised, [*map(id, x.tensors)])):
        group = list(run)
        arguments = [*map(recorded.source, group[0].tensors)]
        if changing:
            scalars = (changing.get(id(x)) or recorded.source(x) for x in group[0].scalars)
            arguments.append(f"supply=lambda: ({', '.join(scalars)},)")
        lines.append(f"{recorded.source(launcher_for(group, wait))}({', '.join(arguments)})")
    head = f"def function({', '.join(values)}, out=None):"
    source = "\n    ".join([head, *lines, f"return {recorded.source(tuple(outputs))}"])
    exec(_compile(source, f"<{candidate.name}>", "exec"), recorded.scope)
    function: Function = recorded.scope.pop("function")
    return function


def _stand_in(name: str, value: Any) -> Any:
    """An object of its own, even if one tensor is passed twice."""
    if isinstance(value, Tensor):
        return value.detach()
    return _Changing(value) if name in _EACH_CALL else value


def _holds(whole: Tensor, part: Tensor) -> bool:
    return 0 <= part.data_ptr() - whole.data_ptr() < whole.nbytes


def launcher_for(group: Sequence[Launch], wait: bool = True) -> Callable[..., None]:
    """A decode step's shapes are seldom those of the last, but its launches mostly are."""
    tensors = [(tensor.dtype, tensor.device) for tensor in group[0].tensors]
    facts = [(each.grid, each.scalars, each.keywords, each.varying) for each in group]
    key = (wait, *(id(each.kernel) for each in group), repr([tensors, facts]))
    if (found := _launchers.get(key)) is None:
        if len(_launchers) >= MOST_KEPT:
            _launchers.clear()
        found = _launchers[key] = background.binder(wait)(group)
    return found


def _device(inputs: Sequence[Any]) -> int:
    device = device_of(inputs)
    return hardware.CPU_INDEX if device.type == "cpu" else device.index


@functools.cache
def _input_names(op: Op) -> tuple[str, ...]:
    return tuple(op.definition()["inputs"])
