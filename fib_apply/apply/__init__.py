"""Substitution in the application's own functions, and the configuration of all substitution."""

from typing import TYPE_CHECKING

from fib_apply import lazy
from fib_apply.apply.decorator import apply
from fib_apply.apply.runtime import ApplyRuntime, disable_apply, enable_apply

if TYPE_CHECKING:
    from fib_apply.apply.config import ApplyConfig, ApplyConfigRegistry, get_default_registry

__all__ = [
    "ApplyConfig",
    "ApplyConfigRegistry",
    "ApplyRuntime",
    "apply",
    "disable_apply",
    "enable_apply",
    "get_default_registry",
]
__getattr__, __dir__ = lazy.exports(globals(), ["fib_apply.apply.config"])
