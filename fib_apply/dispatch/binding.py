"""Binds a call's arguments by the installed host's own signature, at Python's own speed."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from fib_apply.errors import Declined


def binder(
    installed: Callable[..., Any], receiver: Callable[..., Any], ignored: Sequence[str]
) -> Callable[..., Any]:
    """A function with the parameters and defaults of `installed`, which calls `receiver`.

    Arguments go to `receiver` by name. Any other must be `ignored` or at its default, or
    `Declined` is raised. `Signature.bind` would do the same in 5 µs; this takes 0.1.
    """
    return _binder(installed, receiver, tuple(ignored))


@functools.lru_cache(256)  # a benchmark binds the same function thousands of times
def _binder(
    installed: Callable[..., Any], receiver: Callable[..., Any], ignored: Sequence[str]
) -> Callable[..., Any]:
    theirs = parameters_of(installed)
    scope: dict[str, Any] = {"_receiver": receiver, "_Declined": Declined}
    ours = inspect.signature(receiver).parameters
    for name, parameter in ours.items():
        if name not in theirs:
            if parameter.default is Parameter.empty:
                raise TypeError(f"it has no parameter {name!r}")
            scope[name] = parameter.default

    plain, lines = [], []
    for name, parameter in theirs.items():
        default = f"_default_{name}"
        scope[default] = parameter.default
        shown = Parameter.empty if parameter.default is Parameter.empty else _Source(default)
        plain.append(Parameter(name, parameter.kind, default=shown))
        if name not in ours and name not in ignored:
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                unusual, reason = name, "extra arguments were given"
            else:
                others = [each.partition("=")[2] for each in ignored if each.startswith(f"{name}=")]
                tests = (f"type({name}) is type({x}) and {name} == {x}" for x in (default, *others))
                same = " or ".join(tests)
                unusual, reason = f"{name} is not {default} and not ({same})", f"{name} was given"
            lines.append(f"    if {unusual}: raise _Declined({reason!r})")
    lines.append(f"    return _receiver({', '.join(ours)})")
    exec("\n".join([f"def bind{inspect.Signature(plain)}:", *lines]), scope)
    bind: Callable[..., Any] = scope["bind"]
    return bind


@functools.lru_cache(256)
def with_defaults_of(
    installed: Callable[..., Any], receiver: Callable[..., Any]
) -> Callable[..., Any] | None:
    """A copy of `receiver` that binds as `installed` does, which saves `binder`'s extra call.

    It raises TypeError for any argument that `receiver` lacks. None if the two cannot be aligned.
    A parameter for the host's `*args` is always empty, so only `binder` binds a call that has any.
    """
    theirs, ours = parameters_of(installed), list(inspect.signature(receiver).parameters)
    later = (Parameter.KEYWORD_ONLY, Parameter.VAR_POSITIONAL)
    keyword = [n for n in ours if n in theirs and theirs[n].kind in later]
    positional = [n for n, p in theirs.items() if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    positional = positional[: len(ours) - len(keyword)]
    if ours != positional + keyword:
        return None
    defaults = {n: theirs[n].default for n in ours if theirs[n].default is not Parameter.empty}
    defaults |= {n: () for n in keyword if theirs[n].kind is Parameter.VAR_POSITIONAL}
    code = receiver.__code__.replace(co_argcount=len(positional), co_kwonlyargcount=len(keyword))
    copy = types.FunctionType(code, receiver.__globals__, closure=receiver.__closure__)
    copy.__defaults__ = tuple(defaults[name] for name in positional if name in defaults)
    copy.__kwdefaults__ = {name: defaults[name] for name in keyword if name in defaults}
    return copy


def parameters_of(installed: Callable[..., Any]) -> Mapping[str, Parameter]:
    # A torch custom op hides its signature behind *args.
    return inspect.signature(getattr(installed, "_init_fn", installed)).parameters


class _Source(str):
    """Text that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)
