"""Summarise datasets, list their best solutions, or merge them.

Nothing in a dataset is executed.
"""

import argparse
import sys
from pathlib import Path

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, text in (
        ("summary", "count each definition's workloads, solutions and results"),
        ("best", "list each definition's best solution"),
        ("merge", "copy datasets into one"),
    ):
        _datasets.add_local(actions.add_parser(name, help=text, description=text), repeatable=True)
    actions.choices["merge"].add_argument(
        "--output", metavar="PATH", required=True, help="a new dataset, or one to add to"
    )


def main(options: argparse.Namespace) -> int:
    roots = _datasets.existing_roots(options.local)
    if options.action == "merge":
        return _merge(roots, settings.dataset_path(options.output))
    from fib_apply.data import TraceSet
    from fib_apply.report import results

    for root in roots:
        dataset = TraceSet.from_path(root)
        for problem in dataset.problems:
            print(problem, file=sys.stderr)
        (results.print_best if options.action == "best" else results.print_summary)(dataset)
    return 0


def _merge(roots: list[Path], output: Path) -> int:
    from fib_apply.data.merging import Merge

    try:
        skipped = Merge(roots, output).skipped
    except ValueError as error:
        raise UserError(str(error)) from None
    for problem in skipped:
        print(problem, file=sys.stderr)
    remark = f", without the {len(skipped)} records listed" if skipped else ""
    print(f"Merged {len(roots)} datasets into {output}{remark}.")
    return 0
