"""Trace a program, measure kernels on its calls, and say what they would save.

COMMAND runs as under `fib-apply exec` until it ends, Ctrl-C or --seconds. With --model, the calls
are derived from a Hugging Face config.json or a GGUF file instead. The evidence is added to the
dataset, and the last line is the command that uses it.
"""

import argparse
import contextlib
import math
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from fib_apply import settings
from fib_apply.cli import _datasets
from fib_apply.cli import exec as exec_command
from fib_apply.errors import UserError
from fib_apply.tuning.servers import SERVERS

if TYPE_CHECKING:
    from fib_apply.bench.scheduling.workers import Worker

EXAMPLE = "fib-apply tune --seconds 300 -- python app.py"
# These change what apply chooses, so the estimate holds only with them.
_CHOICES = (
    settings.MIN_SPEEDUP,
    settings.SAMPLING,
    settings.PATCH_TORCH,
    settings.INCLUDE,
    settings.EXCLUDE,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    exec_command.add_arguments(parser)
    parser.usage = (
        "%(prog)s [-h] [--local PATH] [--cpu] [--seconds N] -- COMMAND [ARGUMENT ...]\n"
        "       %(prog)s [-h] [--local PATH] [--cpu] --model CONFIG [--server NAME]\n"
        "                      [--tp N] [--page-size N]"
    )
    add = parser.add_argument
    _datasets.add_local(parser)
    add("--seconds", metavar="N", type=float, help="stop COMMAND after this long")
    add("--model", metavar="CONFIG", help="a config.json, its folder, or a GGUF file")
    add("--server", metavar="NAME", choices=SERVERS, help=f"call as one of: {', '.join(SERVERS)}")
    add("--tp", metavar="N", type=int, help="the model's tensor-parallel ranks (1)")
    add("--page-size", metavar="N", type=int, help="tokens in a KV page (the server's own)")


def main(options: argparse.Namespace) -> int:
    command = exec_command.command_of(options)
    _check(options, command)
    traced_command = command or _model_command(options)

    from fib_apply.data import files
    from fib_apply.tuning.traced_run import trace

    root = _datasets.folder(options.local)
    files.require_own(root, ["definitions", "workloads", "counts", "evidence"])
    launcher = ["exec", *["--cpu"] * options.cpu, "--"]
    # Measuring gets ready while the command runs, and holds no GPU memory until that has ended.
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as helper:
        workers = helper.submit(_ready_workers, stack, options.cpu)
        run = trace(root, [*launcher, *traced_command], options.seconds, bool(command))
        ready = workers.result()
        from fib_apply.tuning import measuring, saving

        savings, steps = measuring.measure(root, run, ready)
    saving.show(savings, steps, bool(command), _switch(root, launcher + (command or ["COMMAND"])))
    return 0


def _ready_workers(stack: contextlib.ExitStack, cpu: bool) -> "list[Worker]":
    from fib_apply.tuning import measuring

    return [] if cpu else stack.enter_context(measuring.ready_workers())


def _check(options: argparse.Namespace, command: list[str]) -> None:
    if bool(command) == (options.model is not None):
        raise UserError("tune needs a command, as in `fib-apply tune -- python app.py`, or --model")
    for name, fits in (("seconds", command), ("tp", not command), ("page_size", not command)):
        flag, value = f"--{name.replace('_', '-')}", getattr(options, name)
        if value is not None and not fits:
            raise UserError(f"{flag} needs {'--model' if command else 'a command'}")
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{flag} must be a positive number")
    if command and options.server:
        raise UserError("--server needs --model")
    if command and not shutil.which(command[0]):
        raise UserError(f"cannot run {command[0]}: there is no such program")


def _model_command(options: argparse.Namespace) -> list[str]:
    from fib_apply.tuning.model import read_model

    model = read_model(options.model, options.tp or 1).model_dump_json()
    choices = [options.server or "flashinfer", str(options.page_size or 0)]
    return [sys.executable, "-m", "fib_apply.tuning.model_calls", model, *choices]


def _switch(root: Path, arguments: list[str]) -> str:
    variables = {settings.APPLY: "1", settings.DATASET_PATH: str(root)}
    variables |= {name: os.environ[name] for name in _CHOICES if os.environ.get(name)}
    assignments = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return " ".join([*assignments, "fib-apply", shlex.join(arguments)])
