import pytest

from tests.substitution import substituting


@pytest.fixture(params=["stock", "substituted"])
def one_call(request, flashinfer):
    """Every expectation is put to flashinfer too, so that it is the contract and not our own."""
    if request.param == "stock":
        yield
        return
    with substituting() as tally:
        yield
    assert (tally.hits, tally.misses, tally.declined) == (1, 0, {})
