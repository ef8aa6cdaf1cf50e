"""Changes names inside flashinfer's submodules, so that they reach the stand-ins."""

import contextlib
import functools
import importlib
from types import ModuleType, SimpleNamespace
from typing import Any

import torch


def compute_capability(device: object) -> tuple[int, int]:
    """The oldest architecture with bf16, for which flashinfer picks no special back end."""
    return 8, 0


def replace(module: str, **replacements: object) -> None:
    """Replace those of the names that this release has."""
    # By name: the ROCm port aliases `decode` in sys.modules alone.
    namespace = vars(importlib.import_module(module))
    namespace.update({name: replacements[name] for name in replacements.keys() & namespace.keys()})


def torch_without_cuda() -> ModuleType:
    """For a submodule that pins memory, enters a device or records events."""
    done = SimpleNamespace(query=lambda: True, record=lambda stream: None)
    events = {"Event": lambda **_: done, "current_stream": lambda device: None}
    cuda = _overlay(torch.cuda, device=contextlib.nullcontext, **events)
    return _overlay(torch, empty=_empty_unpinned, cuda=cuda)


def _overlay(module: ModuleType, **overrides: object) -> ModuleType:
    """A view of `module` with some names changed; the module itself is untouched."""
    view = ModuleType(module.__name__)
    vars(view).update(overrides, __getattr__=functools.partial(getattr, module))
    return view


def _empty_unpinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
    return torch.empty(*args, **kwargs)
