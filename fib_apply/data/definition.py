"""Definitions: an operation's axes, tensors and reference."""

from __future__ import annotations

import ast
import re
import symtable
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from fib_apply.data.record import ExtendedRecord, NonEmptyString, NonNegativeInt, Record, TextEnum

if TYPE_CHECKING:
    import torch

# The validation context under which a definition may have flaws: others' files are read with it.
ALLOW_FLAWS = {"allow_flaws": True}
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)  # The last two: deep nesting.


class DType(TextEnum):
    """The dtypes that flashinfer-bench loads."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"
    FLOAT4_E2M1 = "float4_e2m1"
    INT64 = "int64"
    INT32 = "int32"
    INT16 = "int16"
    INT8 = "int8"
    BOOL = "bool"


class AxisConst(Record):
    """An axis that the definition fixes. `value` is None where a file leaves it out."""

    type: Literal["const"] = "const"
    value: NonNegativeInt | None
    description: str | None = None


class AxisVar(Record):
    """An axis that each workload sets."""

    type: Literal["var"] = "var"
    description: str | None = None


AxisSpec = AxisConst | AxisVar


class TensorSpec(Record):
    """An input or output. `shape` names axes; None is a Python scalar, and [] a 0-d tensor."""

    shape: list[NonEmptyString] | None
    dtype: NonEmptyString
    description: str | None = None

    @field_validator("dtype")
    @classmethod
    def _recognise_dtype(cls, dtype: str, info: ValidationInfo) -> str:
        if info.context == ALLOW_FLAWS:
            return DType(dtype.lower()) if dtype.lower() in list(DType) else dtype
        return DType(dtype)


class Definition(ExtendedRecord):
    """An operation. The order of `inputs` and `outputs` is the order of a solution's arguments."""

    name: NonEmptyString
    op_type: NonEmptyString
    axes: dict[NonEmptyString, Annotated[AxisSpec, Field(union_mode="left_to_right")]]
    inputs: dict[NonEmptyString, TensorSpec]
    outputs: dict[NonEmptyString, TensorSpec]
    reference: str
    tags: list[NonEmptyString] = Field(default_factory=list)
    description: str | None = None
    constraints: list[NonEmptyString] = Field(default_factory=list)

    @model_validator(mode="after")
    def _refuse_flaws(self, info: ValidationInfo) -> Definition:
        if info.context != ALLOW_FLAWS and (flaws := self.flaws):
            raise ValueError("; ".join(flaws))
        return self

    @property
    def flaws(self) -> list[str]:
        """Why flashinfer-bench would refuse this definition. Only one read from a file has any."""
        flaws = []
        if not self.reference:
            flaws.append("there is no reference")
        elif _symbols(self.reference, "exec") is None:
            flaws.append("the reference is not valid Python")
        elif self.reference_entry != "run":
            flaws.append("the reference has no top-level function named 'run'")
        for constraint in self.constraints:
            if _symbols(constraint, "eval") is None:
                flaws.append(f"constraint {constraint!r} is not a Python expression")
        for name, axis in self.axes.items():
            if isinstance(axis, AxisConst) and axis.value is None:
                flaws.append(f"const axis {name!r} has no value")
        flaws += [
            f"{name!r} is both input and output" for name in self.inputs if name in self.outputs
        ]
        for name, shape, dtype in self.tensor_types:
            if dtype not in list(DType):
                flaws.append(f"{name!r} has dtype {dtype!r}")
            for axis_name in shape or ():
                if axis_name not in self.axes:
                    flaws.append(f"{name!r} uses undeclared axis {axis_name!r}")
        return flaws

    @property
    def reference_entry(self) -> str | None:
        """The function to call: `run`, else the only `*_reference`, else the only function."""
        module, lines = _symbols(self.reference, "exec"), re.split("\r\n?|\n", self.reference)
        names = {
            scope.get_name()
            for scope in (module.get_children() if module else ())
            if re.match(rf"def\s+{scope.get_name()}\b", lines[scope.get_lineno() - 1])
        }
        if "run" in names:
            return "run"
        candidates = {name for name in names if name.endswith("_reference")} or names
        return candidates.pop() if len(candidates) == 1 else None

    @property
    def const_axes(self) -> dict[str, int]:
        """The const axes whose value is known."""
        return {
            name: axis.value
            for name, axis in self.axes.items()
            if isinstance(axis, AxisConst) and axis.value is not None
        }

    @property
    def var_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "var"]

    @property
    def var_axes_bindings(self) -> dict[str, tuple[str, int]]:
        """For each var axis, the first input and dimension that has it."""
        var_axes = self.var_axes
        bindings: dict[str, tuple[str, int]] = {}
        for name, spec in self.inputs.items():
            for dimension, axis in enumerate(spec.shape or ()):
                if axis in var_axes:
                    bindings.setdefault(axis, (name, dimension))
        return bindings

    @property
    def tensor_types(self) -> list[tuple[str, list[str] | None, str]]:
        """The name, shape and dtype of each input and then each output."""
        tensors = [*self.inputs.items(), *self.outputs.items()]
        return [(name, spec.shape, spec.dtype) for name, spec in tensors]

    @property
    def torch_input_dtypes(self) -> list[torch.dtype]:
        return [torch_dtype(spec.dtype) for spec in self.inputs.values()]

    @property
    def torch_output_dtypes(self) -> list[torch.dtype]:
        return [torch_dtype(spec.dtype) for spec in self.outputs.values()]

    def get_axes_values(self, input_shapes: Iterable[Sequence[int] | None]) -> dict[str, int]:
        """The var axes of a call, from one shape per input (None for a scalar or absent input)."""
        var_axes = self.var_axes
        values: dict[str, int] = {}
        for (name, spec), shape in zip(self.inputs.items(), input_shapes, strict=False):
            if spec.shape is None or shape is None:
                continue
            if len(shape) != len(spec.shape):
                raise ValueError(
                    f"Input {name!r} has {len(shape)} dimensions, but is defined as {spec.shape}"
                )
            for axis, size in zip(spec.shape, shape, strict=True):
                if axis in var_axes and values.setdefault(axis, size) != size:
                    raise ValueError(
                        f"Axis {axis!r} has different values: {values[axis]} and {size}"
                    )
        if missing := [axis for axis in var_axes if axis not in values]:
            raise ValueError(f"Missing values for variable axes {missing}: no input has them")
        return values

    def get_axes_values_from_inputs(self, inputs: Iterable[Any]) -> dict[str, int]:
        return self.get_axes_values(getattr(value, "shape", None) for value in inputs)

    def get_input_shapes(
        self, var_axes_values: Mapping[str, int] | None = None
    ) -> list[list[int] | None]:
        return self._shapes(self.inputs, var_axes_values)

    def get_output_shapes(
        self, var_values: Mapping[str, int] | None = None
    ) -> list[list[int] | None]:
        return self._shapes(self.outputs, var_values)

    def merge_kwargs_to_args(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, ...]:
        """`args` continued from `kwargs`, inputs then outputs, up to the first name not given."""
        if not kwargs:
            return args
        names = [*self.inputs, *self.outputs]
        if len(args) > len(names):
            raise TypeError(
                f"Too many positional arguments: {self.name} takes {len(names)}, not {len(args)}"
            )
        if repeated := [name for name in names[: len(args)] if name in kwargs]:
            raise TypeError(f"{self.name} got multiple values for argument {repeated[0]!r}")
        for name in names[len(args) :]:
            if name not in kwargs:
                break
            args = (*args, kwargs[name])
        return args

    def _shapes(
        self, tensors: Mapping[str, TensorSpec], var_values: Mapping[str, int] | None
    ) -> list[list[int] | None]:
        sizes = {**(var_values or {}), **self.const_axes}
        try:
            return [
                None if spec.shape is None else [sizes[axis] for axis in spec.shape]
                for spec in tensors.values()
            ]
        except KeyError as axis:
            raise ValueError(f"Missing value for axis {axis} of {self.name}") from None


def same_interface(theirs: Definition, ours: Definition) -> bool:
    """Whether two definitions take and return the same tensors. Their maths may still differ."""
    same_axes = theirs.const_axes == ours.const_axes and theirs.axes.keys() == ours.axes.keys()
    return same_axes and theirs.tensor_types == ours.tensor_types


def syntax_tree(source: str, mode: str) -> ast.AST | None:
    try:
        return ast.parse(source, mode=mode)
    except _UNPARSABLE:
        return None


def _symbols(source: str, mode: str) -> symtable.SymbolTable | None:
    """Not `syntax_tree`: the tracer's thread checks definitions, and on Python 3.11.7 two threads
    that parse at once can raise SystemError in each other. Triton parses every kernel."""
    try:
        return symtable.symtable(source, "<definition>", mode)
    except _UNPARSABLE:
        return None


def torch_dtype(name: str) -> torch.dtype:
    import torch

    dtype = getattr(torch, "float4_e2m1fn_x2" if name == DType.FLOAT4_E2M1 else name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype '{name}'")
    return dtype
