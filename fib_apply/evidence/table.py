"""Chooses a solution for each call from a dataset's evidence and the shipped evidence."""

import bisect
import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fib_apply import hardware, settings
from fib_apply.adapters.base import Call, Form
from fib_apply.candidates.candidate import Candidate, Choice
from fib_apply.evidence import absence, ranges
from fib_apply.evidence.config import ApplyConfigRegistry, get_default_registry
from fib_apply.evidence.currency import ABSENT, CHANGED, Finding, digest_of
from fib_apply.evidence.definitions import known_op
from fib_apply.evidence.failures import Failures, failed_here, solution_names, switched_off
from fib_apply.evidence.ranges import SUPERSEDED as SUPERSEDED
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import REFERENCE, Evidence, baseline_of, is_shipped, tuned_in
from fib_apply.evidence.sweeps import Measured, Source, Verdicts, newest_first, series_of, weigh
from fib_apply.log import logger, summarise, warn_once
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size

Sweep = list[tuple[Candidate, ranges.Curve]]  # the configurations of one solution
Winners = dict[Candidate, list[int]]  # with the numbers of rows at which each is chosen
MOST_LINEUPS = 1024  # an op's constants, such as a norm's eps, may be new in every call
MOST_MISSED = 64  # ops without evidence for which the cause is looked up


@dataclass
class Lineup:
    """All that was measured for one form of an op, and what that chooses."""

    sweeps: list[Sweep]
    winners: list[Candidate]  # those of the most sizes first
    barred: Verdicts  # the rest, which may serve at no size
    margin: float = 1.0

    def __post_init__(self) -> None:
        self.curves = dict(itertools.chain(*self.sweeps))
        self.points = {point for curve in self.curves.values() for point in curve.points}
        self.rows = sorted({rows for rows, _ in self.points})
        self._chosen: dict[Hashable, Choice] = {}

    def fastest(self, size: Size) -> Choice:
        """Remembered, since it is the same for all rows between two measured sizes."""
        place = bisect.bisect_left(self.rows, size.rows), bisect.bisect(self.rows, size.rows)
        key = place, size[1:], frozenset(switched_off)
        if key not in self._chosen:
            verdicts = weigh_modes(self.sweeps, size, self.margin)
            self._chosen[key] = Choice(*map(ranges.fastest, verdicts))
        return self._chosen[key]

    def rows_alike(self, size: Size) -> range:
        choice = self.fastest(size)

        def reach(counts: Iterable[int], otherwise: int) -> int:
            changes = (n for n in counts if self.fastest(size._replace(rows=n)) != choice)
            return next(changes, otherwise)

        near = sorted({n + step for n in self.rows for step in (-1, 0, 1)} - {0})
        below = reach((n for n in reversed(near) if n < size.rows), 0)
        return range(below + 1, reach((n for n in near if n > size.rows), sys.maxsize))

    def covers(self, size: Size, captured: bool) -> bool:
        return any(curve.support(size, captured) for curve in self.curves.values())

    def beyond_evidence(self, size: Size, captured: bool) -> Candidate | None:
        """The first winner that can serve, unless there is evidence for this size."""
        if self.covers(size, captured):
            return None
        usable = (each for each in self.winners if self.curves[each].capturable or not captured)
        return next((each for each in usable if each.digest not in switched_off), None)


