"""Check and time solutions against flashinfer, on this GPU.

Measures the shipped kernels and the dataset's own solutions on its workloads, and stores the
evidence that FIB_ENABLE_APPLY=1 acts on. A dataset without workloads gets the standard ones.
This executes the dataset's code: it is no sandbox.
"""

import argparse

from fib_apply import settings
from fib_apply.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--local", metavar="PATH", action="append", help="a dataset (default: FIB_DATASET_PATH)")
    add("--definitions", metavar="NAME", nargs="+", default=[], help="only these definitions")
    add("--solutions", metavar="NAME", nargs="+", default=[], help="only these solutions")
    add("--warmup-runs", metavar="N", type=int, default=10, help="untimed calls first (10)")
    add("--iterations", metavar="N", type=int, default=50, help="eager calls timed together (50)")
    add("--num-trials", metavar="N", type=int, default=3, help="checks and timings per size (3)")
    add("--timeout", metavar="SECONDS", type=float, default=300, help="for a solution's step (300)")


def main(options: argparse.Namespace) -> int:
    from fib_apply.bench.messages import Request
    from fib_apply.report.terminal import run_and_report

    if options.warmup_runs < 0 or min(options.iterations, options.num_trials, options.timeout) <= 0:
        raise UserError("counts and --timeout must be positive; only --warmup-runs may be 0")
    for path in options.local or [None]:
        request = Request(
            settings.dataset_path(path),
            options.definitions,
            options.solutions,
            options.warmup_runs,
            options.iterations,
            options.num_trials,
            options.timeout,
        )
        if not run_and_report(request):
            raise UserError(f"nothing in {request.root} could be measured")
    return 0
