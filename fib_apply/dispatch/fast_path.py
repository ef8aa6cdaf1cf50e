"""Recognises a call that repeats an earlier one, as the next layer's does, without making its key.

A guard already holds all that a key says of the tensors. So comparing the other arguments is
enough, and code written for one spelling of a call does that soonest.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from fib_apply import torch_internals
from fib_apply.adapters.base import Reading
from fib_apply.dispatch.route import MISSED, Route, Variant

MOST_REPEATS = 4096
NEIGHBOURS = 256  # batch sizes on each side that a repeat is entered for, if they share its route
UNLIKE = object()
Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]
Repeat = Callable[[Arguments, Keywords], Any]  # gives the result, or UNLIKE for another call
_SOURCE = """
def make(route, guard, eager, captured, is_capturing, recover, fallback, {names}):
    def repeat(args, kwargs):
        if not ({conditions} and guard({tensors})) or route.retired:
            return UNLIKE
        route.calls += 1
        try:
            result = {serve}({context}, {tensors})
        except Exception as error:
            recover(route, error)
        else:
            if result is not MISSED:
                route.hits += 1
                return result
        return fallback(*args, **kwargs)
    return repeat
"""


class FastPath:
    """Those of one site. They keep no tensor alive."""

    def __init__(
        self, recover: Callable[[Route, Exception], None], fallback: Callable[..., Any]
    ) -> None:
        self.by_size: dict[int, Repeat] = {}  # of the first argument, in bytes
        self._site = torch_internals.is_capturing, recover, fallback

    def expect(self, route: Route, args: Arguments, kwargs: Keywords, reading: Reading) -> None:
        with contextlib.suppress(Exception):  # such calls are always read in full
            size = (args[0] if args else next(iter(kwargs.values()))).nbytes
            if variant := route.settled(reading[2]):
                repeat = self._written(route, variant, args, kwargs, reading)
                if len(self.by_size) >= MOST_REPEATS:
                    self.by_size.clear()
                self.by_size |= dict.fromkeys(_sizes(size, route.span, reading), repeat)

    def _written(
        self, route: Route, variant: Variant, args: Arguments, kwargs: Keywords, reading: Reading
    ) -> Repeat:
        _, context, tensors = reading
        read = {id(each) for each in (*tensors, *(context or ())) if torch.is_tensor(each)}
        places: dict[int, str] = {}
        constants: dict[str, Any] = {}

        def source_of(value: Any) -> str:
            if id(value) in places:
                return places[id(value)]
            constants[name := f"constant{len(constants)}"] = value
            return name

        conditions = [f"len(args) == {len(args)} and len(kwargs) == {len(kwargs)}"]
        conditions += [f"{name!r} in kwargs" for name in kwargs]
        given = {f"args[{index}]": value for index, value in enumerate(args)}
        given |= {f"kwargs[{name!r}]": value for name, value in kwargs.items()}
        for place, value in (part for each in given.items() for part in _parts(*each)):
            kind = type(value)
            if kind is tuple:
                conditions.append(f"type({place}) is tuple and len({place}) == {len(value)}")
            elif id(value) in read and id(value) not in places:
                places[id(value)] = place
            elif id(value) in read or value is None or kind in (bool, torch.Generator):
                conditions.append(f"{place} is {source_of(value)}")
            elif kind in (int, float, str):
                conditions.append(f"type({place}) is {kind.__name__}")
                conditions.append(f"{place} == {source_of(value)}")
            else:
                raise TypeError(f"{place} cannot be compared")
        if route.adapter.called_by_stock:
            conditions.append(f"not {source_of(route.adapter.called_by_stock)}()")
        guard, eager, captured = variant
        source = _SOURCE.format(
            conditions=" and ".join(conditions),
            tensors=", ".join(map(source_of, tensors)),
            context=context and f"({', '.join(map(source_of, context))},)",
            serve="eager" if eager is captured else "(captured if is_capturing() else eager)",
            names=", ".join(constants),
        )
        return _maker(source)(route, guard, eager, captured, *self._site, **constants)


def _sizes(size: int, span: range | None, reading: Reading) -> Iterable[int]:
    if not span:
        return [size]
    batch = reading[2][0]
    rows, row = len(batch), size // len(batch)
    least, beyond = max(span.start, rows - NEIGHBOURS), min(span.stop, rows + NEIGHBOURS + 1)
    return range(least * row, beyond * row, row) if size == batch.nbytes else []


def _parts(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value, and its items if it is a tuple, each with an expression for it."""
    yield place, value
    for index, item in enumerate(value if type(value) is tuple else ()):
        yield from _parts(f"{place}[{index}]", item)


@functools.lru_cache(maxsize=256)
def _maker(source: str) -> Callable[..., Repeat]:
    scope: dict[str, Any] = {"UNLIKE": UNLIKE, "MISSED": MISSED}
    exec(source, scope)
    make: Callable[..., Repeat] = scope["make"]
    return make
