import importlib.util
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.conftest import STAND_INS


def is_real(host):
    spec = importlib.util.find_spec(host)
    return spec is not None and not spec.submodule_search_locations[0].startswith(str(STAND_INS))


def needs(host):
    return pytest.mark.skipif(not is_real(host), reason=f"{host} is not installed")


@pytest.fixture(autouse=True)
def _off_rocm(monkeypatch):
    """vLLM's module for ROCm asks for a GPU as it is imported. This one leads to Triton kernels."""
    if not torch.version.hip and is_real("vllm"):
        names = ("on_gfx115x", "on_rdna", "on_gfx1x", "on_gfx11", "on_rdna4", "on_gfx1250")
        answers = dict.fromkeys((*names, "use_rocm_custom_paged_attention"), lambda *_: False)
        answers |= dict.fromkeys(("on_gfx9", "on_gfx950"), lambda: True)
        monkeypatch.setitem(sys.modules, "vllm.platforms.rocm", SimpleNamespace(**answers))


@pytest.fixture(autouse=True, scope="session")
def _aiter_off_rocm():
    """A checkout of aiter, under AITER_TRITON_ONLY=1, still asks about the GPU as it loads."""
    if torch.version.hip or not is_real("aiter"):
        return
    import triton
    from triton.backends.compiler import GPUTarget

    if not torch.cuda.is_available():
        target = GPUTarget("hip", "gfx942", 64)
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
        importlib.import_module("aiter.ops.triton.utils.device_info").get_num_sms = lambda: 304
    kernels = importlib.import_module("aiter.ops.triton._triton_kernels")
    package = ModuleType(f"{kernels.__name__}.flash_attn_triton_amd")  # without its initialiser
    package.__path__ = [f"{kernels.__path__[0]}/flash_attn_triton_amd"]
    sys.modules[package.__name__] = package
