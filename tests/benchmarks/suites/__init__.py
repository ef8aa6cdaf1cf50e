"""The calls that `against_flashinfer` makes. Each file lists its own as `SUITES`."""

from typing import NamedTuple

from fib_apply.discovery import modules_of
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Case


class Shape(NamedTuple):
    group: str
    name: str
    op: Op
    case: Case
    backend: str = "fa2"  # of the wrapper that the application made, for attention
    flags: tuple[str, ...] = ()
    alone: bool = False  # held against `backend` only, and not against the best of them all
    function: str = ""  # where several compute the op, and it is not the first


def suites() -> dict:
    return {each.__name__: each for module in modules_of(__name__) for each in module.SUITES}
