"""Every measurement, packed for the page's script, which draws the charts and the long tables."""

from typing import Any, NamedTuple

from fib_apply.report.boards import Board
from fib_apply.report.contents import ReportContents
from fib_apply.report.page.gpus import terabytes_per_second
from fib_apply.report.page.traffic import bytes_moved
from fib_apply.report.records import Classified, WorkloadKey
from fib_apply.report.text import route, settings_in_words, versions_in_words, visible

LOG_END = 2000  # characters kept of each end of a log
Texts = dict[str, int]  # each with its number


class _Measurement(NamedTuple):
    """Times are microseconds."""

    workload: int
    stands: bool  # for its solution on this workload, being its latest and best
    loses: bool
    rank: int
    candidates: int
    device: float | None
    device_baseline: float | None
    host: float | None
    host_baseline: float | None
    # The rest are numbers of texts, which repeat a great deal.
    status: int
    date: int
    error: int
    config: int
    versions: int
    origin: int
    log: int


def packed(contents: ReportContents) -> dict[str, Any]:
    texts: Texts = {}
    return {
        "boards": {board.id: _board(contents, board, texts) for board in contents.boards},
        "fields": _Measurement._fields,
        "firstText": _Measurement._fields.index("status"),
        "texts": [visible(text) for text in texts],
    }


def _board(contents: ReportContents, board: Board, texts: Texts) -> dict[str, Any]:
    numbers: dict[WorkloadKey, int] = {}
    workloads = []
    rows: dict[str, list[tuple[Any, ...]]] = {each.solution: [] for each in board.entries}
    for record in board.records:
        if (key := record.workload_key) not in numbers:
            numbers[key] = len(numbers)
            workloads.append(_workload(contents, record))
        row = _measurement(board, record, numbers[key], contents.origin(record), texts)
        rows[record.solution].append(tuple(row))
    scope = board.scope
    shown = {name: visible(getattr(scope, name)) for name in ("definition", "hardware", "call")}
    return shown | {
        "freshness": visible(scope.freshness),
        "baseline": board.baseline,
        "bandwidth": terabytes_per_second(scope.hardware, scope.model),
        "workloads": workloads,
        "entries": [[visible(name), route("solution", name), own] for name, own in rows.items()],
    }


def _workload(contents: ReportContents, record: Classified) -> list[Any]:
    workload, evidence = record.trace.workload, record.evidence
    definition = contents.definitions.get(record.trace.definition)
    longest = {"longest": evidence.longest} if evidence and evidence.length > 1 else {}
    return [
        visible(workload.uuid),
        # Pairs and strings, since an axis may have any name and any size.
        [(visible(axis), str(n)) for axis, n in (workload.axes | longest).items()],
        definition and bytes_moved(contents.survey.root, definition, workload, evidence),
    ]


def _measurement(
    board: Board, record: Classified, workload: int, origin: str, texts: Texts
) -> _Measurement:
    evaluation, ours = record.evaluation, record.evidence
    device, date = record.microseconds, record.date
    host = ours.host if ours and device[0] else None
    errors, log = evaluation.correctness, evaluation.log.strip()
    if len(log) > 3 * LOG_END:
        log = f"{log[:LOG_END]}\n[{len(log) - 2 * LOG_END:,} characters left out]\n{log[-LOG_END:]}"
    words = (
        evaluation.status.value,
        date.isoformat(" ")[:16].removesuffix(" 00:00") if date else evaluation.timestamp[:16],
        f"{errors.max_absolute_error:.2g}" if errors else "",
        settings_in_words(ours.config) if ours else "",
        versions_in_words(evaluation.environment.libs),
        origin,
        log,
    )
    return _Measurement._make(
        [
            workload,
            board.latest(record) is record,
            record.loses,
            *board.place(record),
            *device,
            *((host.ours, host.stock) if host else (None, None)),
            *(texts.setdefault(text, len(texts)) for text in words),
        ]
    )
