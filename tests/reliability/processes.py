"""Real processes, forked so that none of them pays for importing torch."""

import contextlib
import multiprocessing
import os
import traceback

from tests.bench.datasets import wait_until

FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 300
NOBODY = 65534


@contextlib.contextmanager
def child(function, *arguments):
    """Gives the process, which gets SIGKILL at the end of the block."""
    process = FORK.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_child(function):
    """The result of `function`, in a process that must then end by itself."""
    ours, theirs = FORK.Pipe()

    def report():
        try:
            theirs.send((function(), None))
        except BaseException:
            theirs.send((None, traceback.format_exc()))

    with child(report) as process, ours:
        theirs.close()
        assert ours.poll(PATIENCE_SECONDS)
        result, failure = ours.recv()
        assert not failure, failure
        wait_until(lambda: process.exitcode is not None)
    assert process.exitcode == 0
    return result


def give_up_root():
    """In a child that permissions are meant to stop."""
    if os.geteuid() == 0:
        os.setuid(NOBODY)
