"""The interface of an op: one piece of maths with all of its constants fixed."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from fib_apply.ops import fp8
from fib_apply.ops.edges import Edge
from fib_apply.ops.sizes import Case, Size
from fib_apply.ops.traffic import Traffic

T = TypeVar("T")
DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Sizes are cut down where kernels run in an interpreter or an emulator.
SMALL_ROWS, SMALL_LENGTH = 4, 64


@dataclasses.dataclass(frozen=True)
class Op(ABC):
    kind: ClassVar[str]
    op_type: ClassVar[str]
    related_types: ClassVar[tuple[str, ...]] = ()  # other op types that `bytes_moved` can count
    # The constant axes of a public definition, if those are all the fields that this op needs.
    public_axes: ClassVar[tuple[str, ...]] = ()
    # Input scales that a check goes through. They must expose every constant.
    magnitudes: ClassVar[tuple[float, ...]]
    # Functions that the reference calls. A definition holds their source too.
    helpers: ClassVar[tuple[Callable[..., Any], ...]] = ()
    draws: ClassVar[bool] = False  # whether its result is random
    foreseeable: ClassVar[bool] = False  # whether its binaries follow from its number of rows
    # The inputs that a host's call may write over. A solution may too.
    overwrites: ClassVar[tuple[str, ...]] = ()
    # A value that the op never leaves in those, which shows whether a solution needs copies of
    # them. Without one, protecting them is up to the adapter.
    probe: ClassVar[float | None] = None

    dtype: str

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def weight_elements(self) -> int:
        """Of the matrices that even its smallest call is given."""
        return 0

    @property
    def looked_up(self) -> Mapping[str, str]:
        """Inputs that may be far larger than any in a test, each with the input that indexes it."""
        return {}

    @property
    def constants(self) -> dict[str, Any]:
        return {"kind": self.kind, **dataclasses.asdict(self)}

    @property
    def name(self) -> str:
        """The public definition's name if the maths is the same, else that name with suffixes."""
        return self._name() + ("" if self.dtype == "bfloat16" else "_fp16")

    def definition(self) -> dict[str, Any]:
        """This op as a FlashInfer-Trace definition."""
        fields = self._definition()
        function, arguments = self._reference()
        parameters = ", ".join(fields["inputs"])
        passed = [f"{name}={name}" for name in fields["inputs"]]
        passed += [f"{name}={value!r}" for name, value in arguments.items()]
        functions = "\n\n".join(map(inspect.getsource, (*self.helpers, function)))
        source = (
            f"import math\n\nimport torch\n\n\n{functions}\n\n"
            f"def run({parameters}):\n    return {function.__name__}({', '.join(passed)})\n"
        )
        record = {"name": self.name, "op_type": self.op_type, **fields, "reference": source}
        return {**record, "fib_apply": {"op": self.constants}}

    def shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        """Of the definition's tensors, where its one variable axis is the number of rows."""
        fields = self._definition()
        sizes = {name: axis.get("value", rows) for name, axis in fields["axes"].items()}
        tensors = fields["inputs"] | fields["outputs"]
        return {name: tuple(map(sizes.__getitem__, x["shape"])) for name, x in tensors.items()}

    def reference(self, inputs: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
        """The definition's outputs, by plain torch."""
        function, arguments = self._reference()
        outputs = function(**inputs, **arguments)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def mismatches(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Which elements of an output are wrong. An infinity must match, and a NaN never does."""
        got, expected = got.float(), expected.float()
        close = (got - expected).abs() <= self.tolerance(name, expected)
        return ~((close & expected.isfinite()) | (got == expected))

    def disagrees(self, name: str, got: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether rows of an output are wrong, given an application's inputs rather than `inputs`.

        Those may hold outliers, and padding for which the host itself gives NaN.
        """
        got, expected = (x.masked_fill(expected.isnan(), 0) for x in (got, expected))
        wrong = self.mismatches(name, got, expected)
        if not wrong.any():
            return False
        finite = expected.float().nan_to_num(0, 0, 0)
        slack = 2 * torch.finfo(expected.dtype).eps * typical_of(finite)
        rounded = self.tolerance(name, finite) > 0
        return bool((wrong & ~(rounded & ((got.float() - expected.float()).abs() <= slack))).any())

    def written(self, inputs: Mapping[str, Any]) -> list[tuple[torch.Tensor, Any]]:
        """What a call may write of its inputs: each a tensor, and an index into it."""
        return [(inputs[name], ...) for name in self.overwrites]

    def comparable(
        self, inputs: Mapping[str, Any], outputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """What two right solutions have in common: as a rule, the outputs themselves."""
        return outputs

    def rotations(self, inputs: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        """If a call reads only part of a large input: like inputs that read other parts of it."""
        return ()

    def edges(self, case: Case) -> Sequence[Edge]:
        """What callers may pass at about this size, and `inputs` never makes."""
        return ()

    def index_tensors(self, case: Case) -> dict[str, torch.Tensor]:
        """The inputs that a workload must store, because random values would not do."""
        return {}

    @staticmethod
    def bytes_moved(traffic: Traffic, /) -> float | None:
        """What any solution must read and write, for anybody's definition of this op type.

        Where in doubt, fewer, or None. The report draws its memory floor from it.
        """
        return None

    @classmethod
    def guesses(cls, axes: Mapping[str, int], dtype: str) -> Sequence["Op"]:
        """Ops that a definition with these constant axes may mean. Its reference decides."""
        return [cls(dtype, **axes)] if axes and set(axes) == set(cls.public_axes) else []

    @classmethod
    @abstractmethod
    def samples(cls) -> Sequence[tuple["Op", Case]]:
        """Small problems that reach every path of a kernel, the most usual one first."""

    @abstractmethod
    def size(self, case: Case) -> Size: ...

    @abstractmethod
    def axes(self, case: Case) -> dict[str, int]:
        """The values of the definition's variable axes."""

    @abstractmethod
    def case(self, axes: Mapping[str, int], stored: Mapping[str, Any]) -> Case:
        """The problem of a workload, from its axes and its stored scalars and index tensors."""

    @abstractmethod
    def ladder(self, traced: Sequence[Size], small: bool) -> list[Case]:
        """About two dozen problems around the traced sizes."""

    @abstractmethod
    def between(self, case: Case) -> Case:
        """An awkward problem a little smaller than `case`, to check correctness off the ladder."""

    @abstractmethod
    def inputs(self, case: Case, device: torch.device, magnitude: float = 1.0) -> dict[str, Any]:
        """Fresh random values for the definition's inputs."""

    @abstractmethod
    def tolerance(self, name: str, expected: torch.Tensor) -> torch.Tensor:
        """The greatest error allowed in each element of an output, given in float32."""

    @abstractmethod
    def _name(self) -> str: ...

    @abstractmethod
    def _definition(self) -> dict[str, Any]: ...

    @abstractmethod
    def _reference(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """A self-contained function of the inputs, and the constants to pass to it."""

    def _normal(self, device: torch.device, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return fp8.normal(shape, self.torch_dtype, device, scale)

    def _normal_inputs(
        self, case: Case, device: torch.device, scales: Mapping[str, float], **given: Any
    ) -> dict[str, Any]:
        """Those `given`, the index tensors, and normal values for the definition's other inputs.

        `scales` holds the standard deviations that are not 1.
        """
        fields = self._definition()
        sizes = {name: axis.get("value") for name, axis in fields["axes"].items()} | self.axes(case)
        given |= {name: x.to(device) for name, x in self.index_tensors(case).items()}
        if "kv_indices" in given:  # the order and the sharing of pages stay, and unused pages go
            used, table = torch.unique(given["kv_indices"], return_inverse=True)
            given["kv_indices"], sizes["num_pages"] = table.int(), max(len(used), 1)
        for name, spec in fields["inputs"].items():
            if name not in given:
                shape, dtype = [sizes[axis] for axis in spec["shape"]], fp8.stored(spec["dtype"])
                given[name] = fp8.normal(shape, dtype, device, scales.get(name, 1.0))
        return {name: given[name] for name in fields["inputs"]}


def axes_of(*variable: str, **constant: int) -> dict[str, dict[str, Any]]:
    axes: dict[str, dict[str, Any]] = {name: {"type": "var"} for name in variable}
    return axes | {name: {"type": "const", "value": value} for name, value in constant.items()}


def tensor_of(dtype: str, *shape: str) -> dict[str, Any]:
    return {"shape": list(shape), "dtype": dtype}


def in_layout(layout: str, tokens: T, heads: T) -> list[T]:
    """These two axes of keys or values, in their order."""
    return [tokens, heads] if layout == "NHD" else [heads, tokens]


def typical_of(rows: torch.Tensor) -> torch.Tensor:
    """The size of a typical element in each."""
    return rows.square().mean(-1, keepdim=True).sqrt()


def scale_of(stored: Mapping[str, Any]) -> dict[str, float]:
    """An attention workload's scalars. It may hold its scale in a blob."""
    return {"sm_scale": float(stored["sm_scale"])} if "sm_scale" in stored else {}
