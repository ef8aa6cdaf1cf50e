"""What one draw cannot show of a substituted sampler: its distribution, and the generator's."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fib_apply.adapters.base import Form
from fib_apply.bench.checks.judging import Mismatch
from fib_apply.bench.harness.base import default_device
from fib_apply.bench.harness.inputs import new_seed
from fib_apply.bench.harness.sampling import Law
from fib_apply.bench.harness.through_adapter import AdapterHarness
from fib_apply.candidates.candidate import Candidate
from fib_apply.evidence.records import REFERENCE
from fib_apply.ops.base import Op
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import Case

# At each of an op's magnitudes. An interpreted draw takes a tenth of a second.
ROWS, CALLS = 32, 512
INTERPRETED_ROWS, INTERPRETED_CALLS = 1, 1


def examine(op: Op, form: Form, case: Case, candidate: Candidate) -> None:
    """With the thresholds of `case`. Raises Mismatch."""
    assert isinstance(op, Draw)
    on_gpu = torch.cuda.is_available()
    rows, calls = (ROWS, CALLS) if on_gpu else (INTERPRETED_ROWS, INTERPRETED_CALLS)
    case = dataclasses.replace(case, rows=rows)
    for magnitude in op.magnitudes:
        if form == REFERENCE:
            inputs = op.inputs(case, default_device(), magnitude)
            draws = _by_name(op, inputs, candidate, calls)
        else:
            harness = AdapterHarness(op, form, case, magnitude)
            inputs, draws = {**harness.values}, _through_adapter(op, harness, candidate, calls)
        # A token at the very edge of the filter is allowed, and too rare to move any count.
        chances = op.chances(inputs) + 1e-20 * (op.chances(inputs, leniently=True) > 0)
        if fault := Law({"probs": chances}).bias(draws.long()):
            raise Mismatch(fault)


def _by_name(op: Draw, inputs: Mapping[str, Any], candidate: Candidate, calls: int) -> Tensor:
    from fib_apply.candidates.by_name import function_of

    function = function_of(candidate, op, [*inputs.values()])
    seeded = ({**inputs, "seed": new_seed()} for _ in range(calls))
    return torch.stack([function(*each.values())[0] for each in seeded], 1)


def _through_adapter(op: Draw, harness: AdapterHarness, candidate: Candidate, calls: int) -> Tensor:
    ours, x = harness.substituted(candidate)[0], harness.values[op.source]
    generator, seed = torch.Generator(x.device), new_seed()

    def first_draw(call: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        return call(generator=generator.manual_seed(seed)), generator.get_state()

    (_, expected), (tokens, state), (again, _) = map(first_draw, (harness.stock[0], ours, ours))
    if not state.equal(expected):
        raise Mismatch(f"it leaves the generator in another state than {harness.baseline} does")
    if not tokens.equal(again):
        raise Mismatch("it draws other tokens from the same seed")

    draw: Callable[..., Tensor] = ours
    return torch.stack([tokens, *(draw(generator=generator) for _ in range(calls - 1))], 1)
