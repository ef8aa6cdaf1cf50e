"""Summarise datasets, list their best solutions, draw, export or merge them.

Nothing in a dataset is executed.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fib_apply import settings
from fib_apply.cli import _datasets, _output
from fib_apply.errors import UserError

EXAMPLE = "fib-apply report visualize --output report.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, text in (
        ("summary", "count each definition's workloads, solutions and results"),
        ("best", "list each definition's best solution"),
        ("visualize", "write leaderboards, charts and each solution's record to one HTML file"),
        ("export", "write the leaderboards, shipped ones included, as JSON or CSV"),
        ("merge", "copy datasets into one"),
    ):
        _datasets.add_local(actions.add_parser(name, help=text, description=text), repeatable=True)
    actions.choices["merge"].add_argument(
        "--output", metavar="PATH", required=True, help="a new dataset, or one to add to"
    )
    visualize = actions.choices["visualize"]
    visualize.add_argument(
        "--output", metavar="FILE", default="report.html", help="default: report.html"
    )
    visualize.add_argument(
        "--shipped",
        action="store_true",
        help="add all shipped evidence, and not only that of the traced calls",
    )
    export = actions.choices["export"]
    export.add_argument("--output", metavar="FILE", help="default: standard output")
    export.add_argument(
        "--format", choices=("json", "csv"), help="default: csv if FILE ends in .csv, else json"
    )
    _datasets.add_gpu(visualize)
    _datasets.add_gpu(export)


def main(options: argparse.Namespace) -> int:
    actions = {"visualize": _visualize, "export": _export, "merge": _merge}
    return actions.get(options.action, _print_table)(options)


def _print_table(options: argparse.Namespace) -> int:
    roots = _datasets.existing_roots(options.local)
    from fib_apply.data import TraceSet
    from fib_apply.report import results

    for root in roots:
        dataset = TraceSet.from_path(root)
        for problem in dataset.problems:
            print(problem, file=sys.stderr)
        (results.print_best if options.action == "best" else results.print_summary)(dataset)
    return 0


def _visualize(options: argparse.Namespace) -> int:
    output = _output_file(options.output)
    with _one_dataset(options.local) as (root, title):
        from fib_apply.report.page import render

        output.write_bytes(render(root, title, options.gpu, options.shipped).encode())
    print(f"Wrote {output}. Open it in a browser.")
    return 0


def _export(options: argparse.Namespace) -> int:
    output = None if options.output is None else _output_file(options.output)
    with _one_dataset(options.local) as (root, title):
        from fib_apply.report import export

        exported = export.leaderboards(root, title, options.gpu)
    if faulty := exported["faulty_records"]:
        print(f"Faulty records: {faulty}. `fib-apply validate` lists them.", file=sys.stderr)
    by_suffix = "csv" if output and output.suffix.lower() == ".csv" else "json"
    text = (export.as_csv if (options.format or by_suffix) == "csv" else export.as_json)(exported)
    if output:
        output.write_bytes(text.encode())
        print(f"Wrote {len(exported['leaderboards'])} leaderboards to {output}.")
    else:
        _output.write_data(text)
    return 0


def _output_file(given: str) -> Path:
    output = Path(os.path.expanduser(given))
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"--output must name a file in a folder that exists, unlike {output}")
    return output


@contextlib.contextmanager
def _one_dataset(given: list[str] | None) -> Iterator[tuple[Path, str]]:
    """Its root and title. Several are merged, and without any it is the shipped one."""
    if not given and not _datasets.is_dataset(default := settings.dataset_path()):
        print(f"There is no dataset in {default}, so the shipped one is shown.", file=sys.stderr)
        yield settings.SHIPPED_DATASET, "shipped evidence"
        return
    roots = _datasets.existing_roots(given)
    # Not whole paths, since a report is for passing on.
    title = " + ".join(root.resolve().name for root in roots)
    if len(roots) == 1:
        yield roots[0], title
        return
    with tempfile.TemporaryDirectory() as merged:
        _copy(roots, Path(merged))
        yield Path(merged), title


def _merge(options: argparse.Namespace) -> int:
    roots = _datasets.existing_roots(options.local)
    if not options.output:
        raise UserError("--output is empty")
    output = _datasets.folder(options.output)
    for part in (root / name for root in roots for name in _datasets.FOLDERS):
        if output.resolve().is_relative_to(os.path.realpath(part)):
            raise UserError(f"--output is inside {part}, whose records it would be mixed with")
    skipped = _copy(roots, output)
    remark = f", without the {skipped} records or files listed" if skipped else ""
    print(f"Merged {len(roots)} datasets into {output}{remark}.")
    return int(bool(skipped))


def _copy(roots: list[Path], output: Path) -> int:
    """Returns how many records were left out."""
    from fib_apply.data.merging import DatasetMerge

    try:
        merge = DatasetMerge(roots, output)
    except ValueError as error:
        raise UserError(str(error)) from None
    for problem in merge.skipped:
        print(problem, file=sys.stderr)
    if merge.absent:
        print(
            f"{len(merge.absent)} blobs are absent from their own datasets, and so from the "
            f"merge. The first is {merge.absent[0].file}",
            file=sys.stderr,
        )
    return len(merge.skipped)
