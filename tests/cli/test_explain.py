"""`fib-apply explain`."""

import re

import pytest

from fib_apply import hardware, ops, settings
from fib_apply.adapters.base import Call, Form
from fib_apply.data import Trace, TraceSet
from fib_apply.evidence import records as evidence
from fib_apply.evidence.table import Table
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size, power_above
from fib_apply.report.explanation import Explainer
from fib_apply.report.survey import Survey
from tests.cli.commands import output
from tests.docs.pages import text_of
from tests.records import SCALE, imported, marked, measured, solution, store
from tests.report.made_up import norm

H100 = hardware.Gpu("sm90", 132, 80, 32)


def clock(ratio):
    return {"stock": 10 * ratio, "ours": 10, "spread": [0, 0]}


def test_each_candidate_of_an_adapted_call_gets_its_reason(
    flashinfer, dataset_path, nothing_shipped, monkeypatch, tmp_path
):
    witness = tmp_path / "executed"
    candidates = {
        "best": {"device": clock(3), "host": clock(3)},
        "second": {},
        "heavy": {"device": clock(4), "host": clock(0.5)},
        "slow": {"device": clock(0.5)},
        "level": {"device": clock(1), "host": clock(1.09)},
        "waiting": {"capturable": False},
        "wrong": {"ratio": None},
        "edited": {"digest": "0"},
        "suspect": {},
    }
    definition, adapted = norm(128)
    solutions, traces = [], []
    for name, facts in candidates.items():
        each = solution(name, f"open({str(witness)!r}, 'w')  # {name}", definition)
        for rows in (2, 8, 32) if name == "second" else (2, 8):
            traces.append(measured(each, {"batch_size": rows}, rows=rows, **adapted, **facts))
        solutions.append(each)
    store(dataset_path, solutions, traces, definition)
    monkeypatch.setenv("FIB_EXCLUDE", "sus*")
    text = output("explain", "rmsnorm_h128")
    assert (
        """
rmsnorm_h128 (rmsnorm, cuda)
  eager, rows 2-8: best (2.78x)
      not edited: has changed since it was measured
      not heavy: loses on host time
      not level: no win beyond the noise and FIB_MIN_SPEEDUP
      not second, waiting: wins, but by less
      not slow: loses on GPU time
      not suspect: matches FIB_EXCLUDE
      not wrong: failed its checks
  eager, rows 9-32: second (2.00x)
      not best, heavy, level, slow, waiting: not measured around this size
"""  # best is 30 µs against 10, and 0.8 for differing from the captured choice
        in text
    )
    captured = text.partition("captured, rows 2-8: heavy (4.00x)")[2].partition("rows 9-32")[0]
    assert "not waiting: cannot be captured" in captured
    assert "rmsnorm_h128 (@apply)\n  eager, batch_size 2-8: best (3.00x)" in text
    assert not witness.exists()


def test_a_definition_without_an_adapter(dataset_path, nothing_shipped, monkeypatch):
    first, second = marked(1), marked(2)
    traces = [measured(first, rows, ratio) for rows, ratio in ((2, 2), (4, 1.5), (16, 0.5))]
    traces += [measured(second, 2, 9, gpu="other"), imported(measured(second, 2, 9))]
    store(dataset_path, [first, second], traces)
    text = output("explain", "--details")
    assert "eager, rows 2-4: adds_1 (1.50-2.00x)\n  eager, rows 5-16: unchanged\n" in text
    assert "not adds_1: loses on GPU time" in text
    assert "Traces that do not count: 1 stale: another GPU; 1 imported" in text
    assert "eager, rows 2: adds_2 (9.00x)" in output("explain", SCALE.name, "--gpu", "Other")
    monkeypatch.setenv("FIB_MIN_SPEEDUP", "0")
    assert "eager, rows 2-16: adds_1 (0.50-2.00x)" in output("explain", "--details")


