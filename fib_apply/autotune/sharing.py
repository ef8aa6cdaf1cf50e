"""How the ranks of a job divide the measuring, through locks in their dataset.

They use no collective, since the application's own must stay in order. A lock ends with its
process, so a kill leaves none behind.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from fib_apply.autotune.due import FOLDER
from fib_apply.data import files

CLAIM_SECONDS = 0.1  # a rank that only waits for a lock holds it for an instant


class _Held(Exception):
    pass


class Claims:
    """One for each pause."""

    def __init__(self, root: Path, gpu_model: str) -> None:
        self._folder = files.path_inside(root, f"{FOLDER}/{files.safe_name(gpu_model)}")
        self._finished = self._stamps()

    @contextlib.contextmanager
    def claim(self, definition: str) -> Iterator[bool]:
        """False if another process is measuring it, or has done so since the pause began."""
        place = self._place(definition)
        with _attempt(place, CLAIM_SECONDS) as taken:
            mine = taken and self._stamps().get(place.name) == self._finished.get(place.name)
            yield mine
            if mine:
                files.write_atomic(place / "finished", os.urandom(8).hex().encode())

    def wait(self, definitions: Iterable[str] | None, meanwhile: Callable[[float], None]) -> None:
        """Until nobody measures these, or with None, any."""
        every = sorted(self._folder.glob("definitions/*"))
        for place in every if definitions is None else map(self._place, definitions):
            with files.locked(place, meanwhile):
                pass

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        with _attempt(self._folder / "ranks" / str(_rank()), CLAIM_SECONDS):
            yield

    def all_present(self, ranks: int) -> bool:
        """Then none is waiting in a collective."""
        for other in set(range(ranks)) - {_rank()}:
            with _attempt(self._folder / "ranks" / str(other), 0) as taken:
                if taken:
                    return False
        return True

    def end(self) -> None:
        """Out of time. Nobody may add evidence now, which this rank would not read."""
        files.write_atomic(self._folder / "ended", os.urandom(8).hex().encode())

    def last_end(self) -> bytes:
        return _content(self._folder / "ended")

    def _place(self, definition: str) -> Path:
        return self._folder / "definitions" / files.safe_name(definition)

    def _stamps(self) -> dict[str, bytes]:
        return {x.parent.name: _content(x) for x in self._folder.glob("definitions/*/finished")}


def _rank() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if joined else int(os.environ.get("RANK") or 0)


def _content(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return files.read_bytes(path, 64)
    return b""


@contextlib.contextmanager
def _attempt(place: Path, seconds: float) -> Iterator[bool]:
    def give_up(waited: float) -> None:
        if waited >= seconds:
            raise _Held

    try:
        with files.locked(place, give_up):
            yield True
    except _Held:
        yield False
