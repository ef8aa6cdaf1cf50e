"""Binds a call's arguments by the installed flashinfer's own signature, at Python's own speed."""

import inspect
from collections.abc import Callable, Sequence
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
    # A torch custom op hides its signature behind *args.
    theirs = inspect.signature(getattr(installed, "_init_fn", installed)).parameters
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
                same = f"type({name}) is type({default}) and {name} == {default}"
                unusual, reason = f"{name} is not {default} and not ({same})", f"{name} was given"
            lines.append(f"    if {unusual}: raise _Declined({reason!r})")
    lines.append(f"    return _receiver({', '.join(ours)})")
    exec("\n".join([f"def bind{inspect.Signature(plain)}:", *lines]), scope)
    bind: Callable[..., Any] = scope["bind"]
    return bind


class _Source(str):
    """Text that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)
