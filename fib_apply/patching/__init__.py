"""Puts the adapters in place when their host is imported, and takes them out again."""

import functools
import sys
import threading
from types import ModuleType

import wrapt

from fib_apply import settings, usage
from fib_apply.adapters.hosts import Host, hosts
from fib_apply.dispatch import active
from fib_apply.log import summarise, warn_once

_lock = threading.RLock()
_wanted = False


def install() -> None:
    """Patch each host now, or when it is imported. `import fib_apply` has done this already."""
    global _wanted
    with _lock:
        if _wanted:
            return
        _wanted = True
    # The root package, since the ROCm port swaps submodules at the end of its import.
    for host in hosts().values():
        if not host.setting or settings.toggle(host.setting):
            hook = functools.partial(_imported, host)
            wrapt.register_post_import_hook(hook, host.package or host.name)


def uninstall() -> None:
    """Restore the hosts' own functions. A wrapper that somebody still holds passes calls on."""
    global _wanted
    with _lock:
        _wanted = False
        if targets := sys.modules.get(f"{__name__}.targets"):
            targets.restore()


def _imported(host: Host, _: ModuleType) -> None:
    ours = [module for name, module in list(sys.modules.items()) if name.startswith("fib_apply.")]
    if host.required and any(getattr(module.__spec__, "_initializing", False) for module in ours):
        # One of our own modules is importing it, and the adapters may need that one whole.
        active.put_off.append(functools.partial(_patch, host))
    else:
        _patch(host)


def _patch(host: Host, module: ModuleType | None = None) -> None:
    """All of a host, or one `module` of a lazy one."""
    with _lock:
        if not _wanted:
            return
        try:
            from fib_apply.torch_internals import Feature, available

            if not available(Feature.ADAPTERS):
                usage.note_call()  # or a second line would ask why no call was adapted
                return
            from fib_apply.patching import linear, targets

            linear.patch()
            if module:
                targets.patch_module(module.__name__)
                _follow(host, module)
            elif host.lazy:
                for name in targets.modules_of(host):
                    wrapt.register_post_import_hook(functools.partial(_patch, host), name)
            elif not host.required:
                targets.patch(host)
        except Exception as error:  # Raising would fail the application's own import.
            warn_once(f"{host.name} runs unmodified, since patching it failed: {summarise(error)}")


def _follow(host: Host, module: ModuleType) -> None:
    """aiter executes a module again if it is imported by its old name, and a hook fires once."""

    class Loader(wrapt.ObjectProxy):  # type: ignore[type-arg]
        _self_follows = True

        def exec_module(self, module: ModuleType) -> None:
            self.__wrapped__.exec_module(module)
            _patch(host, module)

    if (spec := module.__spec__) and not hasattr(spec.loader, "_self_follows"):
        spec.loader = Loader(spec.loader)  # type: ignore[assignment]
