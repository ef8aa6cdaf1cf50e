"""Copy the part of a dataset that serves into a new folder, to be mounted read-only.

It holds the solutions that apply chooses somewhere with their evidence, the evidence on the shipped
kernels, the bans and the failed live checks. On a GPU, it also builds their binaries for this
GPU model and Triton, so that a server compiles nothing. That executes the dataset's code.
"""

import argparse
import contextlib
import functools
import shlex
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.errors import UserError
from fib_apply.log import printable
from fib_apply.report.text import versions_in_words

if TYPE_CHECKING:
    from fib_apply.evidence.freezing import Frozen

EXAMPLE = "fib-apply freeze --output frozen"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FOLDER", required=True, help="a new or empty folder")
    parser.add_argument(
        "--binaries",
        action=argparse.BooleanOptionalAction,
        help="build the winners and include them (default: if there is a GPU)",
    )
    _datasets.add_local(parser)


def main(options: argparse.Namespace) -> int:
    root = _datasets.existing_root(options.local)
    output = _output(options.output, root)
    from fib_apply.data.patterns import warn_of_idle_patterns
    from fib_apply.evidence.freezing import Frozen

    warn_of_idle_patterns(root)
    frozen = Frozen(root)
    for problem in frozen.problems:
        print(f"fib-apply: left out {printable(str(problem))}", file=sys.stderr)
    if not (frozen.lines or frozen.bans or frozen.failures):
        raise UserError(f"{root} has no evidence that apply can use. `fib-apply explain` says why.")
    frozen.write(output)
    _describe(frozen, output)
    import torch

    wanted = torch.cuda.is_available() if options.binaries is None else options.binaries
    if wanted:
        _add_binaries(root, output)
    else:
        print("Binaries are built at start-up. To include them, freeze on the GPU that serves.")
    print("To serve from it, set:")
    print(f"{settings.APPLY}=1 {settings.DATASET_PATH}={shlex.quote(str(output))}")
    return 0


def _add_binaries(root: Path, output: Path) -> None:
    from fib_apply.bench.scheduling.messages import Death
    from fib_apply.bench.scheduling.workers import LocalWorker, Lost

    print("Building the binaries.", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = {name: f"{scratch}/{name}" for name in ("TRITON_CACHE_DIR", settings.CACHE_PATH)}
        worker = LocalWorker(**caches, TRITON_STORE_BINARY_ONLY="1", WORLD_SIZE="1")
        with contextlib.closing(worker):
            try:
                worker.start()
                worker.send(functools.partial(_prebuild, root, output, Path(scratch)))
                answer = worker.receive(None)
            except Lost as error:
                answer = Death(str(error))
    if isinstance(answer, Death):
        raise UserError(f"{output} can serve, but has no binaries: {answer.cause}")
    archive, count, notes = answer
    for note in notes:
        print(f"fib-apply: {printable(note)}", file=sys.stderr)
    if archive:
        print(f"Built {count} binaries: {archive} ({archive.stat().st_size / 1e6:.1f} MB)")
    else:
        print("No binaries were built: nothing wins with this machine's GPU and versions.")


def _prebuild(source: Path, frozen: Path, scratch: Path, _: object) -> object:
    """In the worker, which alone imports Triton, and with its own caches."""
    from fib_apply.bench.prebuilding import prebuild

    return prebuild(source, frozen, scratch)


def _output(given: str, root: Path) -> Path:
    if not given.strip():
        raise UserError("--output is empty.")
    output = settings.dataset_path(given)
    if (output.is_symlink() or output.exists()) and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} is not a new or empty folder, and freeze overwrites nothing.")
    if output.resolve().is_relative_to(root.resolve()):
        raise UserError(f"--output is inside the dataset {root}.")
    return output


def _describe(frozen: "Frozen", output: Path) -> None:
    from fib_apply.evidence.currency import version_key

    print(
        f"Wrote {output}: {len(frozen.lines)} traces, {len(frozen.solutions)} solutions, "
        f"{len(frozen.bans)} bans and {len(frozen.failures)} failed checks."
    )
    machines = defaultdict(set)
    for _, _, (_, evidence, trace) in frozen.lines:
        libs = version_key(trace["evaluation"]["environment"]["libs"])
        machines[f"{evidence.gpu} with {versions_in_words(libs)}"].add(trace["definition"])
    for machine, names in sorted(machines.items()):
        print(f"  {len(names)} definitions for {printable(machine)}")
    for reason, count in (+frozen.left_out).items():
        print(f"Left out {count} traces {reason}.")
