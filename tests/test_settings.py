"""The environment variables."""

from pathlib import Path

import pytest

from fib_apply import settings


@pytest.mark.parametrize(
    ("text", "on"),
    [(text, True) for text in ("1", "true", "TRUE", "Yes", "on", " 1\r")]
    + [(text, False) for text in ("", "0", "False", "NO", "off", " ")],
)
def test_a_toggle_ignores_case_and_spaces(monkeypatch, caplog, text, on):
    monkeypatch.setenv("FIB_ENABLE_APPLY", text)
    assert settings.toggle("FIB_ENABLE_APPLY") is on
    assert not caplog.messages


def test_an_unclear_toggle_is_off_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setenv("FIB_ENABLE_APPLY", "maybe")
    assert [settings.toggle("FIB_ENABLE_APPLY") for _ in range(2)] == [False, False]
    (message,) = caplog.messages
    assert "FIB_ENABLE_APPLY='maybe'" in message


@pytest.mark.parametrize(("text", "margin"), [("", 1.02), ("0", 0), ("1.5", 1.5), (" 2\r", 2)])
def test_the_margin(monkeypatch, caplog, text, margin):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", text)
    assert settings.min_speedup() == margin
    assert not caplog.messages


@pytest.mark.parametrize("text", ["5%", "1,05", "-1", "nan"])
def test_an_unclear_margin_is_the_default_and_never_zero(monkeypatch, caplog, text):
    monkeypatch.setenv("FIB_MIN_SPEEDUP", text)
    assert settings.min_speedup() == 1.02
    (message,) = caplog.messages
    assert f"FIB_MIN_SPEEDUP={text!r}" in message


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
