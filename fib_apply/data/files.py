"""A dataset's files, as bytes. Safe between threads and processes."""

import codecs
import errno
import hashlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel

from fib_apply.data import limits
from fib_apply.data.definition import Definition
from fib_apply.data.lock import locked as locked
from fib_apply.data.solution import Solution
from fib_apply.data.walking import why_broken
from fib_apply.errors import UserError

TRACE_FOLDERS = ("workloads", "traces", "evidence")  # those whose lines are `Trace` records
_UNSAFE_CHARACTERS = re.compile(r"^\.|[^A-Za-z0-9_.+=@-]")
_RECORD_START = b'{"definition":"'  # of every line that `dump` makes
_LONGEST_NAME = 200  # File systems allow 255 bytes, suffix included.


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, stripped, with their numbers from 1."""
    limits.require_size(path, limits.FILE_BYTES)
    with open(path, "rb") as file:
        for number, line in enumerate(lines_of(file), 1):
            if len(line) > limits.RECORD_BYTES:
                yield number, line  # as it is, for the parser to refuse
            # On any line, since files get concatenated.
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line


def lines_of(file: BinaryIO) -> Iterator[bytes]:
    """As iterating over `file`, but of a line past the limit only enough to show that it is."""
    while line := file.readline(limits.RECORD_BYTES + 1):
        rest = line
        while len(rest) > limits.RECORD_BYTES and not rest.endswith(b"\n"):
            rest = file.readline(limits.RECORD_BYTES + 1)
        yield line


def read_bytes(path: Path, most: int) -> bytes:
    limits.require_size(path, most)
    if path.is_file():
        return path.read_bytes()
    with open(path, "rb") as file:  # a pipe or a device, whose size shows only as it is read
        content = file.read(most + 1)
    limits.require_size(path, most, adding=len(content))
    return content


def read_document(path: Path, most: int = limits.RECORD_BYTES) -> bytes:
    return read_bytes(path, most).removeprefix(codecs.BOM_UTF8)


def read_blob(root: Path, relative: str) -> bytes:
    return read_bytes(blob_path(root, relative), limits.BLOB_BYTES)


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Append `lines`, with or without their newlines, in one write. The caller holds `locked`."""
    content = b"".join(line.removesuffix(b"\n") + b"\n" for line in lines)
    if not content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b", buffering=0) as file:
        limits.require_size(path, limits.FILE_BYTES, adding=len(content) + 1)
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            if _set_aside_torn_line(path, file):
                size = file.seek(0, os.SEEK_END)
            else:
                content = b"\n" + content
        # A full disk cuts a write short, and one torn line stops flashinfer-bench from loading.
        if file.write(content) != len(content):
            file.truncate(size)
            raise OSError(errno.ENOSPC, "no space to append", str(path))


def _set_aside_torn_line(path: Path, file: BinaryIO) -> bool:
    """A kill can end a write at any page. The stump moves to a `.torn` file, which nobody reads."""
    start = file.seek(max(file.tell() - limits.RECORD_BYTES, 0))
    whole, newline, last = file.read().rpartition(b"\n")
    if not _RECORD_START.startswith(last[: len(_RECORD_START)]):
        return False
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        write_atomic(path.with_suffix(f".{secrets.token_hex(4)}.torn"), last)
        file.truncate(start + len(whole + newline))
        return True
    return False


def write_atomic(
    path: Path, content: bytes, around: Callable[[Path], AbstractContextManager[Any]] = nullcontext
) -> None:
    """Readers see the old file or the new one, never a part.

    The rename is made inside `around`, which is given the temporary file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(content)
        with around(temporary):
            os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def safe_name(name: str) -> str:
    """`name` as one path component. A name that must change gains a hash, to stay distinct."""
    safe = _UNSAFE_CHARACTERS.sub("_", name)
    if safe == name and 0 < len(name) <= _LONGEST_NAME:
        return name
    return f"{safe[: _LONGEST_NAME - 13]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def path_inside(root: Path, relative: str | Path) -> Path:
    """`root / relative`. Raises ValueError if that leads outside `root`, by a link or otherwise."""
    path = root / relative
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise ValueError(f"{relative} leads outside the dataset")
    return path


def require_own(root: Path, places: Iterable[str | Path]) -> None:
    """For a command that is about to write there."""
    for place in places:
        try:
            path_inside(root, place)
        except ValueError as error:
            raise UserError(
                f"{root}: {error}, and nothing is written through such a link. "
                "Work on a copy: `fib-apply report merge` makes one."
            ) from None


def blob_path(root: Path, relative: str) -> Path:
    """`root / relative`, for reading. A link may lead outside `root`, but only to a blob.

    Otherwise somebody's dataset could have a merge copy any private file. Raises ValueError.
    """
    path = root / relative
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        return path_inside(root, relative)
    for part in (Path(relative), *Path(relative).parents):
        if cause := why_broken(root / part):
            raise ValueError(f"{relative} is absent: {part} is {cause}")
    try:
        return path_inside(root, relative)
    except ValueError as error:
        if os.path.isfile(path) and not _is_blob(path):
            raise ValueError(f"{error}, to a file that is not safetensors") from None
    return path


def _is_blob(path: Path) -> bool:
    """A safetensors file starts with the length of its header, which is a JSON object."""
    try:
        with open(path, "rb") as file:
            start = file.read(9)
        return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= path.stat().st_size
    except OSError:
        return False


def record_name(folder: str, op_type: str, name: str, suffix: str) -> Path:
    """`folder/op_type/name` plus `suffix` (".json"), with `op_type` and `name` made safe."""
    return Path(folder, safe_name(op_type), safe_name(name) + suffix)


def record_path(root: Path, folder: str, op_type: str, name: str, suffix: str) -> Path:
    """Where a record is written, which is never through a link that leads outside `root`."""
    return path_inside(root, record_name(folder, op_type, name, suffix))


def unused(path: Path) -> Path:
    """`path`, numbered if it is taken: a file's name says nothing of the record in it."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def definition_name(definition: Definition) -> Path:
    return record_name("definitions", definition.op_type, definition.name, ".json")


def solution_name(solution: Solution, op_type: str) -> Path:
    folder = "/".join(map(safe_name, ("solutions", solution.author, op_type)))
    return record_name(folder, solution.definition, solution.name, ".json")


def write_new(root: Path, name: Path, record: BaseModel) -> Path:
    """Never over another file. A definition or solution needs `locked`, and a name that is free."""
    path = unused(path_inside(root, name))
    write_atomic(path, dump(record, indent=2))
    return path


def dump(record: BaseModel, *, indent: int | None = None) -> bytes:
    """JSON that flashinfer-bench loads, ending in a newline. One line, unless indented."""
    if isinstance(record, Definition) and (flaws := record.flaws):
        raise ValueError(
            f"definition {record.name} is not written, because flashinfer-bench could then load "
            f"nothing of the dataset: {'; '.join(flaws)}"
        )
    unsaid = isinstance(record, Solution) and not record.spec.states_style  # and it stays so
    left_out = {"spec": {"destination_passing_style"}} if unsaid else None
    text = record.model_dump_json(indent=indent, exclude=left_out).encode() + b"\n"
    limits.require_record(text)
    return text
