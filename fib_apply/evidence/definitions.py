"""The definition that a name means, and the op that a definition is."""

import contextlib
from collections.abc import Mapping
from typing import Any

from fib_apply import ops
from fib_apply.data import Definition
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import UNREADABLE, definition_digest
from fib_apply.fingerprint import same_syntax
from fib_apply.ops.base import Op
from fib_apply.ops.naming import op_named


def find_definition(reader: EvidenceReader, name: str) -> Definition | None:
    """The dataset's, or else the shipped one, or else that of an op with this name."""
    for each in reader.with_shipped():
        if found := each.definition(name):
            return found
    op = op_named(name)
    return Definition.model_validate(op.definition()) if op else None


def known_op(constants: Mapping[str, Any]) -> Op | None:
    """None for an op of another release, and for evidence against a mere reference."""
    with contextlib.suppress(*UNREADABLE):
        return ops.from_constants(constants)
    return None


def stated_op(definition: Definition) -> Op | None:
    """The op that wrote a definition, if its maths is still that op's, comments apart."""
    with contextlib.suppress(*UNREADABLE, SyntaxError):
        op = ops.from_constants((definition.fib_apply or {})["op"])
        own = op.definition()
        alike = Definition.model_validate(own | {"reference": definition.reference})
        if definition_digest(alike) == definition_digest(definition) and same_syntax(
            own["reference"], definition.reference
        ):
            return op
    return None
