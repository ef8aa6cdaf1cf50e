"""Workloads: the sizes and inputs of one call."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from fib_apply.data.record import ExtendedRecord, NonEmptyString, NonNegativeInt, Record

# A workload traced through `apply` has this key. Its `differs` holds the constants, if any, in
# which the call was not what the definition says.
CALL_FIELD = "fib_apply_call"


class _Input(Record):
    # Frozen, so that the traces of a dataset can share equal inputs.
    model_config = ConfigDict(frozen=True)


class RandomInput(_Input):
    type: Literal["random"] = "random"


class ScalarInput(_Input):
    type: Literal["scalar"] = "scalar"
    value: int | float | bool


class SafetensorsInput(_Input):
    """One tensor of a blob. `path` is relative to the dataset's root."""

    type: Literal["safetensors"] = "safetensors"
    path: NonEmptyString
    tensor_key: NonEmptyString


InputSpec = RandomInput | SafetensorsInput | ScalarInput
TaggedInputSpec = Annotated[InputSpec, Field(discriminator="type")]


class Workload(ExtendedRecord):
    """Values for a definition's var axes, and its inputs. An input that is not listed is random."""

    axes: dict[str, NonNegativeInt]
    inputs: dict[str, TaggedInputSpec]
    uuid: NonEmptyString
