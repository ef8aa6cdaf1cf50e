"""What the benchmarks of whole decode steps share."""

import contextlib
import os
import tempfile
from pathlib import Path

import torch

import fib_apply
from fib_apply import cpu_backend, hardware, settings
from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.harness import timing
from fib_apply.demo import weights
from fib_apply.evidence.records import installed_versions
from fib_apply.report.terminal import run_and_report

ON_GPU = torch.cuda.is_available()
# No evidence is shipped for Qwen's sizes.
SHAPES = {**weights.SHAPES, "qwen-1.5b": weights.ModelShape(28, 1536, 8960, 12, 2, 128, 151936)}


def start() -> None:
    """Sampling is substituted too, unless FIB_APPLY_SAMPLING=0 says otherwise."""
    os.environ.setdefault(settings.SAMPLING, "1")
    if not ON_GPU:
        cpu_backend.install()
    import flashinfer  # noqa: F401

    torch.set_grad_enabled(False)
    timing.use_side_stream()
    print(hardware.identify(hardware.default_index()).name, installed_versions())


def model_of(name: str) -> weights.LlamaModel:
    torch.manual_seed(0)
    return weights.random_model(SHAPES[name], hardware.torch_device(hardware.default_index()))


@contextlib.contextmanager
def dataset(kept: Path | None):
    with tempfile.TemporaryDirectory() as scratch:
        yield kept or Path(scratch)


def tune(root: Path, application) -> None:
    """Traces `application`, and measures whatever has no current evidence in `root`."""
    with fib_apply.enable_tracing(root):
        application()
    torch.cuda.empty_cache()  # the worker needs the room
    run_and_report(root, BenchmarkConfig(num_trials=3 if ON_GPU else 1), resume=True)


def print_table(headings, rows) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")


def hits_and_calls(counts) -> tuple[int, int]:
    return counts["hits"], counts["hits"] + counts["misses"] + sum(counts["declined"].values())
