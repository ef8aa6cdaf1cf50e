"""Build Triton kernels for AMD Instinct, with no GPU, and report what they use.

Builds each shipped kernel's default configuration and a fixed sample that holds every option value.
Fails on LDS overflow, spills, attention or matrix products without MFMA, narrow loads of aligned
rows, and loops over lanes. With --local, --definitions or --solutions, it builds a dataset's own
solutions instead. That executes their code: it is no sandbox.
"""

import argparse
import importlib.util
import json
from pathlib import Path

from fib_apply.cli import _datasets
from fib_apply.errors import UserError

EXAMPLE = "fib-apply compile --arch gfx942 --solutions rmsnorm_h4096_kernel"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", nargs="+", type=str.lower, help="gfx942, gfx950 or both (the default)")
    add("--all", action="store_true", help="build every configuration, or for every workload")
    add("--jobs", type=int, default=16, help="the most compilers to run at once (default: 16)")
    add("--json", metavar="FILE", type=Path, help="also write the figures of every build there")
    _datasets.add_local(parser)
    add("--definitions", metavar="NAME", nargs="+", help="the dataset's solutions of these")
    add("--solutions", metavar="NAME", nargs="+", help="these solutions of the dataset")
    add("--timeout", metavar="SECONDS", type=float, default=300, help="for a solution's step (300)")


def main(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("triton") is None:
        raise UserError("compile needs Triton. Without a GPU, install the `cpu` extra.")
    if options.jobs < 1:
        raise UserError("--jobs must be at least 1")
    if not 0 < options.timeout <= 1e6:
        raise UserError("--timeout must be a positive number, up to a million")

    from fib_apply.kernels.aot.amd_report import ARCHITECTURES
    from fib_apply.report.binaries import BuildReport

    architectures = list(dict.fromkeys(options.arch or ARCHITECTURES))
    for arch in architectures:
        if arch not in ARCHITECTURES:
            raise UserError(f"unknown architecture {arch!r}; choose {' or '.join(ARCHITECTURES)}")
    report = BuildReport(architectures, options.all, options.jobs)
    if options.local is not None or options.definitions or options.solutions:
        root = _datasets.existing_root(options.local)
        report.on_dataset(root, options.definitions or (), options.solutions or (), options.timeout)
    else:
        report.on_shipped_kernels()
    if options.json:
        options.json.write_text(json.dumps(report.facts, indent=1) + "\n", encoding="utf-8")
    return int(report.failed)
