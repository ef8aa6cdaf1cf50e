"""Ops, adapters and kernels are found by looking, so that no list of them needs editing."""

import importlib
import pkgutil
from types import ModuleType


def modules_of(package: str) -> list[ModuleType]:
    folders = importlib.import_module(package).__path__
    names = sorted({found.name for found in pkgutil.iter_modules(folders)})
    return [importlib.import_module(f"{package}.{name}") for name in names]
