"""Print a definition, with a starter `run`.

The output is a Python file: edit it, then give it to `fib-apply add`.
"""

import argparse

from fib_apply import settings
from fib_apply.cli import _datasets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a definition")
    _datasets.add_local(parser, repeatable=False)


def main(options: argparse.Namespace) -> int:
    from fib_apply.report.starter import starter

    print(starter(_datasets.find_definition(settings.dataset_path(options.local), options.name)))
    return 0
