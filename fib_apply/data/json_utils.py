"""Records in single files. Unlike a dataset's reader, these raise on a bad record."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from fib_apply.data.dialects import RecordT, parse
from fib_apply.data.files import append_lines, dump, read_document, read_lines, write_atomic


def load_json_file(model_cls: type[RecordT], path: str | Path) -> RecordT:
    return parse(model_cls, read_document(Path(path)))


def load_jsonl_file(model_cls: type[RecordT], path: str | Path) -> list[RecordT]:
    return [parse(model_cls, line) for _, line in read_lines(Path(path))]


def save_json_file(object: BaseModel, path: str | Path) -> None:
    write_atomic(Path(path), dump(object, indent=2))


def save_jsonl_file(objects: Iterable[BaseModel], path: str | Path) -> None:
    write_atomic(Path(path), b"".join(map(dump, objects)))


def append_jsonl_file(objects: Iterable[BaseModel], path: str | Path) -> None:
    append_lines(Path(path), map(dump, objects))
