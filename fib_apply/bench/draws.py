"""What one draw cannot show of a substituted sampler: its distribution, and the generator's."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from fib_apply.adapters.base import Form
from fib_apply.bench.checking import Mismatch
from fib_apply.bench.inputs import new_seed
from fib_apply.bench.sampling import Law
from fib_apply.bench.stage import Stage
from fib_apply.dispatch.candidate import Candidate
from fib_apply.ops.base import Op
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import Case

# At each of an op's magnitudes. An interpreted draw takes a tenth of a second.
ROWS, CALLS = 32, 512
INTERPRETED_ROWS, INTERPRETED_CALLS = 1, 1


def examine(op: Op, form: Form, case: Case, candidate: Candidate) -> None:
    """With the thresholds of `case`. Raises Mismatch."""
    on_gpu = torch.cuda.is_available()
    rows, calls = (ROWS, CALLS) if on_gpu else (INTERPRETED_ROWS, INTERPRETED_CALLS)
    for magnitude in op.magnitudes:
        _examine(Stage(op, form, dataclasses.replace(case, rows=rows), magnitude), candidate, calls)


def _examine(stage: Stage, candidate: Candidate, calls: int) -> None:
    op, ours = stage.op, stage.substituted(candidate)[0]
    assert isinstance(op, Draw)
    x = stage.inputs[op.source]
    generator, seed = torch.Generator(x.device), new_seed()

    def first_draw(call: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        return call(generator=generator.manual_seed(seed)), generator.get_state()

    (_, expected), (tokens, state), (again, _) = map(first_draw, (stage.stock[0], ours, ours))
    if not state.equal(expected):
        raise Mismatch("it leaves the generator in another state than flashinfer does")
    if not tokens.equal(again):
        raise Mismatch("it draws other tokens from the same seed")

    draw: Callable[..., Tensor] = ours
    draws = torch.stack([tokens, *(draw(generator=generator) for _ in range(calls - 1))], 1)
    # A token at the very edge of the filter is allowed, and too rare to move any count.
    chances = op.chances(stage.inputs) + 1e-20 * (op.chances(stage.inputs, leniently=True) > 0)
    if fault := Law({"probs": chances}).bias(draws.long()):
        raise Mismatch(fault)
