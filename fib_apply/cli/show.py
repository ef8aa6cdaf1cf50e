"""Print a definition, with a starter `run`, or list the definitions.

The output is a Python file: edit it, then give it to `fib-apply add`.
"""

import argparse
import sys

from fib_apply.cli import _datasets

EXAMPLE = "fib-apply show rmsnorm_h4096 > kernel.py"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a definition (default: list them)")
    _datasets.add_local(parser)


def main(options: argparse.Namespace) -> int:
    from fib_apply.report.starter import starter

    root = _datasets.folder(options.local)
    if options.name is None:
        print(*sorted(_datasets.definitions(root)), sep="\n")
        return 0
    definition = _datasets.find_definition(root, options.name)
    sys.stdout.buffer.write(f"{starter(definition)}\n".encode())  # Python is UTF-8 in any locale
    return 0
