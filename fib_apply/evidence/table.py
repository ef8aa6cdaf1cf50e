"""Chooses a solution for each call from a dataset's evidence and the shipped evidence."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from fib_apply import hardware, ops, settings
from fib_apply.adapters.base import Call, Form
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.evidence import absence, ranges
from fib_apply.evidence.config import ApplyConfigRegistry, get_default_registry
from fib_apply.evidence.currency import Finding, digest_of, why_changed
from fib_apply.evidence.failures import Failures, failed_here, solution_names, switched_off
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import (
    REFERENCE,
    UNREADABLE,
    Evidence,
    baseline_of,
    is_shipped,
    tuned_in,
)
from fib_apply.log import logger, summarise, warn_once
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size

Sweep = list[tuple[Candidate, ranges.Curve]]  # the configurations of one solution
# Paid by each call whose eager and captured solutions differ. Measured beside an H100.
CAPTURE_CHECK_MICROSECONDS = 0.8
SUPERSEDED = ranges.Verdict(objection="a newer run of its solution decides")
Verdicts = dict[Candidate, ranges.Verdict]
Winners = dict[Candidate, list[int]]  # with the numbers of rows at which each is chosen
MOST_LINEUPS = 1024  # an op's constants, such as a norm's eps, may be new in every call
MOST_MISSED = 64  # ops without evidence for which the cause is looked up


class Lineup(NamedTuple):
    """All that was measured for one form of an op."""

    sweeps: list[Sweep]
    winners: list[Candidate]  # those of the most sizes first
    barred: Verdicts  # the rest, which may serve at no size


class Table:
    """Reads an op's evidence once for each GPU model, on first need."""

    def __init__(
        self,
        dataset: EvidenceReader | Path,
        margin: float,
        configs: ApplyConfigRegistry | None = None,
        shipped: EvidenceReader | None = None,
        failures: Failures | None = None,
    ) -> None:
        self._own = dataset if isinstance(dataset, EvidenceReader) else EvidenceReader.of(dataset)
        self._readers = [self._own]
        if self._own.root != settings.SHIPPED_DATASET:
            self._readers.append(shipped or EvidenceReader.of(settings.SHIPPED_DATASET))
        self.margin, self._configs = margin, configs or get_default_registry()
        self.failures, self._failed = failures or Failures(self._own.root), len(failed_here)
        self._findings = functools.lru_cache(MOST_LINEUPS)(self._read_findings)
        self.lineup = functools.lru_cache(MOST_LINEUPS)(self._line_up)
        self._solution = functools.cache(self._own.solution)
        self._missed: set[tuple[Op, Form]] = set()

    def anew(self) -> "Table":
        """With nothing remembered, for a reader that may come before a host is imported."""
        return Table(self._own, self.margin, self._configs, self._readers[-1], self.failures)

    def choose(self, call: Call) -> Choice:
        config, gpu = self._configs.get(call.op.name), hardware.identify(call.device)
        if config is None:
            return Choice()
        if withheld(call.op):
            warn_once(
                "token draws run unchanged, since a substitute gives other tokens for the same "
                f"seed. Set {settings.SAMPLING}=1 to allow that."
            )
            return Choice()
        form = call.form._replace(flags=tuple(call.form.flags))
        if self._failed != len(failed_here):
            self._failed = len(failed_here)
            self.lineup.cache_clear()
        sweeps, winners, barred = self.lineup(gpu.model, call.op, form)
        for each in barred:
            if barred[each] == ranges.DIFFERED:
                self.failures.remind(each, self.failures.baseline(form))
            if barred[each] == ranges.BANNED:
                self._own.bans.remind(each.name)
        if not sweeps and len(self._missed) < MOST_MISSED and (call.op, form) not in self._missed:
            self._missed.add((call.op, form))
            absence.warn(self._readers, self.digest, gpu, call.op.name, call.op.constants, form)
        if sweeps and self._unmounted:
            warn_once(f"{self._unmounted}, so only the shipped evidence counts, and no ban does.")
        choice = Choice(*map(ranges.fastest, weigh_modes(sweeps, call.size, self.margin)))
        if config.on_miss_policy == "use_def_best":
            eager, captured = (
                chosen or _beyond_evidence(sweeps, winners, call.size, mode)
                for chosen, mode in zip(choice, (False, True), strict=True)
            )
            choice = Choice(eager, captured)
        names = (each.name if each else baseline_of(form) for each in choice)
        logger.debug("fib_apply: %s at %s: %s, or %s if captured", call.op.name, call.size, *names)
        return choice

    @functools.cached_property
    def _unmounted(self) -> str:
        return absence.why_unmounted(self._own.root)

    def winners(self, gpu_model: str, op: Op, form: Form, capacity: int = 0) -> Winners:
        """Those to build ahead: what is chosen at the measured sizes, the most often first."""
        config = self._configs.get(op.name)
        if config is None or withheld(op):
            return {}
        sweeps = self.lineup(gpu_model, op, form._replace(flags=tuple(form.flags))).sweeps
        points = {point for sweep in sweeps for _, curve in sweep for point in curve.points}
        if capacity:  # a graph's choice does not depend on the length
            points = {(rows, UNKNOWN_LENGTH) for rows, _ in points}
        elif all(length == 1 for _, length in points):  # between these, binaries may differ
            most = max((rows for rows, _ in points), default=0)
            points |= {(1 << power, 1) for power in range(most.bit_length())}
        chosen = defaultdict(list)
        for rows, length in sorted(points):
            verdicts = weigh_modes(sweeps, Size(rows, length, capacity), self.margin)
            for candidate in filter(None, dict.fromkeys(map(ranges.fastest, verdicts))):
                chosen[candidate].append(rows)
        ranked = sorted(chosen, key=lambda each: -len(chosen[each]))
        return {each: chosen[each] for each in config.ahead(ranked)}

    def has_evidence(self, gpu_model: str) -> bool:
        return any(reader.measured_ops(gpu_model) for reader in self._readers)

    def foreseen(self, gpu_model: str, wanted: Callable[[Op], bool]) -> Iterator[tuple[Op, Form]]:
        """The calls to build for at start-up: the dataset's, and every draw, which must wait."""
        for reader in self._readers:
            found = []
            for constants in reader.measured_ops(gpu_model):
                with contextlib.suppress(*UNREADABLE):  # an op of another release, or `apply`'s
                    found.append(ops.from_constants(constants))
            own = reader.root != settings.SHIPPED_DATASET
            # The simplest samplers have the shortest names, and the fewest kernels.
            for op in sorted(found, key=lambda op: len(op.name)):
                if (own or op.draws) and wanted(op) and not withheld(op):
                    forms = {each.evidence.form: None for each in self._findings(gpu_model, op)}
                    yield from ((op, form) for form in forms if form != REFERENCE)

    def _read_findings(self, gpu_model: str, op: Op) -> list[Finding]:
        """Sweeps come newest first, and the user's before the shipped ones."""
        findings = []
        for reader in self._readers:
            try:
                found = reader.findings(gpu_model, op.constants)
            except OSError as error:
                warn_once(f"the evidence in {reader.root} is ignored: {summarise(error)}")
            else:
                findings += sorted(found, key=lambda each: each.evidence.sweep, reverse=True)
        return findings

    def _line_up(self, gpu_model: str, op: Op, form: Form) -> Lineup:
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
        gathered, failed, barred = [], set(), {}
        latest: dict[tuple[str, int, int], list[tuple[Candidate, Evidence]]] = {}
        for (name, digest, _), configs in sweeps.items():
            solution = None if is_shipped(name) else self._solution(name)
            stale = why_changed(digest, self.digest(name))
            names = (op.name, name, *([solution.definition] if solution else []))
            objection = stale or self._own.bans.objection(name) or withheld(op)
            objection = objection or settings.why_left_out(*names)
            solution_names[digest] = name
            if not objection and self.failures.find(digest, self.failures.baseline(form)):
                objection = ranges.DIFFERED.objection
            sweep, cells = [], defaultdict(list)
            for config, measured in configs.items():
                strided = any(each.strided_cache for each in measured)
                small = any(each.small_caches for each in measured)
                facts = solution, strided, small, tuned_in(measured)
                candidate = Candidate(name, digest, measured[0].config, *facts)
                if not stale and not all(each.device for each in measured):
                    failed.add((digest, config))  # which also voids its older passes
                if objection or (digest, config) in failed:
                    barred[candidate] = ranges.Verdict(None, objection or ranges.FAILED.objection)
                    continue
                sweep.append((candidate, ranges.Curve(measured)))
                for each in measured:
                    cells[name, each.rows, each.length].append((candidate, each))
            if not stale:
                gathered.append(sweep)
            for key, cell in cells.items():
                latest.setdefault(key, cell)
        results = ((key[1:], *pair) for key, cell in latest.items() for pair in cell)
        return Lineup(gathered, ranges.winners(results, self.margin), barred)

    def digest(self, name: str) -> str | None:
        return digest_of(name, self._solution)


