"""A dataset's stored results, as tables."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fib_apply.data import TraceSet
from fib_apply.data.reader import collector_paused
from fib_apply.evidence.currency import CURRENT, IMPORTED, STALE
from fib_apply.evidence.failures import Bans
from fib_apply.evidence.records import REFERENCE
from fib_apply.report.boards import Board, boards_of, spread_of
from fib_apply.report.reach import Reach
from fib_apply.report.records import records_of
from fib_apply.report.terminal import NARROW, plain_console, print_table
from fib_apply.report.text import visible

_ONLY_CURRENT = "Apply acts only on current evidence. `fib-apply run` measures the rest here."


@collector_paused()
def print_summary(dataset: TraceSet) -> None:
    records, totals = records_of(dataset), Counter[str]()
    by_definition: dict[str, Counter[str]] = defaultdict(Counter)
    for trace, freshness, _ in records:
        by_definition[trace.definition].update(["traces", freshness.partition(":")[0]])
    for board in boards_of(records, Bans(dataset.root)):
        by_definition[board.scope.definition]["passed"] += sum(
            each.trace.is_successful() and board.latest(each).trace.is_successful()
            for each in board.records
        )
    kinds = ("workloads", "solutions", "traces", "passed", CURRENT, STALE, IMPORTED)
    rows = []
    for name in sorted({*dataset.workloads, *dataset.solutions, *dataset.traces}):
        counts = by_definition[name]
        counts.update(
            workloads=len(dataset.workloads.get(name, ())),
            solutions=len(dataset.solutions.get(name, ())),
        )
        rows.append([visible(name), *(str(counts[kind]) for kind in kinds)])
        totals += counts
    total = [f"{len(dataset.definitions)} definitions", *(str(totals[kind]) for kind in kinds)]
    console, headings = plain_console(), [kind.capitalize() for kind in kinds]
    print_table(console, ["Definition"], headings, [*rows, [], total], str(dataset.root))
    if totals[STALE] or totals[IMPORTED]:
        console.print(_ONLY_CURRENT, soft_wrap=True)


@collector_paused()
def print_best(dataset: TraceSet) -> None:
    reach, console, rows = Reach(dataset), plain_console(width=NARROW), []
    boards = _with_winners(boards_of(records_of(dataset), Bans(dataset.root)))
    unwon = dataset.traces.keys() - {board.scope.definition for board in boards}
    notes = {f"No solution of {name} passed its latest run." for name in unwon}
    for board in sorted(boards, key=lambda board: board.scope.definition):
        name, leader = board.scope.definition, board.entries[0]
        definition = dataset.definitions.get(name)
        reason = reach.why_not(definition, board.constants) if definition else None
        rows.append([visible(cell) for cell in _best_row(board, unreachable=bool(reason))])
        if reason:
            notes.add(f"No traced call can reach {leader.solution} on {name}: {reason}.")
    if rows:
        names = ("Definition", "Call", "Solution")
        figures = ("Hardware", "Evidence", "Passed", "Against reference", "Against original")
        caption = "Their device time over the solution's: geometric mean (least-greatest)"
        print_table(console, names, figures, rows, str(dataset.root), caption)
    else:
        console.print(f"{dataset.root} has no passing results.", soft_wrap=True)
    for note in sorted(notes):
        console.print(visible(note), soft_wrap=True)
    if any(board.scope.freshness != CURRENT for board in boards):
        console.print(_ONLY_CURRENT, soft_wrap=True)


def _with_winners(boards: Sequence[Board]) -> list[Board]:
    """Without the stale ones that have been measured again."""

    def subject(board: Board) -> tuple[object, ...]:
        return board.scope.definition, board.scope.hardware, board.scope.call, board.scope.op

    current = {subject(board) for board in boards if board.scope.freshness == CURRENT}
    return [
        board
        for board in boards
        if board.ranked and (board.scope.freshness == CURRENT or subject(board) not in current)
    ]


def _best_row(board: Board, unreachable: bool) -> list[str]:
    scope, leader = board.scope, board.entries[0]
    call = ", ".join(filter(None, (scope.call, board.distinction)))
    marks = {"unreachable": unreachable, "loosened": leader.loosened, "banned": leader.banned}
    evidence = ", ".join([scope.freshness, *filter(marks.get, marks)])
    original = [x.device.ratio for x in leader.evidence if x.device and x.form != REFERENCE]
    figures = f"{leader.passed}/{leader.measured}", _ratios(leader.speedups), _ratios(original)
    return [scope.definition, call, leader.solution, scope.hardware, evidence, *figures]


def _ratios(ratios: Sequence[float]) -> str:
    if not (spread := spread_of(ratios)):
        return ""
    mean, least, greatest = (f"{float(f'{each:.3g}'):g}" for each in spread)  # 5110, not 5.11e+03
    return f"{mean}x" if least == greatest else f"{mean}x ({least}-{greatest})"
