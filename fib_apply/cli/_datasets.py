"""Finding the dataset or the definition that a command is given."""

import argparse
import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fib_apply import settings
from fib_apply.errors import UserError

if TYPE_CHECKING:
    from fib_apply.data import Definition

_LISTS = "`fib-apply show` lists them, and `fib-apply validate` the unreadable ones."
FOLDERS = ("definitions", "solutions", "workloads", "traces", "evidence", "bans")


def add_local(parser: argparse.ArgumentParser, repeatable: bool = False) -> None:
    parser.add_argument(
        "--local",
        metavar="PATH",
        action="append" if repeatable else "store",
        help=f"a dataset{'; may be repeated' * repeatable} (default: FIB_DATASET_PATH)",
    )


def add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        metavar="MODEL",
        type=lambda text: text.strip().lower(),
        help="answer for the machine that last measured on this model, such as sm90-132cu-80gib",
    )


def folder(given: str | None) -> Path:
    """A dataset's root, which need not exist yet."""
    root = settings.dataset_path(given)
    if os.path.lexists(root) and not root.is_dir():
        raise UserError(f"{root} is not a folder, as a dataset must be")
    _recover(root)
    return root


def is_dataset(root: Path) -> bool:
    return any((root / folder).is_dir() or (root / folder).is_symlink() for folder in FOLDERS)


def existing_root(given: str | None) -> Path:
    root = settings.dataset_path(given)
    _recover(root)
    if not is_dataset(root):
        raise UserError(f"{root} is not a dataset: it has none of {'/, '.join(FOLDERS)}/")
    return root


def existing_roots(paths: list[str] | None) -> list[Path]:
    return [existing_root(path) for path in paths or [""]]


def _recover(root: Path) -> None:
    """Add what killed processes traced, which may be all that there is of a dataset."""
    if settings.journals():
        from fib_apply.data.trace_set import recover

        recover(root)


def definitions(root: Path) -> "dict[str, Definition]":
    """The dataset's, and the shipped ones."""
    from fib_apply.data import read_definitions

    return read_definitions(settings.SHIPPED_DATASET) | read_definitions(root)


def find_definition(root: Path, name: str) -> "Definition":
    known = definitions(root)
    if name not in known:
        hint = suggestion(name, known) or _LISTS
        raise UserError(f"{root} has no definition named {name!r}. {hint}")
    return known[name]


def suggestion(name: str, known: Iterable[str]) -> str:
    close = " or ".join(difflib.get_close_matches(name.lower(), known))
    return close and f"Did you mean {close}?"
