"""`fib-apply report export`: the leaderboards and their provenance, as JSON or CSV."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from fib_apply.data.reader import collector_paused
from fib_apply.report.boards import Board, Placing, Spread, versions_of
from fib_apply.report.contents import ReportContents
from fib_apply.report.page.profiles import Profile, profiles_of
from fib_apply.report.records import Classified
from fib_apply.report.text import route, settings_in_words, visible

COLUMNS = """definition hardware gpu_model call constants baseline evidence stale_because
    rank solution gpu_speedup gpu_speedup_least gpu_speedup_greatest
    host_speedup host_speedup_least host_speedup_greatest fastest_on loses_on passed workloads
    loosened origin author licence digest measured_digests versions first_measured last_measured
    link dataset judged_for made banned""".split()  # noqa: SIM905
# Where a spreadsheet would start a formula. In some locales it splits cells at `;` or a tab too.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


@collector_paused()
def leaderboards(root: Path, title: str, gpu_model: str | None) -> dict[str, Any]:
    contents = ReportContents(root, gpu_model, all_shipped=True)
    profiles = profiles_of(contents.survey, contents.boards)
    return {
        "format": 1,
        "dataset": title,
        "judged_for": contents.explainer.gpu_model,
        "made": contents.made.isoformat(timespec="seconds"),
        "faulty_records": len(contents.survey.dataset.problems),
        "leaderboards": [_board(contents, board, profiles) for board in contents.boards],
    }


def as_json(exported: dict[str, Any]) -> str:
    return json.dumps(exported, indent=1) + "\n"


def as_csv(exported: dict[str, Any]) -> str:
    """A row for each solution on each leaderboard."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for board in exported["leaderboards"]:
        for entry in board["entries"]:
            row = exported | board | entry
            writer.writerow(_cell(row[name]) for name in COLUMNS)
    return text.getvalue()


def _board(contents: ReportContents, board: Board, profiles: dict[str, Profile]) -> dict[str, Any]:
    scope = board.scope
    freshness, _, reason = scope.freshness.partition(": ")
    return {
        "definition": scope.definition,
        "hardware": scope.hardware,
        "gpu_model": scope.model or None,
        "call": scope.call or None,
        "constants": board.constants,
        "baseline": board.baseline.removeprefix("the "),
        "evidence": freshness,
        "stale_because": reason or None,
        "link": f"{route('definition', scope.definition)}?{board.id}",
        "entries": [_entry(contents, board, e, profiles[e.solution]) for e in board.entries],
    }


def _entry(
    contents: ReportContents, board: Board, entry: Placing, profile: Profile
) -> dict[str, Any]:
    records = entry.latest.values()
    dates = sorted(date.isoformat() for each in records if (date := each.date))
    return {
        "rank": entry.rank,
        "solution": entry.solution,
        **_speedups("gpu_speedup", entry.device),
        **_speedups("host_speedup", entry.host),
        "fastest_on": board.fastest_on(entry),
        "loses_on": entry.losses,
        "passed": entry.passed,
        "workloads": entry.measured,
        "loosened": entry.loosened,
        "banned": entry.banned,
        "origin": contents.origins(entry),
        "author": profile.author or None,
        "licence": profile.licence or None,
        "digest": profile.digest or None,
        "measured_digests": sorted({each.digest for each in entry.evidence}),
        "versions": versions_of(records),
        "first_measured": dates[0] if dates else None,
        "last_measured": dates[-1] if dates else None,
        "results": [_result(contents, each) for each in records],
    }


def _result(contents: ReportContents, record: Classified) -> dict[str, Any]:
    workload, evaluation = record.trace.workload, record.evaluation
    own, baseline = record.microseconds
    return {
        "workload": workload.uuid,
        "axes": workload.axes,
        "status": evaluation.status.value,
        "gpu_microseconds": own,
        "baseline_gpu_microseconds": baseline,
        "config": record.evidence.config if record.evidence else {},
        "libs": evaluation.environment.libs,
        "timestamp": evaluation.timestamp,
        "origin": contents.origin(record),
    }


def _speedups(name: str, spread: Spread | None) -> dict[str, float | None]:
    figures = [float(f"{each:.6g}") for each in spread] if spread else [None] * 3
    return dict(zip((name, f"{name}_least", f"{name}_greatest"), figures, strict=True))


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = settings_in_words(value)
    elif isinstance(value, list):
        value = " | ".join(value)
    return _FORMULA.sub("'", visible(value)) if isinstance(value, str) else value
