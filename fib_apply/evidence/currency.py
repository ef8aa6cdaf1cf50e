"""Decides whether a record is current: measured on this GPU, with these versions and this code."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson
import pydantic

from fib_apply import hardware
from fib_apply.adapters.hosts import optional_hosts, usual_hosts
from fib_apply.data import Solution, Trace, TraceSet, limits
from fib_apply.evidence import records
from fib_apply.evidence.records import REFERENCE, Evidence

CURRENT, IMPORTED, STALE = "current", "imported", "stale"
CHANGED, ABSENT = "has changed since it was measured", "is no longer in the dataset"
UNCHECKED = "not checked on edge cases"
_SHORTLY = {CHANGED: "the solution has changed", ABSENT: "the solution is absent"}
_NAME = pydantic.TypeAdapter(str)


class Machine(NamedTuple):
    gpu_model: str
    versions: Mapping[str, str]

    def why_stale(
        self, solution: str, evidence: Evidence, libs: Mapping[str, str], by_name: bool = False
    ) -> str:
        """Empty if a solution's `evidence`, measured with `libs`, holds here."""
        if evidence.gpu != self.gpu_model:
            return "another GPU"
        # A shipped kernel meets each new check in this package's own tests.
        if evidence.checks < records.CHECKS and not records.is_shipped(solution):
            return UNCHECKED
        then, now = (
            version_key(records.versions_for(evidence.form, each, by_name))
            for each in (libs, self.versions)
        )
        name = min((each for each in then | now if then.get(each) != now.get(each)), default="")
        return name and f"{name} was {then.get(name, 'absent')}, is {now.get(name, 'absent')}"


class Finding(NamedTuple):
    solution: str
    evidence: Evidence
    trace: Mapping[str, Any]  # the whole line, with its axes, errors and speedup

    @property
    def libs(self) -> Any:
        return self.trace["evaluation"]["environment"]["libs"]


class Classifier:
    """Says of each trace of a dataset whether it is current, imported, or stale and why."""

    def __init__(self, dataset: TraceSet, machine: Machine | None = None) -> None:
        """By default for this machine."""
        self._machine, self._gpu = machine, hardware.identify(hardware.default_index()).model
        self._digest = functools.cache(lambda name: digest_of(name, dataset.get_solution))
        self._definitions = {
            name: records.definition_digest(each) for name, each in dataset.definitions.items()
        }

    def classify(self, trace: Trace) -> tuple[str, Evidence | None]:
        """Its state, with any reason after a colon, and its evidence."""
        if trace.evaluation is None or trace.is_imported():
            return IMPORTED, None
        try:
            ours = Evidence.model_validate(trace.evaluation.fib_apply)
        except ValueError:
            return f"{STALE}: unreadable", None
        machine = self._machine or Machine(
            self._gpu, _versions_with(records.optional_host(ours.form))
        )
        name = trace.solution or ""
        reason = machine.why_stale(name, ours, trace.evaluation.environment.libs) or _SHORTLY.get(
            why_changed(ours.digest, self._digest(name))
        )
        redefined = ours.definition != self._definitions.get(trace.definition)
        if not reason and ours.form == REFERENCE and redefined:
            reason = "the definition has changed"
        return f"{STALE}: {reason}" if reason else CURRENT, ours


def version_key(libs: Mapping[str, str]) -> dict[str, str]:
    """A host's version in full, and the minor versions of the rest."""
    return {
        name: version if name in optional_hosts() else ".".join(version.split(".")[:2])
        for name, version in libs.items()
    }


def digest_of(name: str, find: Callable[[str], Solution | None] = lambda _: None) -> str | None:
    """Of a shipped kernel, or of the solution that `find` gives for the name."""
    if not records.is_shipped(name):
        return solution.digest if (solution := find(name)) else None
    if not importlib.util.find_spec("triton"):
        return None
    from fib_apply.kernels.launch.catalog import kernels

    return kernels()[name].digest if name in kernels() else None


def why_changed(measured: str, current: str | None) -> str:
    """From a solution's digests. Empty if its evidence stands."""
    return "" if measured == current else CHANGED if current else ABSENT


def finding_in(line: bytes) -> Finding | None:
    """None for an imported trace. One that cannot be read raises one of UNREADABLE."""
    limits.require_record(line)
    trace = orjson.loads(line)
    if "fib_apply" not in trace["evaluation"]:
        return None
    evidence = Evidence.model_validate(trace["evaluation"]["fib_apply"])
    return Finding(_NAME.validate_python(trace["solution"]), evidence, trace)


@functools.cache
def _versions_with(host: str) -> dict[str, str]:
    if host in usual_hosts() and importlib.util.find_spec(host):
        importlib.import_module(host)
    return records.installed_versions()
