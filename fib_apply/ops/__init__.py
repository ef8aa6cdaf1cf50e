"""What each op means: constants, axes, torch reference, test inputs and tolerance."""

import functools
from collections.abc import Mapping
from typing import Any

from fib_apply.discovery import modules_of
from fib_apply.ops.base import Op


@functools.cache
def kinds() -> dict[str, type[Op]]:
    return {op.kind: op for module in modules_of(__name__) for op in getattr(module, "OPS", ())}


def from_constants(constants: Mapping[str, Any]) -> Op:
    """The inverse of `Op.constants`."""
    fields = dict(constants)
    return kinds()[fields.pop("kind")](**fields)
