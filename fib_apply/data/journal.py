"""What a process has traced and not yet written, in shared memory, where it outlives any kill.

A journal is a private folder:

    dataset   a link to the dataset, made last and removed first
    subjects  a line for each definition
    notes     the workloads that wait, each as a line and its blob
    table     a row of counters for each workload. Its process holds a POSIX lock on it
    commit    while counts are being written, a link to their temporary file
"""

import contextlib
import fcntl
import json
import mmap
import multiprocessing
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fib_apply import settings
from fib_apply.data.caps import Caps

# Small, since a container's shared memory is 64 MiB for everybody.
MOST_NOTE_BYTES, MOST_BLOB_BYTES, MOST_ROWS = 8 << 20, 1 << 20, 1 << 17
# A row's cells. Each kind of count is a pair: calls, then replays. Subject 0 is a free row.
COUNTED, _WRITTEN, _STAGED, _SUBJECT, _UUID, _CELLS = 0, 2, 4, 6, 7, 9
_ROW_BYTES, _ROWS_AT_ONCE = 8 * _CELLS, 256
Counts = tuple[int, int]

own: set[str] = set()  # the folders of this process. To probe their locks would release them


class Subject(NamedTuple):
    """A definition whose calls are traced."""

    definition: str  # as JSON
    other_name: str  # for when its own is taken. Empty if the name is all that matters
    caps: Caps


@dataclass(slots=True)
class Note:
    """A workload, whose `inputs` lack the tensors of its blob."""

    subject: Subject
    workload: Mapping[str, Any]
    keys: list[str]
    size: int  # of those tensors
    blob: bytes | Callable[[], bytes]  # made on demand if it is too large for a journal


@dataclass(slots=True, eq=False)
class Row:
    """The counters of one workload."""

    subject: Subject
    uuid: str
    cells: memoryview
    at: int

    def __getitem__(self, kind: int) -> Counts:
        return self.cells[self.at + kind], self.cells[self.at + kind + 1]

    def __setitem__(self, kind: int, counts: Counts) -> None:
        self.cells[self.at + kind], self.cells[self.at + kind + 1] = counts

    def unwritten(self) -> Counts:
        cells, at = self.cells, self.at
        return cells[at] - cells[at + _WRITTEN], cells[at + 1] - cells[at + _WRITTEN + 1]


