"""A host is a library whose calls are adapted. Each has a folder here, with its record in it.

Part of `import fib_apply`, so neither this nor a folder's `__init__.py` imports anything heavy.
"""

import functools
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Host(NamedTuple):
    name: str  # of its package, and so in its adapters' targets, in evidence and in messages
    distribution: str  # what pip calls it
    setting: str = ""  # a toggle without which its calls are left alone
    # Whether fib_apply itself needs it. Then it is never absent, its version is among the
    # toolchain's, and it is patched by its own dispatcher.
    required: bool = False
    # Whether it is left alone until the application or a record asks for it. Then its absence is
    # no fault, and each of its modules is patched as somebody else imports it.
    lazy: bool = False
    package: str = ""  # whose import is awaited, if its own is a namespace, which fires no hook
    backend: str = ""  # what forms call its usual implementation, if not by its own name
    # By a form's back end, another host that may do the work. Evidence names its version too.
    delegates: Mapping[str, str] = {}


@functools.cache
def hosts() -> dict[str, Host]:
    """By name, the required ones first and the lazy ones last."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    found = [importlib.import_module(f"{__package__}.{name}").HOST for name in folders]
    return {each.name: each for each in sorted(found, key=lambda x: (not x.required, x.lazy))}


def optional_hosts() -> list[str]:
    return [host.name for host in hosts().values() if not host.required]


def usual_hosts() -> list[str]:
    """The optional ones that commands import unasked."""
    return [name for name in optional_hosts() if not hosts()[name].lazy]


def version_of(name: str) -> str:
    """Empty if it is not known. That of a lazy host is known without importing it."""
    stated = str(getattr(sys.modules.get(name), "__version__", ""))
    return (hosts()[name].lazy and _installed(hosts()[name].distribution)) or stated


@functools.cache
def _installed(distribution: str) -> str:
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name=distribution)), "")
