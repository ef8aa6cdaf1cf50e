"""Keep a solution from serving, lift such a ban, or list the bans.

A ban is a file in the dataset's bans/. It holds in every process that starts afterwards, until it
is lifted. A running process keeps its choices, and a captured graph its kernels, so restart those.
"""

import argparse
import datetime
import json
from pathlib import Path

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.errors import UserError
from fib_apply.log import printable

EXAMPLE = "fib-apply ban fib_apply.rope --reason 'wrong tokens at long contexts'"
_RESTART = "Restart the processes that serve from it. A frozen copy has bans of its own."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("solution", metavar="SOLUTION", nargs="?", help="its whole name (default: list the bans)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--reason", metavar="TEXT", help="why, for whoever finds the ban")
    either("--lift", action="store_true", help="let it serve again")
    _datasets.add_local(parser)


def main(options: argparse.Namespace) -> int:
    if options.solution is None and (options.lift or options.reason is not None):
        raise UserError("name a solution. `fib-apply ban` alone lists those that are banned.")
    root = _datasets.folder(options.local)
    if options.local and not root.is_dir():  # a ban in a mistyped folder would reach nobody
        raise UserError(f"{root} is not a dataset: there is no such folder")
    from fib_apply.evidence.failures import Bans

    if options.solution is None:
        print(*Bans(root).by_file.values() or [f"No solution is banned in {root}."], sep="\n")
    elif options.lift:
        _lift(root, options.solution.strip())
    else:
        _ban(root, options.solution.strip(), (options.reason or "").strip())
    return 0


def _ban(root: Path, name: str, reason: str) -> None:
    from fib_apply.evidence.failures import Ban, Bans, write_ban

    if existing := [*Bans(root).on(name).values()]:
        print(f"{existing[0]}\nThat ban stays as it is. Lift it first to give another reason.")
        return
    _require_known(root, name)
    new = not root.exists()
    try:
        ban = Ban(solution=name, reason=reason, date=datetime.date.today())
        path = write_ban(root, ban)
    except ValueError as error:
        raise UserError(f"the ban was not written: {error}") from None
    except OSError as error:
        raise UserError(
            f"the ban cannot be written to {root} ({error.strerror}). Ban it in the dataset that "
            f"this is a copy of, or restart with {settings.EXCLUDE}={printable(name)}."
        ) from None
    print(f"{ban}\nWrote {path}{', in a dataset that did not exist' * new}.\n{_RESTART}")


def _lift(root: Path, name: str) -> None:
    from fib_apply.evidence.failures import Bans

    bans = Bans(root)
    if not (found := bans.on(name)):
        banned = ", ".join(printable(ban.solution) for ban in bans.by_file.values()) or "none"
        raise UserError(f"{name!r} is not banned in {root}. Banned: {banned}.")
    for path in found:
        path.unlink()
    print(f"Lifted the ban on {printable(name)} in {root}.\n{_RESTART}")


def _require_known(root: Path, name: str) -> None:
    from fib_apply import fingerprint
    from fib_apply.data.reader import read_solutions
    from fib_apply.evidence.currency import digest_of

    # Not from the catalogue alone: whoever bans a kernel may have no Triton.
    kernels = json.loads((fingerprint.FOLDER / "kernels" / "fingerprints.json").read_bytes())
    known = {*kernels, *(each.name for each in read_solutions(root))}
    if name not in known and not digest_of(name):
        hint = _datasets.suggestion(name, known) or "`fib-apply explain` names those that serve."
        raise UserError(f"{root} has no solution named {name!r}. {printable(hint)}")
