"""How a traced command is ended."""

import os
import signal
import sys

import pytest

from fib_apply.tuning import command
from tests.bench.datasets import running

# Sends its parent the signal that it is given, and notes those that it gets without obeying them.
STUBBORN = """
import os, signal, sys, time
def note(text):
    with open(sys.argv[1], "a") as file:
        print(text, file=file)
for each in (signal.SIGINT, signal.SIGTERM):
    signal.signal(each, lambda number, _: note(signal.Signals(number).name))
note(os.getpid())
time.sleep(0.2)
os.kill(os.getppid(), int(sys.argv[2]))
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(command, "LINGER_SECONDS", 0.1)
    monkeypatch.setattr(command, "ESCALATION", [(each, 0.7) for each, _ in command.ESCALATION])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def stubborn(notes, number):
    return [sys.executable, "-c", STUBBORN, str(notes), str(int(number))]


def test_ctrl_c_asks_and_then_insists(tmp_path):
    assert command.run(stubborn(tmp_path / "notes", signal.SIGINT), os.environ, None) is None
    pid, *notes = (tmp_path / "notes").read_text().split()
    assert notes == ["SIGINT", "SIGTERM"] and not running(pid)


def test_being_terminated_leaves_no_command_behind(tmp_path):
    with pytest.raises(SystemExit, match="143"):
        command.run(stubborn(tmp_path / "notes", signal.SIGTERM), os.environ, None)
    assert not running((tmp_path / "notes").read_text().split()[0])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_time_limit_stops_it():
    assert command.run(["sleep", "600"], os.environ, 0.1) is None


def test_a_server_that_a_script_left_running_is_ended(tmp_path):
    script = ["sh", "-c", 'sleep 600 & echo $! > "$0"; exit 3', str(tmp_path / "pid")]
    assert command.run(script, os.environ, None) == 3
    assert not running((tmp_path / "pid").read_text().strip())
