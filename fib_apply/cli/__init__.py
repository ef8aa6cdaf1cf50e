"""The `fib-apply` command. Each public module of this package is one subcommand.

A subcommand's docstring is its help. It has `add_arguments(parser)` and `main(options) -> int`,
and imports anything heavy inside `main`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from fib_apply import usage
from fib_apply.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fib-apply",
        description="Trace a flashinfer application, measure faster kernels, apply the winners.",
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            text = module.__doc__ or ""
            command = commands.add_parser(found.name, help=text.split("\n")[0], description=text)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    usage.ignore()
    options = parser.parse_args(arguments)
    try:
        return int(options.main(options))
    except BrokenPipeError:  # as after `| head`. The flush at exit would complain too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"fib-apply: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
