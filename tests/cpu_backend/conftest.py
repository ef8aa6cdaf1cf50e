import pytest
import torch


@pytest.fixture(autouse=True)
def _cpu_backend():
    if torch.cuda.is_available():
        pytest.skip("the CPU back end would replace the real kernels for the whole process")
    torch.manual_seed(0)
