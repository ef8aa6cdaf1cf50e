"""What all records share."""

from enum import Enum
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

NonEmptyString = Annotated[str, Field(min_length=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]


class TextEnum(str, Enum):
    """An enumeration that prints as its value on every Python version."""

    def __str__(self) -> str:
        return str(self.value)


class Record(BaseModel):
    """Keeps unknown keys, and writes non-finite numbers as strings, which are valid JSON."""

    model_config = ConfigDict(extra="allow", ser_json_inf_nan="strings")


class ExtendedRecord(Record):
    """A record that may carry this package's additions, under a key flashinfer-bench ignores."""

    fib_apply: dict[str, Any] | None = None

    @model_serializer(mode="wrap")
    def _write_additions_last(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields: dict[str, Any] = write(self)
        if (additions := fields.pop("fib_apply", None)) is not None:
            fields["fib_apply"] = additions
        return fields