class Table:
    """Reads an op's evidence once for each GPU model, on first need."""

    def __init__(
        self,
        dataset: EvidenceReader | Path,
        margin: float,
        configs: ApplyConfigRegistry | None = None,
        shipped: EvidenceReader | None = None,
        failures: Failures | None = None,
        may_draw: bool = False,
    ) -> None:
        """With `may_draw`, its lineups hold samplers whatever the settings say."""
        self._may_draw = may_draw
        self._own = dataset if isinstance(dataset, EvidenceReader) else EvidenceReader.of(dataset)
        self._readers = self._own.with_shipped(shipped)
        self.margin, self._configs = margin, configs or get_default_registry()
        self.failures, self._failed = failures or Failures(self._own.root), len(failed_here)
        self._findings = functools.lru_cache(MOST_LINEUPS)(self._read_findings)
        self.lineup = functools.lru_cache(MOST_LINEUPS)(self._line_up)
        self._solution = functools.cache(
            lambda name: None if is_shipped(name) else self._own.solution(name)
        )
        self.digest = functools.cache(lambda name: digest_of(name, self._solution))
        self._missed: set[tuple[Op, Form]] = set()
        self._autotunes = settings.toggle(settings.AUTOTUNE)  # and says so if it cannot

    def anew(self) -> "Table":
        """With nothing remembered, for a reader that may come before a host is imported."""
        return Table(self._own, self.margin, self._configs, self._readers[-1], self.failures)

    def choose(self, call: Call) -> Choice:
        config = self._configs.get(call.op.name)
        if config is None:
            return Choice()
        if withheld(call.op):
            warn_once(
                "token draws run unchanged, since a substitute gives other tokens for the same "
                f"seed. Set {settings.SAMPLING}=1 to allow that."
            )
            return Choice()
        if self._failed != len(failed_here):
            self._failed = len(failed_here)
            self.lineup.cache_clear()
        lineup = self._lineup_for(call)
        self._say_what_is_missing(call, lineup)
        choice = lineup.fastest(call.size)
        if config.on_miss_policy == "use_def_best":
            choice = Choice(
                choice.eager or lineup.beyond_evidence(call.size, False),
                choice.captured or lineup.beyond_evidence(call.size, True),
            )
        names = (each.name if each else baseline_of(call.form) for each in choice)
        logger.debug("fib_apply: %s at %s: %s, or %s if captured", call.op.name, call.size, *names)
        return choice

    def rows_alike(self, call: Call) -> range:
        """The numbers of rows, the call's among them, at which the choice is the same."""
        if (config := self._configs.get(call.op.name)) is None or withheld(call.op):
            return range(1, sys.maxsize)
        if config.on_miss_policy == "use_def_best":  # which tells a loss from a lack of evidence
            return range(call.size.rows, call.size.rows + 1)
        return self._lineup_for(call).rows_alike(call.size)

    def lacks(self, call: Call) -> bool:
        """Whether measuring might change the choice: no current evidence bears on the call."""
        if self._configs.get(call.op.name) is None or withheld(call.op):
            return False
        lineup = self._lineup_for(call)
        if not lineup.curves:  # a failure or a ban is a verdict too
            return all(each.objection in (CHANGED, ABSENT) for each in lineup.barred.values())
        return not lineup.covers(call.size, True)

    def measured_below(self, call: Call) -> int:
        """The most rows, short of the call's, for which no evidence is lacking. At least 1."""
        lineup = self._lineup_for(call)
        smaller = (call.size._replace(rows=n) for n in lineup.rows if n < call.size.rows)
        return max((each.rows for each in smaller if lineup.covers(each, True)), default=1)

    def winners(self, gpu_model: str, op: Op, form: Form, capacity: int = 0) -> Winners:
        """Those to build ahead: what is chosen at the measured sizes, the most often first."""
        config = self._configs.get(op.name)
        if config is None or withheld(op):
            return {}
        lineup = self.lineup(gpu_model, op, form)
        points = lineup.points
        if capacity:  # a graph's choice does not depend on the length
            points = {(rows, UNKNOWN_LENGTH) for rows in lineup.rows}
        elif all(length == 1 for _, length in points):  # between these, binaries may differ
            most = max(lineup.rows, default=0)
            points = points | {(1 << power, 1) for power in range(most.bit_length())}
        chosen = defaultdict(list)
        for rows, length in sorted(points):
            choice = lineup.fastest(Size(rows, length, capacity))
            for candidate in filter(None, dict.fromkeys(choice)):
                chosen[candidate].append(rows)
        ranked = sorted(chosen, key=lambda each: -len(chosen[each]))
        return {each: chosen[each] for each in config.ahead(ranked)}

    def measured_kinds(self, gpu_model: str) -> set[str]:
        return {op.get("kind", "") for each in self._readers for op in each.measured_ops(gpu_model)}

    def foreseen(self, gpu_model: str, wanted: Callable[[Op], bool]) -> Iterator[tuple[Op, Form]]:
        """The calls to build for at start-up: the dataset's, and every draw, which must wait."""
        for reader in self._readers:
            found = filter(None, map(known_op, reader.measured_ops(gpu_model)))
            own = reader.root != settings.SHIPPED_DATASET
            # The simplest samplers have the shortest names, and the fewest kernels.
            for op in sorted(found, key=lambda op: len(op.name)):
                if (own or op.draws) and wanted(op) and not withheld(op):
                    forms = {each.evidence.form: None for each in self._findings(gpu_model, op)}
                    yield from ((op, form) for form in forms if form != REFERENCE)

    def _lineup_for(self, call: Call) -> Lineup:
        return self.lineup(hardware.identify(call.device).model, call.op, call.form)

    def _say_what_is_missing(self, call: Call, lineup: Lineup) -> None:
        op, form = call.op, call.form
        for candidate, verdict in lineup.barred.items():
            if verdict == ranges.DIFFERED:
                self.failures.remind(candidate, self.failures.baseline(form))
            if verdict == ranges.BANNED:
                self._own.bans.remind(candidate.name)
        if self._autotunes:
            return
        if lineup.sweeps and self._unmounted:
            warn_once(f"{self._unmounted}, so only the shipped evidence counts, and no ban does.")
        if not lineup.sweeps and len(self._missed) < MOST_MISSED and (op, form) not in self._missed:
            self._missed.add((op, form))
            absence.warn(self._readers, hardware.identify(call.device), op.name, op.constants, form)

    @functools.cached_property
    def _unmounted(self) -> str:
        return absence.why_unmounted(self._own.root)

    def _read_findings(self, gpu_model: str, op: Op) -> list[Finding]:
        """Sweeps come newest first, and the user's before the shipped ones."""
        findings = []
        for reader in self._readers:
            try:
                findings += newest_first(reader.findings(gpu_model, op.constants))
            except OSError as error:
                warn_once(f"the evidence in {reader.root} is ignored: {summarise(error)}")
        return findings

    def _line_up(self, gpu_model: str, op: Op, form: Form) -> Lineup:
        limits = self._configs.get(op.name)
        assert limits is not None
        by_sweep = defaultdict(list)  # which keeps a sweep's configurations together
        for finding in self._findings(gpu_model, op):
            if (evidence := finding.evidence).form == form:
                by_sweep[finding.solution, evidence.digest, evidence.sweep].append(finding)
        findings = itertools.chain(*by_sweep.values())
        objection_to = functools.cache(functools.partial(self._objection, op, form))
        sweeps: dict[tuple[str, str], Sweep] = {}
        barred, results = {}, []
        newest: dict[tuple[str, int, int], str] = {}  # the sweep of each solution at each size
        for found, changed, failed in series_of(findings, limits, self.digest):
            name, first, _ = found[0]
            measured = [each.evidence for each in found]
            candidate = self._candidate(name, measured)
            sweep = [] if changed else sweeps.setdefault((name, first.sweep), [])
            if (objection := changed or objection_to(name)) or failed:
                barred[candidate] = ranges.Verdict(None, objection or ranges.FAILED.objection)
                continue
            sweep.append((candidate, ranges.Curve(measured)))
            for each in measured:
                if newest.setdefault((name, each.rows, each.length), each.sweep) == each.sweep:
                    results.append(((each.rows, each.length), candidate, each))
        return Lineup([*sweeps.values()], ranges.winners(results, self.margin), barred, self.margin)

    def _candidate(self, name: str, measured: Sequence[Evidence]) -> Candidate:
        solution_names[measured[0].digest] = name
        return Candidate(
            name,
            measured[0].digest,
            measured[0].config,
            solution=self._solution(name),
            strided_cache=any(each.strided_cache for each in measured),
            small_caches=any(each.small_caches for each in measured),
            tuned=tuned_in(measured),
        )

    def _objection(self, op: Op, form: Form, name: str) -> str:
        """Why a solution may not serve, whatever was measured."""
        solution = self._solution(name)
        definitions = [op.name, *([solution.definition] if solution else [])]
        differed = self.failures.find(self.digest(name) or "", self.failures.baseline(form))
        return (
            self._own.bans.objection(name)
            or ("" if self._may_draw else withheld(op))
            or settings.why_left_out(name, *definitions)
            or (ranges.DIFFERED.objection if differed else "")
        )


def best(sweeps: Sequence[Sweep], size: Size, captured: bool, margin: float) -> Candidate | None:
    """The fastest candidate allowed at `size`."""
    return ranges.fastest(weigh(_candidates(sweeps), size, captured, margin))


def weigh_modes(sweeps: Sequence[Sweep], size: Size, margin: float) -> tuple[Verdicts, Verdicts]:
    """On each candidate at `size`: for eager calls, and for captured ones."""
    candidates = _candidates(sweeps)
    captured = weigh(candidates, size, True, margin)
    return weigh(candidates, size, False, margin, ranges.fastest(captured)), captured


def _candidates(sweeps: Sequence[Sweep]) -> list[Measured]:
    return [
        (candidate, source, curve.support)
        for source, sweep in zip(map(Source, itertools.count()), sweeps, strict=False)
        for candidate, curve in sweep
    ]


def withheld(op: Op) -> str:
    allowed = not op.draws or settings.toggle(settings.SAMPLING)
    return "" if allowed else f"token draws need {settings.SAMPLING}=1"
