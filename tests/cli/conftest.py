import pytest

from fib_apply import settings


@pytest.fixture
def nothing_shipped(monkeypatch, tmp_path):
    """The shipped evidence is slow to read. A test may write its own to this folder."""
    monkeypatch.setattr(settings, "SHIPPED_DATASET", tmp_path / "shipped")
    return tmp_path / "shipped"
