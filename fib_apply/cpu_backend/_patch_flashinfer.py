"""Point flashinfer's module getters at the torch stand-ins.

Public functions and wrapper methods are left alone, so adapters may wrap them at any time.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fib_apply.cpu_backend._compiled import CompiledModule
from fib_apply.cpu_backend._decode import DecodeModule, TensorCoreModule
from fib_apply.cpu_backend._layers import ActivationModule, PageModule
from fib_apply.cpu_backend._norm import NormModule
from fib_apply.cpu_backend._rope import RopeModule
from fib_apply.cpu_backend._sampling import SamplingModule, with_any_generator

# The oldest architecture with bf16, for which flashinfer picks none of its special back ends.
_COMPUTE_CAPABILITY = (8, 0)


def patch() -> None:
    _serve("norm", "get_norm_module", NormModule())
    _serve("rope", "get_rope_module", RopeModule())
    _serve("page", "get_page_module", PageModule())
    _serve("activation", "get_act_and_mul_module", ActivationModule())
    # Otherwise 0.7 prefers its CuTe kernels to the module.
    _replace("norm", _USE_CUDA_NORM=True)
    _replace(
        "decode",
        get_batch_decode_module=DecodeModule,
        get_batch_prefill_module=_get_batch_prefill_module,
        get_compute_capability=lambda device: _COMPUTE_CAPABILITY,
        determine_attention_backend=lambda *args, **kwargs: "fa2",
        torch=_overlay(
            torch, empty=_empty_unpinned, cuda=_overlay(torch.cuda, device=contextlib.nullcontext)
        ),
    )
    sampling = importlib.import_module("flashinfer.sampling")
    if hasattr(sampling, "get_seed_and_offset"):  # ROCm's 0.2.5 cannot sample
        _replace(
            "sampling",
            gen_sampling_module=SamplingModule,
            get_seed_and_offset=with_any_generator(sampling.get_seed_and_offset),
            _get_row_states_buffer=lambda *args: torch.empty(0),
            _TOP_K_FIRST_FAST_PATH_MAX_K=0,  # that path is another module's
        )


def _serve(submodule: str, getter: str, module: CompiledModule) -> None:
    # ROCm's 0.2.5 fetches kernels one by one, through `get_module_attr`.
    _replace(
        submodule,
        **{getter: lambda *args: module},
        get_module_attr=lambda name: getattr(module, name),
    )


def _replace(submodule: str, **replacements: object) -> None:
    """Replace those of the names that this release has."""
    # Not an attribute of the root: ROCm's 0.5.3 aliases `decode` in sys.modules alone.
    namespace = vars(importlib.import_module(f"flashinfer.{submodule}"))
    namespace.update({name: replacements[name] for name in replacements.keys() & namespace.keys()})


def _get_batch_prefill_module(
    backend: str, *args: Any
) -> TensorCoreModule | Callable[..., TensorCoreModule]:
    if backend not in ("fa2", "fa3"):
        raise NotImplementedError(f"fib_apply's CPU back end has no {backend} attention")
    # ROCm's 0.2.5 passes the back end first, and the rest in a second call.
    return TensorCoreModule(*args) if args else TensorCoreModule


def _overlay(module: ModuleType, **overrides: object) -> ModuleType:
    """A view of `module` with some names changed; the module itself is untouched."""
    view = ModuleType(module.__name__)
    vars(view).update(overrides, __getattr__=functools.partial(getattr, module))
    return view


def _empty_unpinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
    return torch.empty(*args, **kwargs)
