"""The environment variables."""

import logging
import re
from pathlib import Path

import pytest

from fib_apply import settings
from fib_apply.data.patterns import warn_of_idle_patterns
from tests.conftest import CHECKOUT
from tests.data import samples

APPLY, MARGIN, LEVEL = "FIB_ENABLE_APPLY", "FIB_MIN_SPEEDUP", "FIB_LOG_LEVEL"
READERS = {
    APPLY: lambda: settings.toggle(APPLY),
    MARGIN: settings.min_speedup,
    LEVEL: settings.log_level,
}


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        (APPLY, ["1", "true", "TRUE", "Yes", "on", " 1\r"], True),
        (APPLY, ["", "0", "False", "NO", "off", " "], False),
        (MARGIN, [""], 1.02),
        (MARGIN, ["0"], 0),
        (MARGIN, ["1.5", " 1.5\r"], 1.5),
        (LEVEL, [""], None),
        (LEVEL, ["info"], logging.INFO),
        (LEVEL, [" Debug\r"], logging.DEBUG),
    ],
)
def test_a_value_ignores_case_and_spaces(monkeypatch, caplog, name, texts, value):
    for text in texts:
        monkeypatch.setenv(name, text)
        assert READERS[name]() == value and not caplog.messages, text


@pytest.mark.parametrize(
    ("name", "text", "default"),
    [(APPLY, "maybe", False), (LEVEL, "loud", None)]
    + [(MARGIN, text, 1.02) for text in ("5%", "1,05", "-1", "nan")],
)
def test_an_unclear_value_is_the_default_and_says_so_once(monkeypatch, caplog, name, text, default):
    monkeypatch.setenv(name, text)
    assert [READERS[name]() for _ in range(2)] == [default, default]
    (message,) = caplog.messages
    assert f"{name}={text!r}" in message


def test_the_default_folders_are_those_of_flashinfer_bench(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("FIB_DATASET_PATH")
    monkeypatch.setenv("FIB_CACHE_PATH", "")
    assert settings.dataset_path() == tmp_path / ".cache/flashinfer_bench/dataset"
    assert settings.cache_path() == tmp_path / ".cache/flashinfer_bench/cache"
    assert not list(tmp_path.iterdir())


def test_a_given_folder_wins_and_becomes_absolute(monkeypatch, tmp_path, dataset_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert settings.dataset_path() == dataset_path
    assert settings.dataset_path("my données") == tmp_path / "my données"
    assert settings.dataset_path(Path("~/mine")) == tmp_path / "home/mine"


def test_a_folder_from_a_file_with_crlf_is_the_same_folder(monkeypatch, dataset_path):
    monkeypatch.setenv("FIB_DATASET_PATH", f"{dataset_path}\r")
    assert settings.dataset_path() == dataset_path


def test_an_unknown_home_does_not_fail_the_import(python):
    variables = {"FIB_ENABLE_APPLY": "1", "FIB_DATASET_PATH": "~no-such-account/dataset"}
    assert python("import fib_apply; print('started')", **variables).stdout == "started\n"


def test_a_mistyped_variable_is_named_once_with_the_nearest_real_one(python):
    mistakes = {
        "FBI_ENABLE_TRACING": "FIB_ENABLE_TRACING",
        "FIB_DATASET": "FIB_DATASET_PATH",
        "FIB_ENABLE_APLY": "FIB_ENABLE_APPLY",
        "fib_verify": "FIB_VERIFY",
    }
    others = {"FIBER_COUNT": 1, "FI_LOG_LEVEL": "warn", "FIB_ENABLE_APPLY": 0}
    program = """
        import subprocess, sys, fib_apply
        subprocess.run([sys.executable, "-c", "import fib_apply"], check=True)
        """
    lines = python(program, **dict.fromkeys(mistakes, 1), **others).stderr.splitlines()
    assert [(line.split()[1], line.split()[-1][:-1]) for line in lines] == [*mistakes.items()]


def test_no_documented_variable_is_a_mistake():
    text = "".join(page.read_text() for page in (CHECKOUT / "docs").glob("*.md"))
    assert {*re.findall(r"\| `(FIB_\w+)`", text)} <= {*settings.VARIABLES}
    source = "".join(path.read_text() for path in (CHECKOUT / "fib_apply").rglob("*.py"))
    assert {*re.findall(r'"(FIB_\w+)"', source)} == {*settings.VARIABLES}


@pytest.mark.parametrize("loaded", [False, True])
def test_a_pattern_that_matches_nothing_is_named(monkeypatch, caplog, dataset_path, loaded):
    dataset = samples.dataset_in(dataset_path)
    dataset.add_solution(samples.solution())
    monkeypatch.setenv("FIB_INCLUDE", "GATH*, rmsnorm fib_apply.rope")
    monkeypatch.setenv("FIB_EXCLUDE", "fast,gqa_*,zzz*")
    warn_of_idle_patterns(dataset if loaded else dataset_path)
    first, second = caplog.messages
    assert "FIB_INCLUDE has the pattern 'rmsnorm'" in first and "mean rmsnorm_h" in first
    assert "FIB_EXCLUDE has the pattern 'zzz*'" in second
