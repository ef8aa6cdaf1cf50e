"""Check every kernel and adapter on this GPU, measure the standard shapes, and write one archive.

It is meant for a GPU or a release that fib_apply has not met. A kernel that faults or hangs costs
one check. Run it again to resume. The archive holds no paths or names, and can be attached to a bug
report. The exit status is 0 only if nothing failed and nothing is left.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from fib_apply.errors import UserError
from fib_apply.log import printable

if TYPE_CHECKING:
    from fib_apply.selftest.results import Result
    from fib_apply.selftest.running import Selftest

EXAMPLE = "fib-apply selftest --quick"
ARCHIVE, LOCK, MOST_WORKERS = "selftest.zip", "selftest.lock", 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, "fib-apply-selftest"
    add("--output", metavar="FOLDER", default=usual, help=f"for its state and archive ({usual})")
    add("--quick", action="store_true", help="fewer sizes, rough timings, and so no evidence")
    add("--only", metavar="TEXT", nargs="+", default=[], help="the tasks whose names hold this")
    add("--retry", action="store_true", help="repeat what has failed or could not be checked")
    add(
        "--workers",
        metavar="N",
        type=int,
        help=f"checks at once (one a core, {MOST_WORKERS} at most)",
    )
    add("--timeout", metavar="SECONDS", type=float, default=300, help="for a kernel's step (300)")


def main(options: argparse.Namespace) -> int:
    if not 0 < options.timeout <= 1e5:
        raise UserError("--timeout must be a positive number of seconds, up to 100000.")
    if options.workers is not None and not 0 < options.workers <= 256:
        raise UserError("--workers must be from 1 to 256.")
    if not importlib.util.find_spec("triton"):
        raise UserError("the kernels need Triton, which is not installed. See `fib-apply doctor`.")
    import filelock

    from fib_apply.selftest.running import RunOptions, Selftest

    folder = _folder(options.output)
    workers = options.workers or min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    given = RunOptions(folder, options.quick, options.only, options.retry, workers, options.timeout)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            raise UserError(f"another selftest is running in {folder}.") from None
        # A scheduler stops it with SIGTERM.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        selftest = Selftest(given, _show)
        try:
            selftest.run()
        except (KeyboardInterrupt, UserError) as error:
            if not selftest.tasks:
                raise
            print(f"fib-apply: {printable(str(error) or 'stopped')}", file=sys.stderr)
        return _conclude(selftest)


def _folder(given: str) -> Path:
    from fib_apply.selftest.running import FACTS

    if not given.strip():
        raise UserError("--output is empty.")
    folder = Path(os.path.expanduser(given)).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    others = (x for x in folder.iterdir() if x.name != LOCK and not x.match("worker*.log"))
    if not (folder / FACTS).exists() and any(others):
        raise UserError(f"{folder} is neither empty nor an earlier selftest's folder.")
    return folder


def _show(selftest: "Selftest", result: "Result") -> None:
    done = sum(bool(selftest.journal.final(each)) for each in selftest.tasks)
    status = "to be repeated alone" if result.doubtful else result.status
    line = f"{done}/{len(selftest.tasks)} {status}: {result.name} ({result.seconds:g} s)"
    sys.stderr.write(printable(line) + "\n")


def _conclude(selftest: "Selftest") -> int:
    from fib_apply.selftest import archive, verdict
    from fib_apply.selftest.results import Result
    from fib_apply.selftest.running import DATASET

    options, results = selftest.options, []
    scrub = archive.Scrubber(options.folder)
    for task in selftest.tasks:
        result = selftest.journal.latest.get(task.name) or Result(name=task.name, status="stopped")
        status = result.status if selftest.journal.final(task) else "stopped"
        results.append(result.model_copy(update={"status": status, "detail": scrub(result.detail)}))
    scope = ["quick, with rough timings"] * options.quick + ["a selection"] * bool(options.only)
    screen = verdict.verdict(selftest.facts, results, "; ".join(scope))
    dataset = None if options.quick else options.folder / DATASET
    archive.write(options.folder / ARCHIVE, screen, selftest.facts, results, dataset)
    print(screen, end="")
    if any(each.status == "stopped" for each in results):
        print("Run the same command again to resume.")
    print(f"All results, without paths or names: {printable(str(options.folder / ARCHIVE))}")
    return int(verdict.status_of(results) != "PASSED")
