"""What apply is expected to save on the calls of one traced run."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from fib_apply import hardware, settings
from fib_apply.adapters.base import Call
from fib_apply.bench.harness.through_adapter import load_host
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import TraceSet
from fib_apply.data.patterns import warn_of_idle_patterns
from fib_apply.data.trace_set import recover
from fib_apply.evidence.records import optional_host
from fib_apply.evidence.table import Table
from fib_apply.report.terminal import plain_console, print_table
from fib_apply.report.traced import Counts, call_of, counted_workloads, counts_of


@dataclass
class Saving:
    """Of one definition. Times are microseconds, summed over its calls."""

    calls: int = 0
    substituted: int = 0
    stock: float = 0.0  # of the substituted calls
    eager: float = 0.0
    # Only a graph-mode wrapper's replays are seen, so other ops are weighted by their calls.
    weight: int = 0
    captured: float = 0.0
    wins: bool = False


def read_counts(root: Path) -> Counts:
    recover(root)  # a command that was killed may have written nothing itself
    return counts_of(TraceSet.from_path(root)) if root.exists() else {}


def counts_since(before: Counts, root: Path) -> Counts:
    """The workloads that are new, or were called again."""
    added = {key: now - before.get(key, Counter()) for key, now in read_counts(root).items()}
    return {key: count for key, count in added.items() if count or key not in before}


def estimate(root: Path, counts: Counts) -> dict[str, Saving]:
    """By definition, for the adapted calls. The choices are those that apply would make."""
    warn_of_idle_patterns(root)
    table, dataset = Table(root, settings.min_speedup()), TraceSet.from_path(root)
    savings: dict[str, Saving] = defaultdict(Saving)
    for name, workload, count in counted_workloads(dataset, counts):
        call = call_of(root, workload)
        if not call or load_host(optional_host(call.form)):  # the benchmark has said why
            continue
        saving, choice = savings[name], table.choose(call)
        calls, weight = count["calls"], count["replays"] or count["calls"]
        saving.calls += calls
        saving.weight += weight
        saving.wins |= any(choice)
        if choice.eager and (times := _times(table, choice.eager, call, captured=False)):
            saving.substituted += calls
            saving.stock += calls * times[0]
            saving.eager += calls * (times[0] - times[1])
        if choice.captured and (times := _times(table, choice.captured, call, captured=True)):
            saving.captured += weight * (times[0] - times[1])
    return dict(savings)


def _times(
    table: Table, chosen: Candidate, call: Call, captured: bool
) -> tuple[float, float] | None:
    """The host's time and the candidate's: the mean of the nearest measurements."""
    lineup = table.lineup(hardware.identify(call.device).model, call.op, call.form)
    size = call.size._replace(capacity=0)  # at the traced lengths, not all that are possible
    for candidate, curve in itertools.chain(*lineup.sweeps):  # the newest first
        same = (candidate.name, candidate.config) == (chosen.name, chosen.config)
        if same and (support := curve.support(size, captured)):
            # Host and device overlap, so an eager call costs whichever is slower.
            timed = [[e.device] if captured else [e.device, e.host] for e in support.evidence]
            return (
                fmean(max(clock.stock for clock in clocks if clock) for clocks in timed),
                fmean(max(clock.ours for clock in clocks if clock) for clocks in timed),
            )
    return None


def show(savings: Mapping[str, Saving], real_counts: bool, switch: str) -> None:
    """`switch` is the command line that turns apply on."""
    console, rows = plain_console(), []
    for name, each in sorted(savings.items(), key=lambda item: (-item[1].eager, item[0])):
        means = (each.eager / max(each.calls, 1), each.captured / max(each.weight, 1))
        rows.append([name, str(each.calls), str(each.substituted), *map(_duration, means)])
    if rows:
        figures = ("Calls", "Substituted", "Per eager call", "Per replay")
        caption = "Means over all traced calls. Per replay: for each such call that a graph holds."
        print_table(console, ["Definition"], figures, rows, "Expected saving", caption)
    if real_counts and (substituted := sum(each.substituted for each in savings.values())):
        saved = _duration(sum(each.eager for each in savings.values()))
        stock = _duration(sum(each.stock for each in savings.values()))
        print(
            f"Run eagerly, the {substituted} substituted calls save {saved} of the {stock} that "
            "they take now."
        )
    if savings and not any(each.wins for each in savings.values()):
        print("Nothing was faster on these calls, so there is nothing to switch on.")
    else:
        print(f"To switch it on:\n  {switch}")


def _duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= size:
            return f"{microseconds / size:.1f} {unit}"
    return f"{microseconds:.1f} us"
