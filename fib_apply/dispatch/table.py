"""Chooses a solution for each call from a dataset's evidence and the shipped evidence."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import orjson

from fib_apply import hardware, settings
from fib_apply.adapters.base import Call, Form
from fib_apply.apply.config import ApplyConfigRegistry, get_default_registry
from fib_apply.dispatch import ranges
from fib_apply.dispatch.candidate import Candidate, Choice
from fib_apply.dispatch.evidence import Evidence, Finding, installed_versions
from fib_apply.dispatch.route import switched_off
from fib_apply.dispatch.shelf import Shelf
from fib_apply.log import summarise, warn_once
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import Size

Sweep = list[tuple[Candidate, ranges.Curve]]  # the configurations of one solution
# Paid by each call whose eager and captured solutions differ. Measured beside an H100.
CAPTURE_CHECK_MICROSECONDS = 0.8


class Table:
    """Reads an op's evidence once for each GPU model, on first need."""

    def __init__(
        self, dataset: Shelf | Path, margin: float, configs: ApplyConfigRegistry | None = None
    ) -> None:
        self._own = dataset if isinstance(dataset, Shelf) else Shelf.of(dataset)
        self._shelves = [self._own]
        if self._own.root != settings.SHIPPED_DATASET:
            self._shelves.append(Shelf.of(settings.SHIPPED_DATASET))
        self.margin, self._configs = margin, configs or get_default_registry()
        self._findings = functools.cache(self._read_findings)
        self._sweeps = functools.cache(self._gather_sweeps)
        self._solution = functools.cache(self._own.solution)

    def choose(self, call: Call) -> Choice:
        config, gpu = self._configs.get(call.op.name), hardware.identify(call.device)
        if config is None:
            return Choice()
        if call.op.draws and not settings.toggle(settings.SAMPLING):
            warn_once(
                "token draws run unchanged, since a substitute gives other tokens for the same "
                f"seed. Set {settings.SAMPLING}=1 to allow that."
            )
            return Choice()
        form = call.form._replace(flags=tuple(call.form.flags))
        sweeps, winners = self._sweeps(gpu.model, call.op, form)
        if not sweeps:
            warn_once(
                f"there is no evidence for {call.op.name} on {gpu.name} with flashinfer "
                f"{installed_versions()['flashinfer']}, so such calls run unchanged. Trace the "
                "application with FIB_ENABLE_TRACING=1, then: "
                f"fib-apply run --local {shlex.quote(str(self._own.root or 'DATASET'))}",
                cause="no evidence",
            )
        captured = best(sweeps, call.size, True, self.margin)
        choice = Choice(best(sweeps, call.size, False, self.margin, captured), captured)
        if config.on_miss_policy == "use_def_best":
            eager, captured = (
                chosen or _beyond_evidence(sweeps, winners, call.size, mode)
                for chosen, mode in zip(choice, (False, True), strict=True)
            )
            return Choice(eager, captured)
        return choice

    def _read_findings(self, gpu_model: str, op: Op) -> list[Finding]:
        """Sweeps come newest first, and the user's before the shipped ones."""
        findings = []
        for shelf in self._shelves:
            try:
                found = shelf.findings(gpu_model, op.constants)
            except OSError as error:
                warn_once(f"the evidence in {shelf.root} is ignored: {summarise(error)}")
            else:
                findings += sorted(found, key=lambda each: each.evidence.sweep, reverse=True)
        return findings

    def _gather_sweeps(
        self, gpu_model: str, op: Op, form: Form
    ) -> tuple[list[Sweep], list[Candidate]]:
        """Also returns the winners, those of the most sizes first."""
        limits = self._configs.get(op.name)
        assert limits is not None
        sweeps: dict[tuple[str, str, str], dict[bytes, list[Evidence]]] = defaultdict(dict)
        for name, evidence, trace in self._findings(gpu_model, op):
            if evidence.form == form:
                if not limits.admits(trace["evaluation"].get("correctness")):
                    evidence.device = evidence.host = None
                configs = sweeps[name, evidence.digest, evidence.sweep]
                config = orjson.dumps(evidence.config, option=orjson.OPT_SORT_KEYS)
                configs.setdefault(config, []).append(evidence)
        gathered, failed = [], set()
        latest: dict[tuple[str, int, int], list[tuple[Candidate, Evidence]]] = {}
        for (name, digest, _), configs in sweeps.items():
            if digest != self._digest(name):
                continue
            sweep, cells = [], defaultdict(list)
            for config, measured in configs.items():
                if not all(each.device for each in measured):
                    failed.add((digest, config))  # which also voids its older passes
                if (digest, config) not in failed:
                    strided = any(each.strided_cache for each in measured)
                    solution = None if _shipped(name) else self._solution(name)
                    candidate = Candidate(name, digest, measured[0].config, solution, strided)
                    sweep.append((candidate, ranges.Curve(measured)))
                    for each in measured:
                        cells[name, each.rows, each.length].append((candidate, each))
            gathered.append(sweep)
            for key, cell in cells.items():
                latest.setdefault(key, cell)
        results = ((key[1:], *pair) for key, cell in latest.items() for pair in cell)
        winners = ranges.winners(results, self.margin)
        limits.build_ahead([each.solution for each in winners if each.solution])
        return gathered, winners

    def _digest(self, name: str) -> str | None:
        if _shipped(name):
            from fib_apply.kernels.catalog import kernels  # which imports Triton

            return kernels()[name].digest if name in kernels() else None
        solution = self._solution(name)
        return solution.digest if solution else None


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


def _beyond_evidence(
    sweeps: Sequence[Sweep], winners: Sequence[Candidate], size: Size, captured: bool
) -> Candidate | None:
    """The first winner that can serve, unless there is evidence for this size."""
    curves = dict(pair for sweep in sweeps for pair in sweep)
    if any(curve.support(size, captured) for curve in curves.values()):
        return None
    usable = (each for each in winners if curves[each].capturable or not captured)
    return next((each for each in usable if each.digest not in switched_off), None)


def _shipped(name: str) -> bool:
    return name.startswith("fib_apply.")
