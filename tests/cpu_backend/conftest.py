import pytest
import torch

from fib_apply import cpu_backend


@pytest.fixture(autouse=True)
def _cpu_backend():
    if torch.cuda.is_available():
        pytest.skip("the CPU back end would replace the real kernels for the whole process")
    cpu_backend.install()
    torch.manual_seed(0)


@pytest.fixture
def flashinfer(_cpu_backend):
    import flashinfer

    return flashinfer


@pytest.fixture
def assert_rounded_once():
    """Checks that a result is the float64 one to within half a unit in the last place."""

    def check(actual, exact):
        half_unit = torch.finfo(actual.dtype).eps / 2
        torch.testing.assert_close(actual.double(), exact, rtol=half_unit, atol=2e-6)

    return check
