"""`fib-apply ban`."""

import datetime
import json
import shutil

import pytest

import fib_apply
from fib_apply.cli import main
from fib_apply.evidence.table import Table
from tests.evidence.measured import GPU, KERNEL, eager
from tests.records import SCALE, marked, measured, ones, store
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


@pytest.fixture
def command(capsys):
    def run(*arguments):
        assert main([*map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def two_winners(dataset):
    dataset.measure("best", 2, device=3, host=3)
    dataset.measure("second", 2)
    return dataset


def test_the_next_best_serves_until_the_ban_is_lifted(command, two_winners, caplog):
    said = f"best is banned since {datetime.date.today()}: wrong tokens"
    assert "Restart" in command("ban", "best", "--reason", "wrong tokens")
    assert eager(two_winners, 2) == ["second"] and said in caplog.text
    assert command("ban") == f"{said}\n" and said in command("explain")
    assert "not best: is banned" in command("explain", "any")
    assert json.loads(command("doctor", "--json"))["bans"][0]["reason"] == "wrong tokens"
    assert said in command("ban", "best", "--reason", "another")
    command("ban", "--lift", "best")
    assert eager(two_winners, 2) == ["best"] and command("ban").startswith("No solution is banned")


def test_it_outlasts_new_code_and_new_evidence(command, two_winners):
    command("ban", "best")
    two_winners.add(marked(1).model_copy(update={"name": "best"}))
    two_winners.measure("best", 2, device=9, host=9, sweep="2027")
    assert eager(two_winners, 2) == ["second"]


def test_a_shipped_kernel_is_neither_chosen_nor_built(command, dataset, shipped):
    shipped.measure(KERNEL, 2)
    assert "a dataset that did not exist" in command("ban", KERNEL)
    table = Table(dataset.root, 1.02)
    shutil.copytree(shipped.root / "evidence", dataset.root / "evidence")
    ((op, form),) = table.foreseen(GPU, lambda _: True)
    assert eager(dataset, 2) == [None] and not table.winners(GPU, op, form)


def test_a_call_by_name_obeys_it_without_a_fallback_too(command, dataset_path):
    store(dataset_path, [marked(1), marked(2)], [measured(marked(1), 2, 9), measured(marked(2), 2)])
    command("ban", "adds_1")
    with fib_apply.enable_apply():
        assert fib_apply.apply(SCALE.name, (ones(2), 0.0))[0, 0] == 2


@pytest.mark.parametrize("content", ['\ufeff{\r\n"solution": "best"}\r\n\r\n', "{", ""])
def test_an_edited_or_damaged_file_still_bans(command, two_winners, content):
    command("ban", "best")
    (two_winners.root / "bans" / "best.json").write_bytes(content.encode())
    assert eager(two_winners, 2) == ["second"]
    assert ("cannot be read" in command("ban")) == ("best" not in content)
    command("ban", "--lift", "best")
    assert eager(two_winners, 2) == ["best"]


def test_odd_names_and_reasons_stay_text_and_inside_the_dataset(command, dataset):
    dataset.measure("odd", 2)
    for path in (dataset.file, dataset.root / "solutions" / "odd.json"):
        path.write_text(path.read_text().replace('"odd"', '"../café"'))
    printed = command("ban", "../café", "--reason", "\x1b[2J\nsee [red]") + command("ban")
    assert "\x1b" not in printed and r"\x1b[2J\nsee [red]" in printed
    assert eager(dataset, 2) == [None] and len([*(dataset.root / "bans").iterdir()]) == 1


def test_a_dataset_that_cannot_be_written_gets_the_way_out(two_winners, capsys):
    (two_winners.root / "bans").touch()  # which stops even root
    assert main(["ban", "best"]) == 1
    assert "restart with FIB_EXCLUDE=best" in capsys.readouterr().err


def test_a_merge_keeps_it(command, dataset_path, tmp_path):
    store(dataset_path, [marked(1)])
    command("ban", "adds_1", "--reason", "hangs")
    command("report", "merge", "--local", dataset_path, "--output", tmp_path / "merged")
    assert "hangs" in command("ban", "--local", tmp_path / "merged")
