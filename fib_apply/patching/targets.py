"""Finds each adapter's function in the installed host, and replaces all of its aliases."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from fib_apply.adapters.base import Adapter, adapters
from fib_apply.adapters.fused import Chain
from fib_apply.adapters.hosts import Host
from fib_apply.dispatch import active
from fib_apply.dispatch.site import Site
from fib_apply.log import logger, summarise, warn_once
from fib_apply.patching.other_patchers import (
    BENCH,
    after_bench_patches,
    patcher_of,
    warn_of_patcher,
)


class Patch(NamedTuple):
    owner: Any  # the module or class that defines the function
    original: Callable[..., Any]
    wrapper: Callable[..., Any]


_PARTIALS = (functools.partial, functools.partialmethod)
_patches: list[Patch] = []


def patch(host: Host) -> None:
    if not any(site.adapter.host is host for site in active.sites):
        _patch([each for each in adapters().values() if each.host is host])


def modules_of(host: Host) -> list[str]:
    """Those that hold its adapted functions."""
    return [*{each.module: None for each in adapters().values() if each.host is host}]


def patch_module(name: str) -> None:
    """Of a lazy host. A module that has been executed anew has new functions."""
    wrappers = [site.wrapper for site in active.sites]
    own = (each for each in adapters().values() if each.module == name)
    _patch([each for each in own if _function_at(each.target) not in wrappers])


def _patch(chosen: Sequence[Adapter]) -> None:
    for adapter in sorted(chosen, key=lambda each: len(each.parts)):
        try:
            _patches.extend(_join(adapter) if isinstance(adapter, Chain) else _prepare(adapter))
        except Exception as error:
            warn_once(
                f"{adapter.target} does not fit its adapter ({summarise(error)}), so it runs "
                "unmodified. Upgrade fib_apply.",
                cause=summarise(error),  # a submodule that raises holds several
            )
    # `run_return_lse` and its like hold the original inside a partial, so they are replaced whole.
    for owner, original, wrapper in [*_patches]:
        for value in vars(owner).values():
            if type(value) in _PARTIALS and value.func is original:
                partial = type(value)(wrapper, *value.args, **value.keywords)
                _patches.append(Patch(owner, value, partial))
    _replace([(each.original, each.wrapper) for each in _patches])
    active.refresh()
    after_bench_patches(_warn_of_overlaps)


def restore() -> None:
    _replace([(each.wrapper, each.original) for each in _patches])
    _patches.clear()
    while active.sites:
        site = active.sites.pop()
        site.configure(None, None)
        active.removed.append((site.adapter.name, *site.counts()))


def _warn_of_overlaps() -> None:
    for target in (site.adapter.target for site in active.sites):
        if patcher_of(_function_at(target)) == BENCH:
            warn_of_patcher(BENCH, target, "fib_apply sees only the calls that it passes on")


def _prepare(adapter: Adapter) -> list[Patch]:
    """All of an adapter's patches, or none."""
    found = _find([adapter.target])
    if found is None:
        logger.info("fib_apply: this %s has no %s", adapter.host.name, adapter.target)
        return []
    owner, original = found
    if patcher := patcher_of(original):
        warn_of_patcher(patcher, adapter.target, "it is left alone")
        return []
    site = Site(adapter, original)
    patches = [Patch(owner, original, site.wrapper)]
    for observer in adapter.observers():
        if found := _find(observer.targets):
            patches.append(Patch(*found, site.observing(observer, found[1])))
    active.sites.append(site)
    return patches


def _join(chain: Chain) -> list[Patch]:
    """A chain has a site if all its parts have, and patches nothing."""
    originals = {site.adapter.name: site.original for site in active.sites}
    if originals.keys() >= {*chain.parts}:
        functions = [originals[name] for name in chain.parts]
        active.sites.append(Site(chain, functools.partial(chain.separately, functions)))
    return []


def _find(targets: Sequence[str]) -> tuple[Any, Callable[..., Any]] | None:
    for target in targets:
        module, path = target.split(":")
        try:
            owner, _, original = wrapt.resolve_path(importlib.import_module(module), path)
        except (ImportError, AttributeError):  # the ROCm port lacks whole families of ops
            continue
        return owner, original
    return None


def _function_at(target: str) -> object:
    return found[1] if (found := _find([target])) else None


def _replace(pairs: Sequence[tuple[Any, Any]]) -> None:
    """By identity, so that an attribute which somebody else has patched since is left alone."""
    replacements = {id(old): new for old, new in pairs}
    for owner, attributes in _namespaces():
        if not replacements.keys().isdisjoint(map(id, list(attributes.values()))):
            for name, value in list(attributes.items()):
                if id(value) in replacements:
                    wrapt.apply_patch(owner, name, replacements[id(value)])


def _namespaces() -> Iterator[tuple[Any, Any]]:
    """Every module, since the application may have imported a function by name already."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):  # without waking a lazy module
            yield module, object.__getattribute__(module, "__dict__")
    for each in _patches:
        if isinstance(each.owner, type):
            yield each.owner, vars(each.owner)
