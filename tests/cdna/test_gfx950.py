"""Every shipped kernel's gfx950 assembly, executed. A file each, so that two workers share them."""

import pytest

from tests.cdna.device import check, trials_for


@pytest.mark.parametrize("trial", trials_for("gfx950"))
def test_matches_the_reference(devices, trial):
    check(devices["gfx950"], trial)
