"""Tables for a terminal, and a benchmark's run in one: a progress bar, then its results."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.driver import Driver
from fib_apply.bench.scheduling.messages import Label, Outcome
from fib_apply.bench.scheduling.workers import Worker
from fib_apply.data import EvaluationStatus, TraceSet
from fib_apply.log import visible

NARROW, WIDE = 100, 200  # columns, where the output is no terminal


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


def plain_console(stderr: bool = False, width: int = WIDE) -> Console:
    """Names and logs come from datasets, so nothing printed is read as markup or obeyed."""
    file = None if stderr else getattr(sys.stdout, "unescaped", None)
    console = _PlainConsole(file=file, stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = width
    return console


def print_table(
    console: Console,
    names: Sequence[str],
    figures: Sequence[str],
    rows: Sequence[Sequence[str]],
    title: str,
    caption: str = "",
) -> None:
    """`names` and `figures` head the columns. Several names that do not fit get their own line."""
    table = Table(
        *(Column(heading, overflow="fold") for heading in names),
        *(Column(heading, justify="right") for heading in figures),
        title=title,
        caption=caption,
        box=box.SIMPLE_HEAD,
    )
    for row in rows:
        table.add_row(*row)
    unbounded = console.options.update_width(sys.maxsize)
    if len(names) == 1 or console.measure(table, options=unbounded).maximum <= console.width:
        console.print(table)
        return
    split, lines = len(names), [[*names, *figures], *rows]
    columns = itertools.zip_longest(*(line[split:] for line in lines), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    console.print(f"{title}\n")
    for line in lines:
        console.print("  ".join(filter(None, line[:split])))
        console.print("    " + "  ".join(map(str.rjust, line[split:], widths)).rstrip())
    console.print(f"\n{caption}")


def run_and_report(
    root: Path,
    config: BenchmarkConfig | None = None,
    save: bool = True,
    resume: bool = False,
    quiet: bool = False,
    width: int = WIDE,
    workers: Sequence[Worker] = (),
) -> list[tuple[Label, Outcome]]:
    console, errors = plain_console(width=width), plain_console(stderr=True)
    errors.quiet = quiet
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=errors, transient=True, disable=not errors.is_terminal
    ) as progress:
        task = progress.add_task("Reading the dataset", total=None)
        dataset = TraceSet.from_path(root)
        with Driver(dataset, config or BenchmarkConfig(), save, resume, workers) as driver:
            tickets = driver.plan()
            shares = [0.0] * len(tickets)
            unbegun = set(range(len(tickets)))

            def advance(number: int, share: float) -> None:
                label, shares[number] = tickets[number].label, share
                text = f"{label.definition} ({label.form}) {label.solution}"
                text = visible(f"{number + 1}/{len(tickets)} {text}")
                progress.update(task, description=text, total=len(tickets), completed=sum(shares))
                if number in unbegun and not errors.is_terminal:
                    errors.print(text)
                unbegun.discard(number)

            results = driver.run(tickets, advance)
    if results:
        _print_results(console, driver.devices, results)
    lines = [f"{label}: {text}" for label, outcome in results if (text := _remark(outcome))]
    lines += [f"Note: {note}" for note in driver.notes]
    if results:
        count = sum(map(len, driver.traces.values()))
        fate = f"added to {root}" if save else "not saved"
        lines.append(f"New traces: {count}, {fate}." + " The rest were current." * resume)
    for line in lines:
        console.print(line, soft_wrap=True)
    return results


def _print_results(console: Console, device: str, results: Sequence[tuple[Label, Outcome]]) -> None:
    baselines = {label.baseline for label, _ in results}
    whose = "The baseline" if len(baselines) > 1 else min(baselines)
    print_table(
        console,
        ("Definition", "Call", "Solution"),
        ("Device", "Host", "Wins eager", "Wins captured"),
        [(job.definition, job.form, job.solution, *_figures(outcome)) for job, outcome in results],
        title=f"Against {' or '.join(sorted(baselines))} on {device}",
        caption=f"{whose}'s time over the solution's: geometric mean (least-greatest)",
    )


def _figures(outcome: Outcome) -> list[str]:
    if not outcome.sizes:
        failed = outcome.remark.partition(":")[0] in list(EvaluationStatus)
        return ["refused" if failed else "not run"]
    wins = (f"{n}/{outcome.sizes}" for n in (outcome.eager_wins, outcome.captured_wins))
    return [_ratios(outcome.device_ratios), _ratios(outcome.host_ratios), *wins]


def _ratios(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios):.3g}x ({min(ratios):.3g}-{max(ratios):.3g})" if ratios else ""


def _remark(outcome: Outcome) -> str:
    if outcome.failures > 1:
        first, newline, rest = outcome.remark.partition("\n")  # which ends with a command
        return f"{first} (one of {outcome.failures} failures){newline}{rest}"
    if outcome.remark or outcome.eager_wins or outcome.captured_wins:
        return outcome.remark
    return "correct, but wins nowhere"
