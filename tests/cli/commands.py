"""Runs `fib-apply` in this process."""

import contextlib
import io
import re
from typing import NamedTuple

from fib_apply.cli import main

QUICKLY = ["--warmup-runs", "0", "--iterations", "1", "--num-trials", "1"]  # for `run`


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([*map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
    out.flush()
    return Finished(status, out.buffer.getvalue().decode(), err.getvalue())


def output(*arguments):
    """Of a command that must succeed."""
    status, out, err = run(*arguments)
    assert status == 0, out + err
    return out


def refusal(*arguments):
    """The one line of a command that must fail. The status is 2 if the parser refuses it."""
    status, out, err = run(*arguments)
    assert not out and re.fullmatch("fib-apply[a-z ]*: .*\n", err), out + err
    assert status == (2 if err.endswith("--help`.\n") else 1)
    return err


def merge(target, *roots):
    return run("report", "merge", "--output", target, *(f"--local={root}" for root in roots))
