"""Puts to apply's own table and ranking every size at which their answer can change."""

import functools
import itertools
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fib_apply import ops, settings
from fib_apply.adapters.base import Call, Form, host_of
from fib_apply.adapters.hosts import usual_hosts
from fib_apply.apply.config import ApplyConfig, ApplyConfigRegistry
from fib_apply.candidates.candidate import Candidate
from fib_apply.errors import UserError
from fib_apply.evidence import ranges, table
from fib_apply.evidence.currency import version_key
from fib_apply.evidence.failures import Failure, Failures
from fib_apply.evidence.ranking import Ranking
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import REFERENCE, is_shipped, optional_host
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import MOST_TOKENS, UNKNOWN_LENGTH, Size
from fib_apply.report.survey import Survey

MODES = ("eager", "captured")
SLOWER = "wins, but by less"
Span = tuple[int, int]  # inclusive
Verdicts = dict[str, ranges.Verdict]  # by the candidates' labels
SILENT = (ranges.UNMEASURED.objection, table.SUPERSEDED.objection)  # rest on no measurement
_NO_BUILDS = ApplyConfig(aot_ratio=0)  # building would execute the dataset's code


class Range(NamedTuple):
    """Sizes that get one answer."""

    mode: str
    sizes: Mapping[str, Span]
    chosen: str | None
    ratios: list[float]  # those expected of the chosen one
    passed_over: Mapping[str, list[str]]  # each other candidate's reasons, anywhere in the range


class Section(NamedTuple):
    call: str
    ranges: list[Range]
    configs: Mapping[str, Mapping[str, int]]  # by label
    form: Form

    @property
    def off(self) -> str:
        """Why none of these calls is adapted, if a setting is the cause."""
        setting = host.setting if (host := host_of(self.form)) else ""
        return f"needs {setting}=1" if setting and not settings.toggle(setting) else ""


