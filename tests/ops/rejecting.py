"""Holds a way of solving an op to that op's own inputs and tolerance."""

import pytest
import torch

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def rejected(op, case, solve):
    """Whether some output of `solve(inputs)` is wrong at one of the op's magnitudes."""
    torch.manual_seed(0)
    names = [name for name in op.definition()["outputs"] if name != "lse"]  # as most calls are
    for magnitude in op.magnitudes:
        inputs = op.inputs(case, torch.device("cpu"), magnitude)
        got, expected = solve(inputs), op.reference(inputs)
        if any(op.mismatches(name, got[n], expected[n]).any() for n, name in enumerate(names)):
            return True
    return False
