"""What the driver asks of a worker's process, around the selftest's tasks."""

import faulthandler
import gc
import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any


def begin(log: Path, crowded: bool, _: Callable[[Any], None]) -> None:
    """A GPU's runtime explains a fault only on the standard error, so that goes to the log."""
    with open(log, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    if crowded:  # far pages take 18 GB, which a neighbour may be about to need
        from fib_apply.bench.harness import on_edges

        on_edges.SPARE_BYTES = math.inf  # type: ignore[assignment]


def call(work: bytes, send: Callable[[Any], None]) -> Any:
    """The driver holds work pickled, so that it need not import Triton."""
    return pickle.loads(work)(send)


def plan(host: str, quick: bool, send: Callable[[Any], None]) -> Any:
    from fib_apply.selftest import planning

    return planning.plan(host, quick)


def end(_: Callable[[Any], None]) -> bool:
    """Gives memory back. Returns whether the process can go on."""
    import torch

    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
