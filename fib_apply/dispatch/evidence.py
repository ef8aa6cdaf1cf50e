"""Our addition to a trace: how a solution fared against flashinfer, and under which conditions."""

import functools
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
import pydantic
import torch

from fib_apply.adapters.base import Form
from fib_apply.data import files
from fib_apply.log import warn_once

LEAST_NOISE = 0.01
MOST_LOSS = 0.03  # however noisy a measurement, a greater shortfall is a loss
_NAME = pydantic.TypeAdapter(str)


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
    op: dict[str, Any]
    form: Form
    gpu: str
    digest: str
    config: dict[str, int] = {}
    sweep: str  # when its ladder was begun. Ranges never span two sweeps.
    rows: int
    length: int
    longest: int
    strided_cache: bool = False
    capturable: bool = True
    device: Clock | None = None
    host: Clock | None = None


class Finding(NamedTuple):
    solution: str
    evidence: Evidence


@functools.cache
def installed_versions() -> dict[str, str]:
    """For a trace's `libs`."""
    versions = {"flashinfer": sys.modules["flashinfer"].__version__, "torch": torch.__version__}
    if importlib.util.find_spec("triton"):
        # From the module: on ROCm its distribution has another name.
        versions["triton"] = importlib.import_module("triton").__version__
    versions |= {"rocm": torch.version.hip, "cuda": torch.version.cuda}
    return {name: str(version) for name, version in versions.items() if version}


def version_key(libs: Mapping[str, str]) -> dict[str, str]:
    """flashinfer's version in full, and the minor versions of the rest."""
    return {
        name: version if name == "flashinfer" else ".".join(version.split(".")[:2])
        for name, version in libs.items()
    }


def current_findings(root: Path, gpu_model: str) -> Iterator[Finding]:
    """The evidence under `root` that was measured on this GPU model with these versions."""
    versions, model = version_key(installed_versions()), orjson.dumps(gpu_model)
    for folder in ("evidence", "traces"):
        for path in sorted(filter(Path.is_file, (root / folder).rglob("*.jsonl"))):
            for number, line in files.read_lines(path):
                if model not in line:  # most lines of a large dataset are spared parsing
                    continue
                try:
                    trace = orjson.loads(line)
                    evaluation = trace["evaluation"]
                    if "fib_apply" not in evaluation:
                        continue
                    evidence = Evidence.model_validate(evaluation["fib_apply"])
                    current = version_key(evaluation["environment"]["libs"]) == versions
                    if evaluation["status"] != "PASSED":
                        evidence.device = evidence.host = None
                    finding = Finding(_NAME.validate_python(trace["solution"]), evidence)
                except (ValueError, LookupError, TypeError, AttributeError):
                    warn_once(
                        f"{path}:{number} is not readable evidence, so it is ignored. "
                        "`fib-apply run` measures again.",
                        cause=str(path),
                    )
                    continue
                if current and evidence.gpu == gpu_model:
                    yield finding
