"""What a file of workloads holds, as other processes add to it."""

import codecs
import contextlib
import os
from collections.abc import Set
from pathlib import Path

import orjson

from fib_apply.data import files, limits


class WorkloadFile:
    """Its user holds the dataset's lock."""

    blob_bytes: int  # as of the last `uuids`
    _offset: int  # the end of the last whole line that was read
    _last_line: bytes

    def __init__(self, root: Path, path: Path) -> None:
        self.path, self._root = path, root
        self._forget()

    def uuids(self) -> Set[str]:
        """Reads only what is new in the file."""
        try:
            limits.require_size(self.path, limits.FILE_BYTES)
            with open(self.path, "rb") as file:
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # it has been replaced
                    self._forget()
                    file.seek(0)
                for line in files.lines_of(file):
                    self._enter(line)
                    if line.endswith(b"\n") and len(line) <= limits.RECORD_BYTES:
                        self._offset, self._last_line = file.tell(), line
        except FileNotFoundError:
            self._forget()
        return self._uuids

    def _forget(self) -> None:
        self._offset = self.blob_bytes = 0
        self._last_line = b""
        self._uuids: set[str] = set()

    def _enter(self, line: bytes) -> None:
        # A torn line may show a uuid, but its workload has yet to be written.
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OSError):
            workload = orjson.loads(line.removeprefix(codecs.BOM_UTF8))["workload"]
            if workload["uuid"] not in self._uuids:
                self._uuids.add(workload["uuid"])
                for blob in {spec.get("path") for spec in workload["inputs"].values()} - {None}:
                    self.blob_bytes += os.path.getsize(files.blob_path(self._root, blob))
