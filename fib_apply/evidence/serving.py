"""Which of a dataset's own solutions apply can ever choose, on any machine that measured there.

Each solution is judged by its own records alone. So leaving out one that is never chosen changes
no choice, and it is enough to put to apply's own code every size at which an answer can change.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from fib_apply import settings
from fib_apply.adapters.base import Form
from fib_apply.evidence import table
from fib_apply.evidence.config import ApplyConfig
from fib_apply.evidence.currency import Finding
from fib_apply.evidence.definitions import find_definition, known_op
from fib_apply.evidence.entry import Point
from fib_apply.evidence.failures import Failures
from fib_apply.evidence.ranking import Ranking
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import REFERENCE, is_shipped
from fib_apply.ops.base import Op
from fib_apply.ops.sizes import LONGEST_REQUEST, UNKNOWN_LENGTH, Size, power_above

MOST_POINTS = 20_000  # past which a definition keeps all of its valid solutions, to bound the time


def chosen_solutions(root: Path, findings: Iterable[Finding]) -> set[str]:
    """Of those that `findings` name, under this process's settings."""
    machines = defaultdict(list)
    for each in findings:
        if not is_shipped(each.solution):
            machines[each.evidence.gpu, frozenset(each.libs.items())].append(each)
    chosen: set[str] = set()
    for (gpu_model, versions), found in machines.items():
        machine = _Machine(root, gpu_model, dict(versions))
        for op, form in {(known_op(each.evidence.op), each.evidence.form) for each in found}:
            if op and form != REFERENCE:
                chosen.update(machine.adapted(op, form))
        for name in {each.trace["definition"] for each in found}:
            chosen.update(machine.by_name(name))
    return {name for name in chosen if not is_shipped(name)}


def telling_sizes(points: Iterable[tuple[int, int]], lengths_vary: bool, graph: bool) -> list[Size]:
    """One for each way in which a call can lie on, between or across the measured sizes."""
    rows, lengths = (
        {n + more for n in axis for more in (0, 1)} for axis in zip(*points, strict=True)
    )
    sizes = [Size(*pair) for pair in itertools.product(rows, lengths)]
    if lengths_vary:
        most = power_above(max(rows) * LONGEST_REQUEST)
        rooms = [1 << power for power in range(most.bit_length())]
        # A graph-mode wrapper's eager calls have a length too.
        every = itertools.product(rows, {UNKNOWN_LENGTH, *(lengths if graph else ())}, rooms)
        sizes += [Size(n, length, room) for n, length, room in every if room >= n * length / 2]
    return sizes


class _Machine:
    def __init__(self, root: Path, gpu_model: str, versions: Mapping[str, str]) -> None:
        self._gpu_model, self._margin = gpu_model, settings.min_speedup()
        self._own, self._shipped = map(EvidenceReader.of, (root, settings.SHIPPED_DATASET))
        self._own.versions = self._shipped.versions = versions
        self._failures = Failures(root, versions)
        # Whoever serves may allow draws, and that changes no other choice.
        self._table = table.Table(
            self._own, self._margin, None, self._shipped, self._failures, may_draw=True
        )

    def adapted(self, op: Op, form: Form) -> Iterator[str]:
        lineup = self._table.lineup(self._gpu_model, op, form)
        undecided = {candidate.name for candidate in lineup.curves if candidate.solution}
        lengths_vary = any(curve.longest > 1 for curve in lineup.curves.values())
        graph, seen = "graph" in form.flags, set()
        for size in telling_sizes(lineup.points, lengths_vary, graph) if lineup.points else ():
            if not undecided:
                return
            # With a known length, the capacity matters only through what a graph would get.
            if size.capacity and size.length != UNKNOWN_LENGTH:
                captured = lineup.fastest(size._replace(length=UNKNOWN_LENGTH)).captured
                if (alike := (size.rows, size.length, captured)) in seen:
                    continue
                seen.add(alike)
            for candidate in filter(None, lineup.fastest(size)):
                undecided.discard(candidate.name)
                yield candidate.name

    def by_name(self, name: str) -> Iterator[str]:
        if not (definition := find_definition(self._own, name)):
            return
        ranking = Ranking(definition, self._own, self._gpu_model, ApplyConfig(), self._shipped)
        undecided = {x.candidate.name for x in ranking.entries if not x.left_out}
        undecided = {name for name in undecided if not is_shipped(name)}
        points = _telling_points(sorted({at for each in ranking.entries for at in each.measured}))
        if len(points) > MOST_POINTS:
            yield from undecided
            return
        failed: dict[str, set[str]] = defaultdict(set)
        for each in self._failures:
            if each.definition == name:
                failed[each.baseline].add(each.digest)
        # Without a fallback, the best that is correct serves however slow it is.
        rules = {(0.0, frozenset[str]())}
        rules |= {(self._margin, frozenset(barred)) for barred in ((), *failed.values())}
        for point, (margin, barred), captured in itertools.product(points, rules, (False, True)):
            if not undecided:
                return
            axes = dict(zip(ranking.axes, point, strict=True))
            if entry := ranking.choose(axes, captured, margin, barred):
                undecided.discard(entry.candidate.name)
                yield entry.candidate.name


def _telling_points(measured: Sequence[Point]) -> list[Point]:
    """One for each pair of sets of measured points that can lie below and above a call.

    The sets are bit masks. A kernel's points have 0 on the axes that its time does not depend on,
    and so lie on both sides there.
    """
    everything = (1 << len(measured)) - 1
    cells: dict[tuple[int, int, int], Point] = {(everything,) * 3: ()} if measured else {}
    for column in zip(*measured, strict=True):
        sides = {
            size: (
                sum((each <= size) << n for n, each in enumerate(column)),
                sum((each >= size) << n for n, each in enumerate(column)),
                sum((each >= size or not each) << n for n, each in enumerate(column)),
            )
            for size in sorted({each + more for each in column for more in (0, 1)})
        }
        cells = {
            (below & low, above & high, masked & either): (*point, size)
            for (below, above, masked), point in cells.items()
            for size, (low, high, either) in sides.items()
            if below & low and masked & either
        }
        if len(cells) > MOST_POINTS:
            break
    return [*cells.values()]
