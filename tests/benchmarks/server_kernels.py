"""Lets vLLM's and aiter's Triton kernels run on an NVIDIA GPU, with nothing else of theirs.

VLLM_SOURCE names an unpacked wheel, and AITER_SOURCE a checkout. Their kernels and launchers run
unedited. The modules that would ask for a server or an AMD GPU are replaced.
"""

import enum
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import triton
import wrapt

from fib_apply.adapters.base import adapters

AITER_KERNELS = ".ops.triton._triton_kernels"


def _package(name, root, **attributes):
    """With its real submodules, and without its initialiser."""
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes, __path__=[str(Path(root, *name.split(".")))])


def _import(*names):
    for name in names:
        importlib.import_module(adapters()[name].module)


def _answers(**answers):
    return {name: lambda *_, answer=answer: answer for name, answer in answers.items()}


def _set_up_vllm():
    if (root := os.getenv("VLLM_SOURCE")) and "vllm" not in sys.modules:
        platform = _answers(fp8_dtype=torch.float8_e4m3fn, get_device_capability=(9, 0))
        platform |= _answers(is_rocm=False, is_xpu=False, is_cuda=True, has_device_capability=True)
        platform["is_device_capability_family"] = lambda family: family == 90
        rocm = _answers(on_gfx115x=False, on_rdna=False, use_rocm_custom_paged_attention=False)
        modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
        for name, attributes in {
            "vllm": {},
            "vllm._custom_ops": {},
            "vllm.envs": {"VLLM_BATCH_INVARIANT": False},
            "vllm.logger": _answers(
                init_logger=SimpleNamespace(warning_once=id, warning=lambda *_: None)
            ),
            "vllm.platforms": {"current_platform": SimpleNamespace(**platform)},
            "vllm.platforms.rocm": rocm,
            "vllm.triton_utils": {"triton": triton, "tl": triton.language},
            "vllm.v1.kv_cache_interface": {"KVQuantMode": enum.IntEnum("Mode", modes, start=0)},
        }.items():
            _package(name, root, **attributes)
        _announce("vllm")
    return root


def load_vllm():
    _set_up_vllm()
    _import("vllm_paged_decode", "vllm_unified_attention")


def load_vllm_alone(name):
    """A module of vLLM, with mocks for those of vLLM's that it imports, and for its packages."""
    parts = ["vllm", *name.split(".")]
    if root := _set_up_vllm():
        for depth in range(2, len(parts)):
            if ".".join(parts[:depth]) not in sys.modules:
                _package(".".join(parts[:depth]), root)
        source = Path(root, *parts).with_suffix(".py").read_text()
        for imported in re.findall(r"^(?:from|import) (vllm[\w.]+)", source, re.M):
            sys.modules.setdefault(imported, MagicMock())
    return importlib.import_module(".".join(parts))


def load_aiter():
    if root := os.getenv("AITER_SOURCE"):
        for name in ("", ".ops.triton", f"{AITER_KERNELS}.flash_attn_triton_amd"):
            _package(f"aiter{name}", root)
        for name in (".jit", ".ops.triton._gluon_kernels"):
            sys.modules[f"aiter{name}"] = None
        _announce("aiter")
        kernels = importlib.import_module(f"aiter{AITER_KERNELS}.attention.unified_attention")
        for kernel in vars(kernels).values():
            if isinstance(kernel, triton.runtime.KernelInterface):
                kernel.run = _without_amd_options(kernel)
    _import("aiter_unified_attention")


def _without_amd_options(kernel):
    run = kernel.run
    if "waves_per_eu" in kernel.arg_names:
        return run
    return lambda *arguments, waves_per_eu=0, **options: run(*arguments, **options)


def _announce(host):
    wrapt.notify_module_loaded(sys.modules[host])