class Explainer:
    def __init__(
        self, survey: Survey, capacity: int = MOST_TOKENS, gpu_model: str | None = None
    ) -> None:
        """With `gpu_model`, it answers for the machine that last measured on such a GPU."""
        self.survey, self._capacity, self.margin = survey, capacity, settings.min_speedup()
        self.gpu_model, self.libs = gpu_model or survey.gpu.model, {}
        self._reader = EvidenceReader.of(survey.root)
        self._shipped = EvidenceReader.of(settings.SHIPPED_DATASET)
        if gpu_model:
            self.libs = _latest_libs(survey, gpu_model)
            self._reader.versions = self._shipped.versions = self.libs
        self._absent = () if gpu_model else survey.unusable
        configs = ApplyConfigRegistry(default=_NO_BUILDS)
        self._failures = Failures(survey.root, self.libs)
        self._table = table.Table(self._reader, self.margin, configs, self._shipped, self._failures)
        self._ranking = functools.cache(self._ranking_of)
        self.sections = functools.cache(lambda name: list(self._sections(name)))
        self.bans = self._reader.bans

    def _sections(self, name: str) -> Iterator[Section]:
        """For each way of calling a definition that has evidence for this GPU and its versions."""
        measured: dict[tuple[Op, Form], None] = {}
        for _, _, evidence in self.survey.by_definition.get(name, ()):
            if evidence and evidence.gpu == self.gpu_model and evidence.form != REFERENCE:
                try:
                    measured[ops.from_constants(evidence.op), evidence.form] = None
                except (LookupError, TypeError, ValueError):
                    continue  # an op of another release, which no call here can be
        for op, form in measured:
            lineup = self._lineup(op, form)
            if lineup.sweeps or lineup.barred:
                yield self._adapted(form, lineup)
        # A kernel's evidence against a host serves `apply` too, but it is explained above.
        by_name = {*usual_hosts()} <= {*self._absent} or any(
            evidence.form == REFERENCE or not is_shipped(trace.solution or "")
            for trace, _, evidence in self.survey.by_definition.get(name, ())
            if evidence
        )
        if by_name and (ranking := self._ranking(name)) and (ranking.entries or ranking.barred):
            yield self._applied(ranking)

    def failed(self) -> list[Failure]:
        """The failed live checks of solutions that have not changed since."""
        return [each for each in self._failures if each.digest == self._table.digest(each.solution)]

    def failed_checks(self, name: str) -> Iterator[str]:
        """In words, those on one definition."""
        for each in self.failed():
            if each.definition == name:
                paths = (folder / each.file_name for folder in self._failures.folders)
                yield (
                    f"{each.solution} is off against {each.baseline}. It failed a live check on "
                    f"{each.date}: {each.fault}. To try it again, delete "
                    + " and ".join(shlex.quote(str(path)) for path in paths if path.exists())
                )

    def verdicts(self, name: str, call: Call | None, axes: Mapping[str, int]) -> list[Verdicts]:
        """On each solution, for one traced call in each mode. Without `call`, it is `apply`'s."""
        if call:
            lineup = self._lineup(call.op, call.form)
            modes = table.weigh_modes(lineup.sweeps, call.size, self.margin)
            return [_best((c.name, v) for c, v in (m | lineup.barred).items()) for m in modes]
        ranking = self._ranking(name)
        if ranking is None or not axes.keys() >= set(ranking.axes):
            return [{} for _ in MODES]
        names = {each.candidate: each.candidate.name for each in ranking.entries}
        return [self._weighed(ranking, names, axes, mode) for mode in range(len(MODES))]

    def _lineup(self, op: Op, form: Form) -> table.Lineup:
        if optional_host(form) in self._absent:
            return table.Lineup([], [], {})
        return self._table.lineup(self.gpu_model, op, form)

    def _ranking_of(self, name: str) -> Ranking | None:
        if definition := self._reader.definition(name) or self._shipped.definition(name):
            return Ranking(definition, self._reader, self.gpu_model, _NO_BUILDS, self._shipped)
        return None

    def _weighed(
        self, ranking: Ranking, labels: Mapping[Candidate, str], axes: Mapping[str, int], mode: int
    ) -> Verdicts:
        barred = {name: ranges.Verdict(None, why) for name, why in ranking.barred.items()}
        weighed = ranking.weigh(axes, bool(mode), self.margin)
        return _best((labels[each.candidate], found) for each, found in weighed.items()) | barred

    def _adapted(self, form: Form, lineup: table.Lineup) -> Section:
        curves = dict(pair for sweep in lineup.sweeps for pair in sweep)
        labels = _labels([*curves, *lineup.barred])
        points = {point for curve in curves.values() for point in curve.points}
        longest = max((length for _, length in points), default=1)
        lengths = [1 << power for power in range(longest.bit_length())]
        graph = "graph" in form.flags

        def weigh(mode: int, rows: int, length: int) -> Verdicts:
            size = Size(rows, length, self._capacity if graph or length == UNKNOWN_LENGTH else 0)
            weighed = table.weigh_modes(lineup.sweeps, size, self.margin)[mode]
            # A configuration may be in several sweeps. The one that covers this size speaks for it.
            every = [*sorted(weighed.items(), key=_is_silent), *lineup.barred.items()]
            verdicts: Verdicts = {}
            for candidate, verdict in every:
                verdicts.setdefault(labels[candidate], verdict)
            return verdicts

        rows, found = _spans({rows for rows, _ in points}), []
        for mode in range(len(MODES)):
            if not points:
                found.append(_range(mode, {}, [weigh(mode, 1, 1)]))
                continue
            if not (graph and mode):  # a graph is replayed with other lengths
                found += _ranges(mode, "rows", rows, lengths if longest > 1 else [], weigh)
            if longest > 1:
                found += _ranges(mode, "rows", rows, [UNKNOWN_LENGTH], weigh)
        return _section(form, found, labels)

    def _applied(self, ranking: Ranking) -> Section:
        labels = _labels([each.candidate for each in ranking.entries])
        points = sorted({point for each in ranking.entries for point in each.measured})

        def weigh(mode: int, *point: int) -> Verdicts:
            axes = dict(zip(ranking.axes, point, strict=False))
            return self._weighed(ranking, labels, axes, mode)

        found = []
        for mode in range(len(MODES)):
            if not points:
                found.append(_range(mode, {}, [weigh(mode, *[1] * len(ranking.axes))]))
            elif len(ranking.axes) == 1:
                found += _ranges(mode, ranking.axes[0], _spans(n for (n,) in points), [], weigh)
            else:  # several axes have no order in which to make ranges
                for point in points:
                    sizes = {axis: (n, n) for axis, n in zip(ranking.axes, point, strict=True)}
                    found.append(_range(mode, sizes, [weigh(mode, *point)]))
        return _section(REFERENCE, found, labels)