def test_by_default_each_definition_gets_one_row(dataset_path, nothing_shipped):
    losing, elsewhere, traced = (
        SCALE.model_copy(update={"name": name}) for name in ("losing", "old\x1b[2J", "t" * 70)
    )
    first, second, third = marked(1), marked(2), marked(3)
    traces = [measured(first, rows, ratio) for rows, ratio in ((2, 2), (4, 1.5), (16, 0.5))]
    store(dataset_path, [first, second, third], [*traces, measured(second, 64, 3)])
    store(dataset_path, [], [measured(third, 2, 1.0, losing)], losing)
    libs = evidence.toolchain_versions() | {"torch": "1.13.1"}
    store(dataset_path, [], [measured(third, 2, 2, elsewhere, libs=libs)], elsewhere)
    workload = Trace(definition=traced.name, workload=traces[0].workload)
    store(dataset_path, definition=traced).add_workload_traces([workload])
    text = output("explain")
    rows = [re.split(" {2,}", line) for line in text.split("\n\n")[1].splitlines()]
    now = ".".join(evidence.toolchain_versions()["torch"].split(".")[:2])
    assert rows[1:-1] == [
        ["losing", "nothing: no clear win"],
        [r"old\x1b[2J", f"nothing: stale: torch was 1.13, is {now}"],
        ["scale_w4", "adds_1 +1", "1.50-3.00x*", "loses on GPU time"],
        [traced.name],
        ["", "nothing: never measured"],
    ]
    assert "To measure here: fib-apply run --resume" in text and "\x1b" not in output(
        "explain", "--details"
    )


def test_evidence_from_elsewhere_leads_to_both_next_commands(dataset_path, nothing_shipped):
    store(dataset_path, [marked(1)], [measured(marked(1), 2, gpu="other")])
    text = output("explain", SCALE.name)
    assert "scale_w4: no current evidence" in text
    assert f"fib-apply run --resume --local {dataset_path}\n" in text
    assert text.endswith("fib-apply explain --gpu other\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_the_manuals_examples_are_true(dataset_path, number):
    page = text_of("docs/troubleshooting.md")
    command, example = re.findall(r"`fib-apply explain (.*)`:\n\n```text\n([^`]*)", page)[number]
    text = output("explain", *command.split())
    assert example in text
    if number == 0:  # all of the shipped evidence, on one screen
        assert text.count("\n") <= 24 and max(map(len, text.splitlines()[1:16])) <= 100
    assert not dataset_path.exists()


@pytest.mark.slow
def test_it_agrees_with_apply_on_all_of_the_shipped_evidence(dataset_path, monkeypatch):
    monkeypatch.setenv("FIB_APPLY_SAMPLING", "1")
    capacity, shipped = power_above(100_000), TraceSet.from_path(settings.SHIPPED_DATASET)
    explainer = Explainer(Survey(dataset_path), capacity, H100.model)
    explained = {name: list(explainer.sections(name)) for name in shipped.traces}
    # From here on, this process is the machine that measured.
    monkeypatch.setattr(hardware, "identify", lambda _: H100)
    libs = shipped.traces["rmsnorm_h4096"][0].evaluation.environment.libs
    monkeypatch.setattr(evidence, "installed_versions", lambda: libs)
    toolchain = {name: version for name, version in libs.items() if name != "flashinfer"}
    monkeypatch.setattr(evidence, "toolchain_versions", lambda: toolchain)
    table, answers = Table(dataset_path, 1.02), set()
    for name, sections in explained.items():
        facts = [trace.evaluation.fib_apply for trace in shipped.traces[name]]
        op = ops.from_constants(facts[0]["op"])
        forms = dict.fromkeys(Form(a, tuple(b), c) for a, b, c in (f["form"] for f in facts))
        adapted = [form for form in forms if form != evidence.REFERENCE]
        by_name = sections[len(adapted) :]
        assert [each.call for each in by_name] == ["@apply"] * (evidence.REFERENCE in forms)
        for form, section in zip(adapted, sections, strict=False):
            for each in section.ranges:
                rows, lengths = each.sizes["rows"], each.sizes.get("length", (1, 1))
                for n, length in zip(rows, lengths[::-1], strict=True):
                    unseen = "graph" in form.flags or length == UNKNOWN_LENGTH
                    call = Call(op, form, Size(n, length, capacity * unseen), 0)
                    chosen = getattr(table.choose(call), each.mode)
                    assert (chosen and chosen.config) == section.configs.get(each.chosen)
                    answers.add(each.chosen)
    assert None in answers and len(answers) > 10
