"""What apply is expected to save on one traced run: on each call, and as a share of a step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from fib_apply import hardware, ops, settings
from fib_apply.adapters.base import Call, Form, adapters
from fib_apply.bench.harness.through_adapter import load_host
from fib_apply.data.patterns import warn_of_idle_patterns
from fib_apply.evidence.records import optional_host
from fib_apply.evidence.table import Table
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size
from fib_apply.report.terminal import plain_console, print_table
from fib_apply.report.traced import Traced
from fib_apply.tracing.steps import ReplayedStep
from fib_apply.tuning.prices import price

MOST_STEPS_SHOWN = 6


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


class StepSaving(NamedTuple):
    """Of the steps that replay one graph. Times are a step's microseconds."""

    rows: int
    steps: int
    stock: float
    saved: float
    complete: bool  # not if attention is substituted at lengths that only the device knew


def table_of(root: Path) -> Table:
    """Its choices are those that apply would make."""
    warn_of_idle_patterns(root)
    return Table(root, settings.min_speedup())


def estimate(table: Table, traced: Iterable[Traced]) -> dict[str, Saving]:
    """By definition."""
    savings: dict[str, Saving] = defaultdict(Saving)
    for name, _, call, count in traced:
        if load_host(optional_host(call.form)):  # the benchmark has said why
            continue
        saving, choice = savings[name], table.choose(call)
        calls, weight = count["calls"], count["replays"] or count["calls"]
        saving.calls += calls
        saving.weight += weight
        saving.wins |= any(choice)
        stock, ours = price(table, choice.eager, call, with_host=True)
        saving.substituted += calls * bool(choice.eager)
        saving.stock += calls * stock
        saving.eager += calls * (stock - ours)
        stock, ours = price(table, choice.captured, call, with_host=False)
        saving.captured += weight * (stock - ours)
    return dict(savings)


def estimate_steps(table: Table, samples: Iterable[ReplayedStep]) -> list[StepSaving]:
    """Those that took the most time come first."""
    by_graphs = defaultdict(list)
    for each in samples:
        by_graphs[tuple(each.graphs)].append(each)
    found = []
    for listed in by_graphs.values():
        # A step in which a prompt was read too has more eager calls than the usual one.
        counts = [sum(call[-1] for call in each.eager) for each in listed]
        usual = [x for x, n in zip(listed, counts, strict=True) if n == median_low(counts)]
        if (middle := usual[len(usual) // 2]).captured:
            found.append(_step(table, middle, max(each.repeats for each in listed)))
    return sorted(found, key=lambda each: -each.steps * each.stock)


def _step(table: Table, step: ReplayedStep, repeats: int) -> StepSaving:
    captured, eager, planned = map(_calls, (step.captured, step.eager, step.planned))
    lengths = {(call.op, call.form, call.size.rows): call.size.length for call, _ in planned}
    saved, complete = 0.0, True
    unfused: dict[str, int] = defaultdict(int)  # substituted calls, by adapter
    # A fused kernel was measured against its parts' kernels, so its saving adds to theirs.
    for call, count in sorted(captured, key=lambda pair: (any(x := _parts(pair[0])), -len(x))):
        if not (chosen := table.choose(call).captured):
            continue
        if call.size.capacity:  # the capture's own lengths are made up
            length = lengths.get((call.op, call.form, call.size.rows), UNKNOWN_LENGTH)
            call = replace(call, size=call.size._replace(length=length))
        parts = Counter(_parts(call))
        count = min([count, *(unfused[name] // n for name, n in parts.items())])
        for name, n in parts.items():
            unfused[name] -= n * count
        unfused[call.form.adapter] += count
        stock, ours = price(table, chosen, call, with_host=False)
        saved, complete = saved + count * (stock - ours), complete and bool(stock)
    for call, count in eager:  # the host queues them while the graph runs
        stock, ours = price(table, table.choose(call).eager, call, with_host=False)
        saved += count * (stock - ours)
    rows = Counter(call.size.rows for call, count in captured for _ in range(count))
    return StepSaving(rows.most_common(1)[0][0], repeats, step.microseconds, saved, complete)


def _parts(call: Call) -> Sequence[str]:
    return adapters()[call.form.adapter].parts


def _calls(listed: Iterable[Any]) -> list[tuple[Call, int]]:
    device = hardware.default_index()
    return [
        (Call(ops.from_constants(op), Form(name, tuple(flags), backend), Size(*size), device), n)
        for op, (name, flags, backend), size, n in listed
    ]


def show(
    savings: Mapping[str, Saving], steps: Sequence[StepSaving], real_counts: bool, switch: str
) -> None:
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
    # A program that queues replays without waiting for them does not show how long they take.
    if timed := [each for each in steps if each.saved < each.stock]:
        _show_steps(timed)
    if savings and not any(each.wins for each in savings.values()):
        print("Nothing was faster on these calls, so there is nothing to switch on.")
    else:
        print(f"To switch it on:\n  {switch}")


def _show_steps(steps: Sequence[StepSaving]) -> None:
    rows = [
        [str(batch), str(count), _duration(stock), _duration(saved), _gain(saved / stock)]
        for batch, count, stock, saved, _ in sorted(steps[:MOST_STEPS_SHOWN])
    ]
    figures = ("Steps", "A step now", "Saved", "Share of the step")
    caption = "A step lasts from one replay of a graph to the next."
    print_table(plain_console(), ["Batch"], figures, rows, "Expected gain", caption)
    share = sum(x.steps * x.saved for x in steps) / sum(x.steps * x.stock for x in steps)
    print(f"Over all replayed steps, expect to save {_gain(share)}, unless the host sets the pace.")
    if not all(each.complete for each in steps):
        print("That leaves out attention whose lengths were known only on the GPU.")


def _gain(share: float) -> str:
    return f"{share:.0%} ({1 / (1 - share):.2f}x)"


def _duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= size:
            return f"{microseconds / size:.1f} {unit}"
    return f"{microseconds:.1f} us"