def call_in_words(form: Form) -> str:
    words = ["@apply"] if form == REFERENCE else [form.adapter, *form.flags, form.backend]
    return ", ".join(filter(None, words))


def _section(form: Form, found: list[Range], labels: Mapping[Candidate, str]) -> Section:
    configs = {label: each.config for each, label in labels.items() if each.config}
    return Section(call_in_words(form), found, configs, form)


def _best(verdicts: Iterable[tuple[str, ranges.Verdict]]) -> Verdicts:
    """Under each label, the greatest ratio, or else a verdict that rests on a measurement."""
    return dict(sorted(verdicts, key=lambda pair: (pair[1].ratio or 0, not _is_silent(pair))))


def _is_silent(pair: tuple[object, ranges.Verdict]) -> bool:
    return pair[1].objection in SILENT


def _labels(candidates: Sequence[Candidate]) -> dict[Candidate, str]:
    """A solution's name, and a number if it has several configurations."""
    configs: dict[str, list[Mapping[str, int]]] = {}
    for each in candidates:
        if each.config not in configs.setdefault(each.name, []):
            configs[each.name].append(each.config)
    return {
        each: f"{each.name}#{known.index(each.config) + 1}" if len(known) > 1 else each.name
        for each in candidates
        for known in [configs[each.name]]
    }


def _spans(measured: Iterable[int]) -> list[Span]:
    """Each measured size, and each gap between two. All of a gap rests on the same evidence."""
    sizes = sorted(set(measured))
    gaps = [(low + 1, high - 1) for low, high in itertools.pairwise(sizes) if high > low + 1]
    return sorted([(size, size) for size in sizes] + gaps)


def _ranges(
    mode: int, axis: str, spans: list[Span], lengths: list[int], weigh: Callable[..., Verdicts]
) -> Iterator[Range]:
    """Joins the neighbouring spans that choose alike at all lengths, and then their lengths."""
    grid = {span: {n: weigh(mode, span[0], n) for n in lengths or [1]} for span in spans}
    choices = {span: {n: ranges.fastest(v) for n, v in row.items()} for span, row in grid.items()}
    for chosen, alike in itertools.groupby(spans, choices.__getitem__):
        band = list(alike)
        for _, same in itertools.groupby(chosen, chosen.__getitem__):
            run = list(same)
            sizes = {axis: (band[0][0], band[-1][1])}
            sizes |= {"length": (run[0], run[-1])} if lengths else {}
            yield _range(mode, sizes, [grid[span][n] for span in band for n in run])


def _range(mode: int, sizes: Mapping[str, Span], cells: Sequence[Verdicts]) -> Range:
    chosen = ranges.fastest(cells[0])
    ratios = [ratio for cell in cells if chosen and (ratio := cell[chosen].ratio)]
    passed_over = {
        candidate: list(dict.fromkeys(cell[candidate].objection or SLOWER for cell in cells))
        for candidate in sorted(cells[0])
        if candidate != chosen
    }
    return Range(MODES[mode], sizes, chosen, ratios, passed_over)


def _latest_libs(survey: Survey, gpu_model: str) -> dict[str, str]:
    records = [(r.evidence, r) for r in survey.own_records + survey.shipped_records if r.evidence]
    dated = [
        ((bool(optional_host(evidence.form)), evidence.sweep), record)  # only those name it
        for evidence, record in records
        if evidence.gpu == gpu_model
    ]
    if not dated:
        known = ", ".join(sorted({evidence.gpu for evidence, _ in records})) or "none"
        raise UserError(f"there is no evidence from a {gpu_model!r}. Measured GPUs: {known}.")
    if "triton" in survey.unusable:
        raise UserError(f"--gpu must read the kernels, and Triton: {survey.unusable['triton']}")
    _, latest = max(dated, key=lambda pair: pair[0])
    return version_key(latest.evaluation.environment.libs)
