import pytest

from tests.substitution import substituting


@pytest.fixture(params=["stock", "substituted"])
def all_hit(request, flashinfer):
    """Every expectation is put to flashinfer too, so that it is the contract and not our own."""
    if request.param == "stock":
        yield
        return
    with substituting() as tally:
        yield
    assert tally.hits and (tally.misses, tally.declined) == (0, {})
    assert tally.hits == 1 or "one_call" not in request.fixturenames


@pytest.fixture
def one_call(all_hit):
    """The same, for a test that makes exactly one call."""
