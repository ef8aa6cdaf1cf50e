"""How large a dataset's parts may be. Past a limit, a part is refused before it fills memory."""

import errno
import math
import os

from fib_apply.data.definition import Definition
from fib_apply.data.workload import Workload

RECORD_BYTES = 16 << 20  # a .json file, or a line of a .jsonl. The public corpus's largest: 18 kB
FILE_BYTES = 1 << 30  # a .jsonl file, or call counts. 100,000 traces take 106 MB
BLOB_BYTES = 16 << 30
NESTING = 200  # pydantic's own limit
TENSOR_ELEMENTS = 1 << 38  # in 16 bits, twice the memory of the largest GPU
MADE_UP_TOKENS = 1 << 24  # in a workload that gives lengths in place of a page table


class TooLarge(OSError):
    """Unlike a full disk, it does not pass."""


def require_size(path: str | os.PathLike[str], most: int, adding: int = 0) -> None:
    """Raises OSError, so that it is handled like any other file that cannot be read."""
    if os.path.getsize(path) + adding > most:
        raise TooLarge(errno.EFBIG, f"the limit for such a file is {most >> 20} MiB", str(path))


def require_record(text: bytes) -> None:
    if len(text) > RECORD_BYTES:
        raise ValueError(f"the limit for a record is {RECORD_BYTES >> 20} MiB")


def why_too_large(definition: Definition, workload: Workload) -> str | None:
    sizes = {**workload.axes, **definition.const_axes}
    for name, shape, _ in definition.tensor_types:
        if math.prod(sizes.get(axis) or 1 for axis in shape or ()) > TENSOR_ELEMENTS:
            return f"{name} is past the limit of {TENSOR_ELEMENTS:,} elements"
    for field in ("lengths", "queries"):
        try:
            runs = (workload.fib_apply or {}).get(field, ())
            tokens = sum(max(int(length), 1) * max(int(count), 0) for length, count in runs)
        except (TypeError, ValueError, OverflowError):
            continue  # malformed, which whoever uses it reports
        if tokens > MADE_UP_TOKENS:
            return f"its {field} are past the limit of {MADE_UP_TOKENS:,} tokens"
    return None
