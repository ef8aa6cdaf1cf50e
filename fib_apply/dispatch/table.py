"""Chooses a solution for each call from a dataset's evidence and the shipped evidence."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import orjson

from fib_apply import hardware, settings
from fib_apply.adapters.base import Call, Form
from fib_apply.data import Solution, read_solutions
from fib_apply.dispatch import ranges
from fib_apply.dispatch.candidate import Candidate, Choice
from fib_apply.dispatch.evidence import Evidence, Finding, current_findings, installed_versions
from fib_apply.dispatch.route import switched_off
from fib_apply.log import summarise, warn_once
from fib_apply.ops.sizes import Size

Sweep = list[tuple[Candidate, ranges.Curve]]  # the configurations of one solution
# Paid by each call whose eager and captured solutions differ. Measured beside an H100.
CAPTURE_CHECK_MICROSECONDS = 0.8


class Table:
    """Reads its evidence once for each GPU model, on first need."""

    def __init__(self, root: Path, margin: float) -> None:
        self.root, self.margin = root, margin
        self._findings = functools.cache(self._read_findings)
        self._sweeps = functools.cache(self._gather_sweeps)

    def choose(self, call: Call) -> Choice:
        gpu = hardware.identify(call.device)
        sweeps = self._sweeps(gpu.model, _identity(call.op.constants, call.form))
        if not sweeps:
            warn_once(
                f"there is no evidence for {call.op.name} on {gpu.name} with flashinfer "
                f"{installed_versions()['flashinfer']}, so such calls run unchanged. Trace the "
                "application with FIB_ENABLE_TRACING=1, then: "
                f"fib-apply run --local {shlex.quote(str(self.root))}",
                cause="no evidence",
            )
        captured = best(sweeps, call.size, True, self.margin)
        return Choice(best(sweeps, call.size, False, self.margin, captured), captured)

    def _read_findings(self, gpu_model: str) -> dict[bytes, list[Finding]]:
        """By op and form. Sweeps come newest first, and the user's before the shipped ones."""
        grouped = defaultdict(list)
        for root in dict.fromkeys([self.root, settings.SHIPPED_DATASET]):
            try:
                found = list(current_findings(root, gpu_model))
            except OSError as error:
                warn_once(f"the evidence in {root} is ignored: {summarise(error)}")
                continue
            for finding in sorted(found, key=lambda each: each.evidence.sweep, reverse=True):
                grouped[_identity(finding.evidence.op, finding.evidence.form)].append(finding)
        return grouped

    def _gather_sweeps(self, gpu_model: str, identity: bytes) -> list[Sweep]:
        sweeps: dict[tuple[str, str, str], dict[bytes, list[Evidence]]] = defaultdict(dict)
        for name, evidence, _ in self._findings(gpu_model).get(identity, ()):
            configs = sweeps[name, evidence.digest, evidence.sweep]
            config = orjson.dumps(evidence.config, option=orjson.OPT_SORT_KEYS)
            configs.setdefault(config, []).append(evidence)
        gathered, failed = [], set()
        for (name, digest, _), configs in sweeps.items():
            if digest != self._digest(name):
                continue
            sweep = []
            for config, measured in configs.items():
                if not all(each.device for each in measured):
                    failed.add((digest, config))  # which also voids its older passes
                usable = (digest, config) not in failed
                strided = any(each.strided_cache for each in measured)
                solution = self._solutions.get(name) if not _shipped(name) else None
                candidate = Candidate(name, digest, measured[0].config, solution, strided)
                sweep += [(candidate, ranges.Curve(measured))] if usable else []
            gathered.append(sweep)
        return gathered

    def _digest(self, name: str) -> str | None:
        if _shipped(name):
            from fib_apply.kernels.catalog import kernels  # which imports Triton

            return kernels()[name].digest if name in kernels() else None
        return self._solutions[name].digest if name in self._solutions else None

    @functools.cached_property
    def _solutions(self) -> dict[str, Solution]:
        return {solution.name: solution for solution in read_solutions(self.root)}


def best(
    sweeps: Sequence[Sweep],
    size: Size,
    captured: bool,
    margin: float,
    under_capture: Candidate | None = None,
) -> Candidate | None:
    """The fastest candidate allowed at `size`. A solution's newest sweep to cover it decides."""
    decided: set[str] = set()
    allowed = []
    for sweep in sweeps:
        covered = list(_covering(sweep, size, captured, decided))
        for candidate, support in covered:
            decided.add(candidate.name)
            toll = 0.0 if under_capture in (None, candidate) else CAPTURE_CHECK_MICROSECONDS
            ratio = ranges.speedup(support, captured, margin, toll)
            if ratio is not None and candidate.digest not in switched_off:
                allowed.append((ratio, candidate))
    return max(allowed, key=lambda pair: pair[0])[1] if allowed else None


def _covering(
    sweep: Sweep, size: Size, captured: bool, decided: set[str]
) -> Iterable[tuple[Candidate, ranges.Support]]:
    for candidate, curve in sweep:
        if candidate.name not in decided and (support := curve.support(size, captured)):
            yield candidate, support


def _identity(constants: dict[str, Any], form: Form) -> bytes:
    return orjson.dumps([constants, list(form)], option=orjson.OPT_SORT_KEYS)


def _shipped(name: str) -> bool:
    return name.startswith("fib_apply.")
