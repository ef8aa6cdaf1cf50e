"""Small things that the tests of several adapters need."""

import torch

from fib_apply.candidates.candidate import Candidate, Choice
from tests.builders.solutions import solution
from tests.substitution import DEVICE


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def always(source, definition, name="own"):
    """Chooses a solution with that source, for `substituting`."""
    own = solution(name, source, definition)
    candidate = Candidate(own.name, own.digest, {}, own)
    return lambda call: Choice(candidate, candidate)
