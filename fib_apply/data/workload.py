"""Workloads: the sizes and inputs of one call."""

from typing import Annotated, Literal

from pydantic import Field

from fib_apply.data.record import ExtendedRecord, NonEmptyString, NonNegativeInt, Record


class RandomInput(Record):
    type: Literal["random"] = "random"


class ScalarInput(Record):
    type: Literal["scalar"] = "scalar"
    value: int | float | bool


class SafetensorsInput(Record):
    """One tensor of a blob. `path` is relative to the dataset's root."""

    type: Literal["safetensors"] = "safetensors"
    path: NonEmptyString
    tensor_key: NonEmptyString


InputSpec = RandomInput | SafetensorsInput | ScalarInput


class Workload(ExtendedRecord):
    """Values for a definition's var axes, and its inputs. An input that is not listed is random."""

    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Annotated[InputSpec, Field(discriminator="type")]]
    uuid: NonEmptyString
