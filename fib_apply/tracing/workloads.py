"""Our addition to a workload: the op, form and memory layout of the call that it came from."""

import itertools
import uuid
from collections.abc import Sequence
from typing import Any, Literal

import orjson
import pydantic

from fib_apply.adapters.base import Form
from fib_apply.data.definition import same_interface as same_interface
from fib_apply.evidence.migration import identity
from fib_apply.evidence.records import Constants

_NAMESPACE = uuid.UUID("6c0f6b0e-5d1c-4c5b-9a39-0f1b0a9917e5")


class Origin(pydantic.BaseModel):
    """The `fib_apply` field of a workload."""

    version: Literal[1] = 1
    op: Constants
    form: Form
    capacity: int = 0
    layout: dict[str, Any] = {}
    # A made-up workload has no page table. It has runs of (length, how many requests).
    lengths: list[tuple[int, int]] = []
    queries: list[tuple[int, int]] = []  # the same for the queries of prefill requests

    def field(self) -> dict[str, Any]:
        return {"version": self.version, **self.model_dump(mode="json", exclude_defaults=True)}

    def uuid(self, *size: int) -> str:
        """The same in every process, which is how a workload comes to be written once."""
        facts = [self.field() | {"op": identity(self.op)}, size]
        return str(
            uuid.uuid5(_NAMESPACE, orjson.dumps(facts, option=orjson.OPT_SORT_KEYS).decode())
        )


def runs_of(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return [(length, len(list(run))) for length, run in itertools.groupby(lengths)]
