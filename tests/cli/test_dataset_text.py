"""A dataset's text stays text, in a terminal and in a starter."""

import pytest

from fib_apply.cli import main
from fib_apply.log import warn_once
from fib_apply.report.terminal import plain_console
from tests.cli.commands import output, refusal, run
from tests.records import SCALE, measured, solution, store

CONTROLS = "\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\r\u202e"
ODD = SCALE.model_copy(update={"name": f"s{CONTROLS}", "description": CONTROLS})


@pytest.mark.parametrize(
    "command",
    [["show"], ["show", ODD.name], ["validate"], ["report", "summary"], ["report", "best"]],
    ids=["list", "show", "validate", "summary", "best"],
)
def test_no_command_passes_on_a_control_character(dataset_path, command):
    odd = solution(f"k{CONTROLS}", "def run(): ...", ODD)
    store(dataset_path, [odd], [measured(odd, 2, definition=ODD)], ODD)
    (dataset_path / "traces" / f"{CONTROLS}.jsonl").write_text("{torn")
    printed = "".join(run(*command)[1:])
    assert r"\x1b]0;" in printed and set(printed).isdisjoint("\x1b\x07\x9b\r\u202e")


def test_nor_does_an_error_or_a_warning(dataset_path, caplog):
    store(dataset_path, definition=SCALE.model_copy(update={"name": "scale_w4\x1b"}))
    assert r"Did you mean scale_w4\x1b" in refusal("show", "scale_w4")
    warn_once(f"100% {CONTROLS}")
    assert caplog.messages == [f"fib_apply: 100% {SHOWN}"]


def test_a_terminal_keeps_our_own_styles(dataset_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    store(dataset_path)
    assert main(["report", "summary"]) == 0
    plain_console().print(CONTROLS)
    printed = capsys.readouterr().out
    assert "\x1b[1m" in printed and printed.endswith(f"{SHOWN}\n")


@pytest.mark.parametrize(
    "change",
    [
        {"description": "Speculative decoding: verify"},
        {"description": "For encoding=latin-1 text"},
        {"name": "decoding:verify"},
        {"description": "null \0 and\x0cfeed\rexit()"},
    ],
    ids=["description", "a real encoding", "name", "controls"],
)
def test_a_starter_is_python_with_the_references_meaning(dataset_path, tmp_path, change):
    reference = 'MARK = r"é\x1b"  # \x07\r\n' + SCALE.reference
    definition = SCALE.model_copy(update={**change, "reference": reference})
    store(dataset_path, definition=definition)
    text, scope = output("show", definition.name).encode(), {}
    exec(text, scope)
    assert (scope["MARK"], scope["run"](2, 3)) == ("é\x1b", 6) and b"\x1b" not in text
    (tmp_path / "k.py").write_bytes(text)
    output("add", tmp_path / "k.py", "--definition", definition.name)