def best(sweeps: Sequence[Sweep], size: Size, captured: bool, margin: float) -> Candidate | None:
    """The fastest candidate allowed at `size`."""
    return ranges.fastest(_weigh(sweeps, size, captured, margin))


def weigh_modes(sweeps: Sequence[Sweep], size: Size, margin: float) -> tuple[Verdicts, Verdicts]:
    """On each candidate at `size`: for eager calls, and for captured ones."""
    captured = _weigh(sweeps, size, True, margin)
    return _weigh(sweeps, size, False, margin, ranges.fastest(captured)), captured


def _weigh(
    sweeps: Sequence[Sweep],
    size: Size,
    captured: bool,
    margin: float,
    under_capture: Candidate | None = None,
) -> Verdicts:
    """A solution's newest sweep to cover `size` decides."""
    deciding: dict[str, Sweep] = {}
    verdicts = {}
    for sweep in sweeps:
        for candidate, curve in sweep:
            if deciding.get(candidate.name, sweep) is not sweep:
                verdicts[candidate] = SUPERSEDED
            elif support := curve.support(size, captured):
                deciding[candidate.name] = sweep
                toll = 0.0 if under_capture in (None, candidate) else CAPTURE_CHECK_MICROSECONDS
                verdicts[candidate] = (
                    ranges.SWITCHED_OFF
                    if candidate.digest in switched_off
                    else ranges.judge(support, captured, margin, toll)
                )
            else:
                verdicts[candidate] = ranges.UNMEASURED
    return verdicts


def withheld(op: Op) -> str:
    allowed = not op.draws or settings.toggle(settings.SAMPLING)
    return "" if allowed else f"token draws need {settings.SAMPLING}=1"


def _beyond_evidence(
    sweeps: Sequence[Sweep], winners: Sequence[Candidate], size: Size, captured: bool
) -> Candidate | None:
    """The first winner that can serve, unless there is evidence for this size."""
    curves = dict(pair for sweep in sweeps for pair in sweep)
    if any(curve.support(size, captured) for curve in curves.values()):
        return None
    usable = (each for each in winners if curves[each].capturable or not captured)
    return next((each for each in usable if each.digest not in switched_off), None)
