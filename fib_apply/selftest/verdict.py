"""The selftest's outcome on one screen."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean, median

from fib_apply.adapters.hosts import optional_hosts
from fib_apply.log import printable
from fib_apply.selftest.results import ABSENT, REFERENCE, STAGES, Result

WIDTH, MOST_FAILURES, MOST_REASONS = 100, 2, 3
_PREFIX = re.compile(r"^(not measured|measured against [^:]*|\{.*?\} skipped): ")
COLUMNS = {"passed": "passed", "failed": "failed", "unchecked": "not checked", "stopped": "left"}
HEADINGS = (
    "Adapters, against their hosts",
    "Kernels, against their references",
    "Threads, old graphs and long replays",
    "Standard shapes, measured",
)


def status_of(results: Sequence[Result]) -> str:
    counts = Counter(each.status for each in results)
    if counts["failed"]:
        return "FAILED"
    return "PASSED" if counts["passed"] and not counts["stopped"] else "INCOMPLETE"


def verdict(facts: Mapping[str, str], results: Sequence[Result], scope: str) -> str:
    """`results` has one for each task: "stopped" if it is left."""
    return "".join(_fitted(line) + "\n" for line in _lines(facts, results, scope))


def _lines(facts: Mapping[str, str], results: Sequence[Result], scope: str) -> Iterator[str]:
    versions = [x for x in facts if x not in ("gpu", "model", *optional_hosts())]
    yield f"{facts['gpu']} ({facts['model']})"
    yield ", ".join(f"{name} {facts[name]}" for name in versions)
    absent = [name for name in optional_hosts() if facts[name] == ABSENT]
    present = [f"{name} {facts[name]}" for name in optional_hosts() if name not in absent]
    yield "; ".join(present + [f"{', '.join(absent)} {ABSENT}"] * bool(absent))
    yield " " * 38 + "".join(f"{each:>13}" for each in COLUMNS.values())
    for stage, heading in zip(STAGES, HEADINGS, strict=True):
        own = (each for each in results if each.name.startswith(f"{stage}/"))
        counts = Counter[str](each.status for each in own)
        yield f"{heading:38}" + "".join(f"{counts[each]:13}" for each in COLUMNS)
    if facts["model"].startswith("cpu"):
        yield "Without a GPU, kernels are interpreted and flashinfer is a stand-in."
    else:
        yield from _speeds(results)
    failed = [each for each in results if each.status == "failed"]
    for each in failed[:MOST_FAILURES]:
        yield f"Failed: {each.name}"
        yield f"  {_first_line(each)}"
    reasons = defaultdict(list)
    for each in (each for each in results if each.status == "unchecked"):
        subject = each.name.partition("/")[2].split()[0].rstrip(",")
        reasons[_first_line(each)[:WIDTH]].append(subject)
    for reason, names in sorted(reasons.items(), key=lambda x: -len(x[1]))[:MOST_REASONS]:
        yield f"Not checked ({len(names)}, such as {names[0]}): {reason}"
    counts = Counter(each.status for each in results)
    summary = ", ".join(f"{counts[x]} {name}" for x, name in COLUMNS.items() if counts[x])
    yield f"{status_of(results)}{scope and f' ({scope})'}: {summary}."


def _speeds(results: Sequence[Result]) -> Iterator[str]:
    by_baseline = defaultdict(list)
    for each in results:
        if each.ratios and each.baseline != REFERENCE:
            by_baseline[each.baseline].append(each)
    for baseline, own in by_baseline.items():
        ratios = [ratio for each in own for ratio in each.ratios]
        if any(each.rough for each in own):  # a neighbour's work spoils some of the timings
            yield f"Against {baseline}: its GPU time over ours is roughly {median(ratios):.1f}x"
            continue
        yield (
            f"Against {baseline}: wins at {sum(each.wins for each in own)} of {len(ratios)} sizes. "
            f"Its GPU time over ours: {geometric_mean(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


def _first_line(result: Result) -> str:
    """Without what `run` puts before a cause."""
    return _PREFIX.sub("", result.detail.partition("\n")[0])


def _fitted(line: str) -> str:
    line = printable(line)
    return line if len(line) <= WIDTH else line[: WIDTH - 3] + "..."
