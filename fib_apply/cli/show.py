"""Print a definition, with a starter `run`.

The output is a Python file: edit it, then give it to `fib-apply add`.
"""

import argparse
import sys

from fib_apply import settings
from fib_apply.cli import _datasets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a definition")
    _datasets.add_local(parser, repeatable=False)


def main(options: argparse.Namespace) -> int:
    from fib_apply.report.starter import starter

    definition = _datasets.find_definition(settings.dataset_path(options.local), options.name)
    sys.stdout.buffer.write(f"{starter(definition)}\n".encode())  # Python is UTF-8 in any locale
    return 0
