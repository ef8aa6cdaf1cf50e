"""Every command explains itself, and answers a mistake with one line and a failing status."""

import pkgutil
import re
import shlex

import pytest

from fib_apply import cli
from tests.cli.commands import output, refusal
from tests.records import marked, store

COMMANDS = [m.name for m in pkgutil.iter_modules(cli.__path__) if not m.name.startswith("_")]
ACTIONS = [f"report {action}" for action in ("summary", "best", "visualize", "merge")]
ADD = "--definition rmsnorm_h4096"
FILES = {
    "file": b"hello",
    "ok.py": b"def run(x, weight):\n    return x\n",
    "binary.py": b"\xff\xfe\x00\x81",
    "list.json": b"[1]",
    "deep.json": b"[" * 100_000,
    "torn.yaml": b"iterations: [",
}
MISTAKES = {
    "": "required: COMMAND. See `fib-apply --help`",
    "rnu": "invalid choice: 'rnu'",
    "add ok.py": "required: --definition. See `fib-apply add --help`",
    f"add absent.py {ADD}": "absent.py: No such file or directory",
    f"add binary.py {ADD}": "not UTF-8 text",
    f"add empty {ADD}": "holds no source file",
    f"add ok.py {ADD} --language rust": "invalid choice: 'rust'",
    f"add ok.py {ADD} --local file": "is not a folder",
    f"add ok.py {ADD} --name fib_apply.rmsnorm": "those of the shipped kernels",
    "ban --lift": "name a solution",
    "ban adds_2 --local good": "Did you mean adds_1",
    "ban adds_1 --local absent": "there is no such folder",
    "ban adds_1 --lift --local good": "is not banned",
    "ban adds_1 --lift --reason why": "not allowed with",
    "compile --arch gfx942 SM90": "unknown architecture 'sm90'; choose gfx942 or gfx950",
    "compile --jobs 0": "--jobs must be at least 1",
    "compile --timeout nan": "--timeout must be a positive number",
    "compile --local good --solutions snd": "has no solution of its own named snd",
    "compile --local good --definitions rmsnorm_h12": "has no solution for rmsnorm_h12",
    "demo --size 70B": "invalid choice: '70b'",
    "demo --prompt hi": "need --model",
    "demo --model empty --max-tokens 0": "must be positive",
    "doctor good": "unexpected arguments: good. See `fib-apply doctor --help`",
    "exec": "needs a command",
    "exec --gpu true": "unexpected arguments: --gpu",
    "explain --capacity 1e9": "invalid int value",
    "explain --capacity 0": "must be positive",
    "explain --gpu h100": "Measured GPUs: sm90-132cu-80gib",
    "explain rmsnorm_h409": "Did you mean rmsnorm_h4096",
    "explain --local absent": "is not a dataset",
    "explain --local file": "is not a dataset",
    "freeze --output new": "is not a dataset",
    "freeze --local good --output ''": "--output is empty",
    "freeze --local good --output file": "overwrites nothing",
    "freeze --local good --output good": "overwrites nothing",
    "freeze --local good --output loop": "overwrites nothing",
    "freeze --local good --output good/new": "--output is inside",
    "freeze --local good --output new": "has no evidence that apply can use",
    "report": "required: ACTION",
    "report visualise": "'visualize'",
    "report best": "is not a dataset",
    "report best --local 'two\nlines'": "is not a dataset",
    "report summary": "is not a dataset",
    "report export --output absent/a.csv": "a folder that exists",
    "report merge --local good": "required: --output",
    "report merge --local good --output ''": "--output is empty",
    "report merge --local good --output loop": "is not a folder",
    "report merge --local good --output good/definitions/new": "--output is inside",
    "report visualize --local empty": "is not a dataset",
    "report visualize --local good --output empty": "must name a file",
    "report visualize --local good --output absent/x.html": "a folder that exists",
    "report visualize --local good --gpu h100": "Measured GPUs: ",
    "run good": "unexpected arguments: good",
    "run --local file": "is not a folder",
    "run --fast": "unexpected arguments: --fast",
    "run --definitions": "--definitions: expected at least one",
    "run --iterations many": "--iterations: invalid int value",
    "run --iterations 0": "must be positive",
    "run --num-trials -1": "must be positive",
    "run --warmup-runs -1": "must be positive",
    "run --timeout 0": "must be positive",
    "run --timeout nan": "must be positive",
    "run --rtol nan": "--rtol is out of range",
    "run --config absent.yaml": "absent.yaml: No such file or directory",
    "run --config torn.yaml": "line 1",
    "run --local good --definitions nothing": "has no workloads for nothing",
    "show RMSNorm_h4095": "Did you mean rmsnorm_h4096",
    "show zzz": "`fib-apply show` lists them",
    "tune": "needs a command",
    "tune -- no-such-program": "there is no such program",
    "tune --model config.json -- true": "needs a command",
    "tune --seconds 0 -- true": "--seconds must be a positive number",
    "tune --seconds nan -- true": "--seconds must be a positive number",
    "tune --tp 2 -- true": "--tp needs --model",
    "tune --model config.json --seconds 1": "--seconds needs a command",
    "tune --model config.json --page-size 0": "--page-size must be a positive number",
    "tune --server vllm -- true": "--server needs --model",
    "tune --model config.json --server tgi": "invalid choice",
    "tune --model absent.json": "absent.json is missing",
    "tune -- true": "the command ended before any call",
    "tune -- false": "status 1 before any call",
    "tune --local file -- true": "is not a folder",
    "tune --model empty": "config.json is missing",
    "tune --model list.json": "holds no JSON object",
    "tune --model deep.json": "is not a model's configuration",
    "validate": "is not a dataset",
    "validate --local good/solutions": "is not a dataset",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "good", [marked(1)])
    (tmp_path / "empty").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_gets_one_line_and_changes_nothing(folder, line):
    before = set(folder.rglob("*"))
    assert MISTAKES[line] in refusal(*shlex.split(line))
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("command", [*COMMANDS, *ACTIONS])
def test_help_describes_every_argument(monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "500")
    _, description, *sections = output(*command.split(), "--help").split("\n\n")
    assert len(description.split()) > 3
    # A long name has its description on the next line.
    arguments = re.sub(r"\n {8,}", "  ", "\n".join(sections)).splitlines()
    bare = [line.strip() for line in arguments if line[:1] == " " and "  " not in line.strip()]
    assert bare in ([], ["ACTION"])
    if command in COMMANDS:
        example = sections[-1].removeprefix("example: fib-apply ").partition(">")[0]
        assert cli._parse(shlex.split(example)).parser.prog == f"fib-apply {command}"


def test_a_name_that_the_terminal_cannot_print_is_escaped(python, tmp_path):
    root = store(tmp_path / "caf\xe9").root
    printed = python("-m", "fib_apply", "validate", "--local", root, PYTHONIOENCODING="ascii")
    assert r"caf\xe9: 1 definitions" in printed.stdout
