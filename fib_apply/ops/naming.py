"""Finds the op that a definition's name stands for.

An op only says how its name is written. Trying out constants spares each op a parser to match.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

from fib_apply.ops import fp8, kinds
from fib_apply.ops.base import DTYPES, Op

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]\d+)?")
# Values that an op's samples need not show.
_WORDS = {
    "dtype": [*DTYPES.values()],
    "layout": ["NHD", "HND"],
    "kv_dtype": [fp8.E4M3FN, fp8.E4M3FNUZ],
    "fp8_dtype": [fp8.E4M3FN, fp8.E4M3FNUZ],
}


def op_named(name: str) -> Op | None:
    """None if no op has this name, or if several have it."""
    found = set()
    for kind in kinds().values():
        samples = [op for op, _ in kind.samples()]
        for sample in samples:
            if sample.name.partition("_")[0] == name.partition("_")[0]:
                found |= _spell(name, sample, samples)
    return found.pop() if len(found) == 1 else None


def _spell(name: str, op: Op, samples: Sequence[Op]) -> set[Op]:
    """Change one constant of `op` at a time, so that more and more of its name is right."""

    def progress(op: Op) -> tuple[int, int]:
        return len(commonprefix([op.name, name])), -len(op.name)  # noqa: RUF071

    while True:
        variants = [*_variants(op, samples, name)]
        best = max(variants, key=progress)
        if progress(best) == progress(op):
            return {each for each in variants if each.name == name}
        op = best


def _variants(op: Op, samples: Sequence[Op], name: str) -> Iterator[Op]:
    """`op` itself, then with one constant set to a sample's value or to a number from `name`."""
    yield op
    # Both readings of "8e-2", which may also be two numbers.
    numbers = [*_NUMBER.findall(name), *re.findall(r"\d+", name)]
    for field in dataclasses.fields(op):
        values: list[Any] = [getattr(each, field.name) for each in samples]
        values += [] if field.default is dataclasses.MISSING else [field.default]
        kind = type(getattr(op, field.name))
        if field.name in _WORDS:
            values += _WORDS[field.name]
        elif kind is bool:
            values += [False, True]
        elif kind is float:
            values += map(float, numbers)
        elif kind is int:
            values += map(int, filter(str.isdigit, numbers))
        for value in values:
            with contextlib.suppress(ValueError, LookupError, ArithmeticError):
                changed = dataclasses.replace(op, **{field.name: value})
                if changed.name:  # which not every mixture of constants has
                    yield changed
