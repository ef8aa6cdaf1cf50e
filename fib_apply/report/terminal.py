"""Runs a benchmark in a terminal: a progress bar, then a table."""

import functools
from collections.abc import Sequence
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table

from fib_apply.bench.driver import Driver
from fib_apply.bench.messages import Label, Outcome, Request


def plain_console(stderr: bool = False) -> Console:
    """Names and logs come from datasets, so nothing printed is read as markup."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def run_and_report(request: Request) -> list[tuple[Label, Outcome]]:
    console, errors = plain_console(), plain_console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    results = []
    with Driver(request) as driver, Progress(*columns, console=errors, transient=True) as progress:
        task = progress.add_task("Reading the dataset", total=None)
        plan = driver.start()
        for number, label in enumerate(plan.jobs):
            text = (
                f"{number + 1}/{len(plan.jobs)} {label.definition} ({label.form}) {label.solution}"
            )
            progress.update(task, description=text, total=len(plan.jobs), completed=number)
            if not errors.is_terminal:
                errors.print(text)
            advance = functools.partial(_advance, progress, task, number)
            results.append((label, driver.run(number, advance)))
    if results:
        console.print(_table(plan.device, results))
    for label, outcome in results:
        if remark := outcome.remark or _why_no_win(outcome):
            console.print(
                f"{label.solution} on {label.definition} ({label.form}): {remark}", soft_wrap=True
            )
    for note in plan.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    return results


def _advance(progress: Progress, task: TaskID, jobs_done: int, share: float) -> None:
    progress.update(task, completed=jobs_done + share)


def _table(device: str, results: Sequence[tuple[Label, Outcome]]) -> Table:
    table = Table(
        title=f"Against flashinfer on {device}",
        caption="flashinfer's time over the solution's: geometric mean (least-greatest)",
        box=box.SIMPLE_HEAD,
    )
    for heading in ("Definition", "Call", "Solution"):
        table.add_column(heading, overflow="fold")
    for heading in ("Device", "Host", "Wins eager", "Wins captured"):
        table.add_column(heading, justify="right")
    for label, outcome in results:
        wins = (f"{n}/{outcome.sizes}" for n in (outcome.eager_wins, outcome.captured_wins))
        figures = (_ratios(outcome.device_ratios), _ratios(outcome.host_ratios), *wins)
        refused = ("refused", "", "", "")
        table.add_row(
            label.definition, label.form, label.solution, *(figures if outcome.sizes else refused)
        )
    return table


def _ratios(ratios: Sequence[float]) -> str:
    return f"{geometric_mean(ratios):.3g}x ({min(ratios):.3g}-{max(ratios):.3g})" if ratios else ""


def _why_no_win(outcome: Outcome) -> str:
    return "" if outcome.eager_wins or outcome.captured_wins else "correct, but wins nowhere"
