import pytest

from fib_apply import settings
from tests.evidence.measured import Dataset


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    """Stands for the evidence that comes with the package."""
    monkeypatch.setattr(settings, "SHIPPED_DATASET", tmp_path / "shipped")
    return Dataset(tmp_path / "shipped")


@pytest.fixture
def dataset(flashinfer, dataset_path):
    return Dataset(dataset_path)
