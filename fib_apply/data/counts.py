"""The files that say how often each workload was called."""

from collections import Counter
from pathlib import Path

import pydantic

from fib_apply.data import files, limits
from fib_apply.data.definition import Definition
from fib_apply.log import warn_once

Counts = dict[tuple[str, str], Counter[str]]  # `calls` and `replays`, by definition and uuid
_COUNTS = pydantic.TypeAdapter(dict[str, dict[str, int]])


def counts_path(root: Path, definition: Definition) -> Path:
    return root / files.record_name("counts", definition.op_type, definition.name, ".json")


def parse_counts(path: Path) -> dict[str, dict[str, int]]:
    """By workload uuid: its `calls`, and the `replays` of graphs that hold it."""
    if not path.exists():
        return {}
    return _COUNTS.validate_json(files.read_document(path, limits.FILE_BYTES))


def read_counts(path: Path) -> dict[str, dict[str, int]]:
    try:
        return parse_counts(path)
    except pydantic.ValidationError:  # counts only weigh workloads, which must stay usable
        warn_once(f"{path} is damaged, so its call counts start again from zero.")
        return {}
