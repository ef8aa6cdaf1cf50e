"""The lines in docs/apply.md that convert other models' weights."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import CHECKOUT

PAGE = (CHECKOUT / "docs" / "apply.md").read_text(encoding="utf-8")
EXPERTS, HIDDEN, INNER = 3, 64, 32


@pytest.mark.parametrize("row", range(3))
def test_each_rearrangement_of_weights_gives_the_layers_own(row):
    gate, up = torch.randn(2, EXPERTS, INNER, HIDDEN)
    down = torch.randn(EXPERTS, HIDDEN, INNER)
    linears = {"gates": gate, "ups": up, "downs": down}
    theirs = {
        **{name: [SimpleNamespace(weight=x) for x in each] for name, each in linears.items()},
        **{"w1": gate.flatten(0, 1), "v1": up.flatten(0, 1), "w2": down.mT.flatten(0, 1)},
        "weight1": torch.cat([gate.mT, up.mT], 2).reshape(HIDDEN, -1),
        "weight2": down.mT.flatten(0, 1),
        **{"E": EXPERTS, "I": INNER, "H": HIDDEN, "torch": torch},
    }
    sources = re.findall(r"^gate_up = (.*)\ndown = (.*)", PAGE, re.MULTILINE)[row]
    for source, expected in zip(sources, (torch.cat([gate, up], 1), down), strict=True):
        got = eval(source, theirs)
        assert got.equal(expected) and got.is_contiguous()
