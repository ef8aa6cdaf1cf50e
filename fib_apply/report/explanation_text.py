"""The lines that `fib-apply explain` prints."""

import itertools
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from fib_apply import settings
from fib_apply.evidence.absence import why_unmounted
from fib_apply.evidence.currency import CURRENT
from fib_apply.log import printable
from fib_apply.report.explanation import Explainer, Range, Section
from fib_apply.report.overview import Overview, OverviewRow
from fib_apply.report.records import freshness_counts
from fib_apply.report.text import counts_in_words, settings_in_words

WIDTH, WIDEST = 100, (38, 23, 14)  # of the table, and of all but its last column
_SHORTLY = {
    "no win beyond the noise and FIB_MIN_SPEEDUP": "no clear win",
    "has changed since it was measured": "code has changed",
    f"token draws need {settings.SAMPLING}=1": f"needs {settings.SAMPLING}=1",
}


def summary(explainer: Explainer) -> Iterator[str]:
    yield _heading(explainer)
    overview, root = Overview(explainer), explainer.survey.root
    served = sum(bool(row.serving) for row in overview.shipped)
    if rows := overview.own or (overview.shipped_by_type() if served else []):
        yield ""
        yield from _table(rows)
    yield ""
    if not overview.own:
        why = why_unmounted(root) or f"nothing has been traced or measured in {root}"
        yield f"{why[0].upper()}{why[1:]}."
    if overview.shipped and (overview.own or not served):
        count = f"{served} more definitions" if served else "nothing" + " else" * bool(overview.own)
        yield f"The shipped evidence serves {count} here."
    yield from map(str, explainer.bans.by_file.values())
    for each in explainer.failed():
        yield f"{each.solution} failed a live check of {each.definition} on {each.date}."
    unanswered = [row.name for row in overview.own if not explainer.sections(row.name)]
    elsewhere = unanswered if rows else [row.name for row in overview.shipped]
    yield from _next_commands(explainer, elsewhere, measure=bool(unanswered))
    yield "For each size and each candidate: fib-apply explain DEFINITION, or --details for all"


def _table(rows: Sequence[OverviewRow]) -> Iterator[str]:
    cells = [["Definition", "Served by", "Gain", "The rest"]]
    for name, serving, ratios, rest, against_reference in rows:
        rest = _SHORTLY.get(rest, rest)
        if serving:
            first = serving[0] + f" +{len(serving) - 1}" * (len(serving) > 1)
            cells.append([name, first, _gain(ratios) + "*" * against_reference, rest])
        else:
            cells.append([name, f"nothing: {rest}"])
    cells = [[*map(printable, row)] for row in cells]
    widths = [
        max(len(row[n]) for row in cells if n < len(row) - 1 and len(row[n]) <= most) + 2
        for n, most in enumerate(WIDEST)
    ]
    for *left, rest in cells:
        line, end = "", 0
        for cell, width in zip(left, widths, strict=False):
            line, end = line + cell, end + width
            if len(line) > end - 2:  # a name is never cut, since commands take it whole
                yield line
                line = ""
            line = line.ljust(end)
        yield from textwrap.wrap(
            rest, WIDTH, initial_indent=line, subsequent_indent=" " * end, break_long_words=False
        )
    if any(row.against_reference for row in rows):
        yield "* Against the definition's reference, for calls through `apply`."


def details(explainer: Explainer, names: Sequence[str]) -> Iterator[str]:
    yield _heading(explainer)
    yield "Sizes that are not listed lie beyond the measurements, and run unchanged."
    for name in names:
        sections, records = explainer.sections(name), explainer.survey.by_definition.get(name, [])
        for section in sections:
            yield from ("", f"{name} ({section.call})")
            yield from (f"  {line}" for line in _lines(section))
            if section.off:
                yield f"  These calls run unchanged: adapting them {section.off}."
        if not sections:
            yield from ("", f"{name}: no current evidence, so its calls run unchanged")
        for solution in sorted({each.solution for each in records}):
            yield from (f"  {ban}" for ban in explainer.bans.on(solution).values())
        yield from (f"  {failure}" for failure in explainer.failed_checks(name))
        unused = [each for each in records if each.freshness != CURRENT]
        if unused and not explainer.libs:
            yield f"  Traces that do not count: {counts_in_words(freshness_counts(unused))}"
    if unanswered := [name for name in names if not explainer.sections(name)]:
        yield ""
        yield from _next_commands(explainer, unanswered, measure=True)


def _heading(explainer: Explainer) -> str:
    libs = "".join(f", {name} {version}" for name, version in explainer.libs.items())
    return f"On {explainer.gpu_model}{libs}, with FIB_MIN_SPEEDUP={explainer.margin:g}."


def _next_commands(explainer: Explainer, unanswered: Sequence[str], measure: bool) -> Iterator[str]:
    if explainer.libs:  # the answer was for another machine
        return
    survey = explainer.survey
    if measure:
        yield f"To measure here: fib-apply run --resume --local {shlex.quote(str(survey.root))}"
    records = (each for name in unanswered for each in survey.by_definition.get(name, ()))
    for model in sorted({x.evidence.gpu for x in records if x.evidence and x.freshness != CURRENT}):
        yield f"To see what was measured: fib-apply explain --gpu {shlex.quote(model)}"


def _lines(section: Section) -> Iterator[str]:
    for label, config in section.configs.items():
        yield f"{label} has {settings_in_words(config)}"
    for each in section.ranges:
        outcome = f"{each.chosen} ({_gain(each.ratios)})" if each.chosen else "unchanged"
        yield f"{each.mode}, {_sizes(each)}: {outcome}"
        by_reason: dict[str, list[str]] = {}
        for label, reasons in each.passed_over.items():
            by_reason.setdefault(", or ".join(sorted(reasons)), []).append(label)
        for reason, labels in by_reason.items():
            yield f"    not {_listed(labels)}: {reason}"


def _listed(labels: list[str]) -> str:
    """Names a solution once for all of its configurations."""
    solutions = itertools.groupby(labels, lambda label: label.partition("#")[0])
    return ", ".join(
        name + " ".join(label.removeprefix(name) for label in alike) for name, alike in solutions
    )


def _sizes(found: Range) -> str:
    texts = {axis: _between(str(low), str(high)) for axis, (low, high) in found.sizes.items()}
    if texts.get("length") == "0":
        texts["length"] = "unknown"
    return ", ".join(f"{axis} {text}" for axis, text in texts.items()) or "any size"


def _gain(ratios: Sequence[float]) -> str:
    return _between(f"{min(ratios):.2f}", f"{max(ratios):.2f}") + "x"


def _between(low: str, high: str) -> str:
    return low if low == high else f"{low}-{high}"
