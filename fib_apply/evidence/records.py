"""Our addition to a trace: how a solution fared against a host, and under which conditions.

A definition that no adapter computes is measured against its reference instead. Such evidence has
`op=reference_op(definition)` and `form=REFERENCE`, and the reference's times in the place of
stock's. Its size is in the workload's axes: `rows`, `length` and `longest` are 1. It does not
depend on any host's version, and each of its traces stands alone. A shipped kernel's evidence
against the reference has that form too, but keeps its op, its sizes and its sweep.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import orjson
import pydantic
import torch

from fib_apply.adapters.base import Form, host_of
from fib_apply.adapters.hosts import optional_hosts, version_of
from fib_apply.data import Definition
from fib_apply.evidence.migration import completed, fingerprint_of

# Raise it when `run` learns to refuse more: datasets' solutions are then measured again.
CHECKS = 1
LEAST_NOISE = 0.01
MOST_LOSS = 0.03  # however noisy a measurement, a greater shortfall is a loss
REFERENCE = Form("apply", (), "reference")
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
Constants = Annotated[dict[str, Any], pydantic.AfterValidator(completed)]


class Clock(pydantic.BaseModel):
    """Median microseconds per call. A spread is half the interquartile range over the median."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    stock: pydantic.PositiveFloat
    ours: pydantic.PositiveFloat
    spread: tuple[float, float]

    @property
    def ratio(self) -> float:
        return self.stock / self.ours

    @property
    def noise(self) -> float:
        return max(sum(self.spread), LEAST_NOISE)

    def wins(self, margin: float) -> bool:
        return self.ratio >= max(margin, 1 + self.noise)

    @property
    def loses(self) -> bool:
        return self.ratio < 1 - min(self.noise, MOST_LOSS)


class Evidence(pydantic.BaseModel):
    """The `fib_apply` field of an evaluation. A solution that failed has no clocks."""

    version: Literal[1] = 1
    op: Constants
    form: Form
    gpu: str
    digest: str
    config: dict[str, int] = pydantic.Field(default_factory=dict)
    sweep: str  # when its ladder was begun. Ranges never span two sweeps.
    rows: int
    length: int
    longest: int
    strided_cache: bool = False
    capturable: bool = True
    device: Clock | None = None
    host: Clock | None = None
    # The digest of the definition whose reference it was held to. A shipped kernel's evidence
    # against a host has it only if the definition is not the op's own.
    definition: str = ""
    # The rest is said only of a dataset's own solutions.
    checks: int = 0  # `CHECKS`, as it was then
    small_caches: bool = False  # memory was too short to check it on far pages
    # Its autotuners' choices, by kernel and key, apart from those in its sweep's earlier records.
    tuned: dict[str, int] = pydantic.Field(default_factory=dict)
    # The inputs that it changed, as the host's op does.
    overwrites: list[str] = pydantic.Field(default_factory=list)
    tolerances: dict[str, float] = pydantic.Field(default_factory=dict)  # those that the user gave
    loosened: bool = False  # only they let it pass, so it may serve no adapted call

    @pydantic.field_validator("digest")
    @classmethod
    def _migrated(cls, digest: str, fields: pydantic.ValidationInfo) -> str:
        return fingerprint_of(digest, fields.data.get("gpu", ""))


def definition_digest(definition: Definition) -> str:
    """SHA-256 of a definition's maths. Its name, tags and descriptions do not count."""
    tensors = [
        [(name, spec.shape, spec.dtype) for name, spec in group.items()]
        for group in (definition.inputs, definition.outputs)
    ]
    maths = [sorted(definition.const_axes.items()), tensors, definition.reference.splitlines()]
    return hashlib.sha256(orjson.dumps(maths)).hexdigest()


def tuned_in(measured: Iterable[Evidence]) -> dict[str, int]:
    return {key: number for each in measured for key, number in each.tuned.items()}


def is_shipped(solution: str) -> bool:
    return solution.startswith("fib_apply.")


def optional_host(form: Form) -> str:
    """The baseline's library, if a process may lack it. Then evidence names its version too."""
    host = host_of(form)
    return host.name if host and not host.required else ""


def baseline_of(form: Form) -> str:
    return host.name if (host := host_of(form)) else "the reference"


def reference_op(definition: Definition) -> dict[str, Any]:
    return {"definition": definition_digest(definition)}


def installed_versions() -> dict[str, str]:
    """The toolchain's, and those of the hosts that are lazy or have been imported."""
    found = {name: version_of(name) for name in optional_hosts()}
    return {name: each for name, each in found.items() if each} | toolchain_versions()


def versions_for(form: Form, versions: Mapping[str, str], by_name: bool = False) -> dict[str, str]:
    """Those of `versions` that its evidence depends on. A call `by_name` involves no host."""
    host = None if by_name else host_of(form)
    others = {*optional_hosts()} - (
        {host.name, host.delegates.get(form.backend)} if host else set()
    )
    return {name: version for name, version in versions.items() if name not in others}


@functools.cache
def toolchain_versions() -> dict[str, str]:
    versions: dict[str, Any] = {"torch": torch.__version__}
    if importlib.util.find_spec("triton"):
        # From the module: on ROCm its distribution has another name.
        versions["triton"] = importlib.import_module("triton").__version__
    versions |= {"rocm": torch.version.hip, "cuda": torch.version.cuda}
    return {name: str(version) for name, version in versions.items() if version}
