"""`fib-apply report export`."""

import csv
import io
import json
import shutil
from statistics import geometric_mean

import pytest

from fib_apply.report.survey import Survey
from tests.cli.commands import output
from tests.records import marked, solution, store
from tests.report.made_up import H100, foreign, timed
from tests.tracing.written import lines_of

pytestmark = pytest.mark.usefixtures("shipped")
NORM = "rmsnorm_h4096"


def export(*options):
    return output("report", "export", *options)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_both_formats_hold_the_ranks_and_where_they_come_from(dataset_path, tmp_path):
    fast, slow = marked(1).model_copy(update={"licence": "MIT"}), marked(2)
    traces = [timed(fast, 2, 6), timed(fast, 4, 1.5), timed(slow, 2, 24)]
    traces += [foreign(slow, 5, "2026-03-01T00:00:00+02:00", "B200", {"torch": "2.8.0"})]
    traces += [foreign(slow, None, "2026-03-02T01:00:00+02:00", "B200", {"torch": "2.9.1"})]
    store(dataset_path, [fast, slow], traces)
    output("ban", slow.name)
    text = export()
    assert str(tmp_path) not in text
    own, theirs = (b for b in json.loads(text)["leaderboards"] if b["definition"] == "scale_w4")
    assert (own["hardware"], own["evidence"], theirs["evidence"]) == (H100, "current", "imported")
    first, second = own["entries"]
    assert first.items() >= {"rank": 1, "solution": "adds_1", "gpu_speedup": 4}.items()
    assert (first["licence"], first["measured_digests"]) == ("MIT", [fast.digest])
    assert [(r["axes"], r["gpu_microseconds"]) for r in first["results"]] == [
        ({"rows": 2}, 6),
        ({"rows": 4}, 1.5),
    ]
    assert (second["rank"], second["gpu_speedup"], second["loses_on"]) == (2, 0.5, 1)
    assert (first["banned"], second["banned"]) == (False, True)

    export("--output", tmp_path / "boards.CSV")
    rows = rows_of((tmp_path / "boards.CSV").read_text())
    wanted = ("solution", "rank", "gpu_speedup_greatest", "passed", "origin", "last_measured")
    assert [[row[name] for name in wanted] for row in rows if row["definition"] == "scale_w4"] == [
        ["adds_1", "1", "8.0", "2", "dataset", "2026-01-01T00:00:00+00:00"],
        ["adds_2", "2", "0.5", "1", "dataset", "2026-01-01T00:00:00+00:00"],
        ["adds_2", "", "", "0", "dataset", "2026-03-01T23:00:00+00:00"],
    ]
    assert (rows[-1]["versions"], rows[-1]["banned"]) == ("torch 2.9.1", "True")


@pytest.mark.parametrize("dataset", ["absent", "of its own", "a copy"])
def test_shipped_winners_are_there_once(shipped, dataset_path, dataset):
    lines = [line for line in lines_of(shipped / "evidence") if line["definition"] == NORM]
    facts = [line["evaluation"]["fib_apply"] for line in lines]
    if dataset == "a copy":
        shutil.copytree(shipped, dataset_path)
        assert len(Survey(dataset_path).by_definition[NORM]) == len(lines)  # as `explain` counts
    elif dataset == "of its own":
        store(dataset_path, [marked(1)], [timed(marked(1), 2, 1)])
    rows = rows_of(export("--format=csv", "--gpu", facts[0]["gpu"]))
    (row,) = (each for each in rows if each["definition"] == NORM)
    assert (row["solution"], row["origin"]) == ("fib_apply.rmsnorm", "shipped")
    assert (row["evidence"], row["gpu_model"]) == ("current", facts[0]["gpu"])
    ratios = {}
    for each in facts:
        ratios.setdefault(each["rows"], []).append(each["device"]["stock"] / each["device"]["ours"])
    expected = geometric_mean(map(max, ratios.values()))
    assert float(row["gpu_speedup"]) == pytest.approx(expected, rel=1e-3)


def test_no_cell_is_a_formula_and_json_keeps_the_text(dataset_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1", "\r=1", "a;=1", 'a,"\n=1', "\uff1d1"]
    solutions = [solution(f"s{n}", f"run = {n}") for n in range(len(texts))]
    signed = [
        each.model_copy(update={"author": x}) for each, x in zip(solutions, texts, strict=True)
    ]
    store(dataset_path, signed, [timed(each, 2, 1, hardware="=A1") for each in signed])
    text = export("--format", "csv")
    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        assert not {cell.lstrip()[:1] for row in rows for cell in row} & {*"=+-@\uff1d"}
    assert [row["author"].replace("'", "") for row in rows_of(text)[: len(texts)]] == texts
    entries = json.loads(export())["leaderboards"][0]["entries"]
    assert [entry["author"] for entry in entries] == texts