class Journal:
    """Without a folder, or without room in it, it works all the same but keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.cells = folder, memoryview(b"").cast("q")

    @contextlib.contextmanager
    def committing(self, added: Mapping[Row, Counts], temporary: Path) -> Iterator[None]:
        """Around the rename that stores counts. After a kill, `temporary` shows if it was done."""
        for row, (calls, replays) in added.items():
            before = row[_WRITTEN]
            row[_STAGED] = before[0] + calls, before[1] + replays
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / "commit").symlink_to(temporary.absolute())
        done = False
        try:
            yield
            done = True
        finally:
            self._end_commit([*added], done)

    def remove(self) -> None:
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / "dataset").unlink()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _end_commit(self, rows: list[Row], done: bool) -> None:
        for row in rows:
            row[_WRITTEN] = row[_STAGED] = row[_STAGED if done else _WRITTEN]
        if self.folder:
            with contextlib.suppress(OSError):
                (self.folder / "commit").unlink()


class LiveJournal(Journal):
    """This process's own, for any thread. It never touches the dataset."""

    def __init__(self, root: Path) -> None:
        super().__init__(None)
        self._lock = threading.Lock()
        self._numbers: dict[Subject, int] = {}
        self._free: list[int] = []
        self._rows = self._waiting = self._descriptor = 0
        self.complete = False  # whether it holds all that is unwritten
        for place in settings.journal_places():
            with contextlib.suppress(OSError):
                self._create(place, root)
                break

    def add(self, note: Note) -> Row:
        """`written` must follow, once the note is written or given up."""
        name = note.workload["uuid"]
        with self._lock:
            self._waiting += 1
            try:
                number = self._number(note.subject)
                if isinstance(note.blob, bytes):
                    head = [number, note.workload, note.keys, note.size, len(note.blob)]
                    self._append("notes", _line(head) + note.blob, MOST_NOTE_BYTES)
                else:
                    self.complete = False
                at = self._free_row()
            except OSError:
                self.complete = False
                return Row(note.subject, name, memoryview(bytearray(_ROW_BYTES)).cast("q"), 0)
            self.cells[at + _UUID : at + _CELLS] = memoryview(uuid.UUID(name).bytes).cast("q")
            self.cells[at + _SUBJECT] = number
            return Row(note.subject, name, self.cells, at)

    def written(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._waiting -= 1
            if self.folder and not self._waiting:
                os.truncate(self.folder / "notes", 0)

    def release(self, row: Row) -> None:
        if row.cells is self.cells:
            self.cells[row.at + _SUBJECT] = 0
            row[COUNTED] = row[_WRITTEN] = row[_STAGED] = 0, 0
            self._free.append(row.at)

    def close(self, keep: bool) -> None:
        """One that is kept is finished by another process, as if this one had been killed."""
        with self._lock:
            if self.folder:
                if not keep:
                    self.remove()
                os.close(self._descriptor)
                own.discard(str(self.folder))
                self.folder = None

    def _create(self, place: str, root: Path) -> None:
        prefix = f"{settings.JOURNAL_PREFIX}{_parent_pid()}-"
        with contextlib.ExitStack() as undo:
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=place))
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            descriptor = os.open(folder / "table", os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, descriptor)
            os.ftruncate(descriptor, MOST_ROWS * _ROW_BYTES)  # a hole, until rows are needed
            cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
            fcntl.lockf(descriptor, fcntl.LOCK_EX)  # unlike flock's, a child does not inherit it
            own.add(str(folder))
            (folder / "dataset").symlink_to(root.absolute())
            undo.pop_all()
        self.folder, self.cells, self._descriptor, self.complete = folder, cells, descriptor, True

    def _number(self, subject: Subject) -> int:
        if subject not in self._numbers:
            self._append("subjects", _line(subject), MOST_NOTE_BYTES)
            self._numbers[subject] = len(self._numbers) + 1
        return self._numbers[subject]

    def _append(self, name: str, content: bytes, most: int) -> None:
        if not self.folder:
            raise OSError("there is no journal")
        with open(os.path.join(self.folder, name), "ab", buffering=0) as file:
            size = file.tell()
            if size + len(content) > most or file.write(content) != len(content):
                file.truncate(size)
                raise OSError("the journal is full")

    def _free_row(self) -> int:
        if not self.folder:
            raise OSError("there is no journal")
        if not self._free:
            start, end = self._rows, self._rows + _ROWS_AT_ONCE
            size = _ROWS_AT_ONCE * _ROW_BYTES
            # Written first: to touch a hole in memory that is full would be SIGBUS.
            if end > MOST_ROWS or (
                os.pwrite(self._descriptor, bytes(size), start * _ROW_BYTES) != size
            ):
                raise OSError("the journal is full")
            self._rows = end
            self._free += range((end - 1) * _CELLS, start * _CELLS - 1, -_CELLS)
        return self._free.pop()


class LeftJournal(Journal):
    """That of a process which has ended. Its user holds the dataset's lock."""

    folder: Path

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with open(folder / "table", "r+b") as file:
            table = memoryview(file.read()).cast("q")  # to look at holes without filling them
            self.cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._subjects = {
            number: Subject(definition, other_name, Caps(*caps))
            for number, ((definition, other_name, caps), _) in enumerate(self._read("subjects"), 1)
        }
        self.rows = []
        for row, number in enumerate(table[_SUBJECT::_CELLS]):
            if number:
                at = row * _CELLS
                name = uuid.UUID(bytes=table[at + _UUID : at + _CELLS].tobytes())
                self.rows.append(Row(self._subjects[number], str(name), self.cells, at))
        commit = folder / "commit"
        temporary = Path(os.readlink(commit)) if commit.is_symlink() else None
        self._end_commit(self.rows, done=bool(temporary and not temporary.exists()))
        if temporary:
            temporary.unlink(missing_ok=True)

    def notes(self) -> Iterator[Note]:
        for (number, workload, keys, size, length), read in self._read("notes"):
            if len(blob := read(length)) == length:
                yield Note(self._subjects[number], workload, keys, size, blob)

    def _read(self, name: str) -> Iterator[tuple[Any, Callable[[int], bytes]]]:
        """Each whole line, and a way to read what follows it."""
        if (self.folder / name).exists():
            with open(self.folder / name, "rb") as file:
                while (line := file.readline()).endswith(b"\n"):
                    yield json.loads(line), file.read


def is_left(folder: Path) -> bool:
    """Whether the process of a journal has ended, or has closed it."""
    if str(folder) in own:
        return False
    try:
        with open(folder / "table", "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except OSError:
        return False
    return True


def _line(fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"  # not orjson: a scalar may be infinite


def _parent_pid() -> int:
    """Under a fork server, the process that asked for this one."""
    parent = multiprocessing.parent_process()
    return parent.pid if parent and parent.pid else os.getppid()
