"""Maps an opcode to the function that executes it."""

import functools
import re

from .errors import Unsupported

_HANDLERS = []


def executes(pattern):
    """Register `handler(wave, instruction, *groups)` for the opcodes that match `pattern`."""

    def register(handler):
        _HANDLERS.append((re.compile(pattern), handler))
        return handler

    return register


def one_of(names):
    """A group of a pattern."""
    return f"({'|'.join(names)})"


def execute(wave, instruction):
    handler, groups = _look_up(instruction.opcode)
    handler(wave, instruction, *groups)


@functools.cache
def _look_up(opcode):
    matches = [(handler, pattern.fullmatch(opcode)) for pattern, handler in _HANDLERS]
    found = [(handler, match.groups()) for handler, match in matches if match]
    if not found:
        raise Unsupported("opcode")
    assert len(found) == 1, f"several functions claim {opcode}"
    return found[0]
