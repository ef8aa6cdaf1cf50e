"""`fib-apply report visualize`, on real datasets and on made-up ones with known answers."""

import math
import re

import pytest

from fib_apply import settings
from fib_apply.data import Definition, Solution, Trace
from tests.cli.commands import output
from tests.data.samples import write
from tests.records import imported, marked, measured, solution, store
from tests.report.made_up import H100, norm, timed
from tests.tracing.written import lines_of


@pytest.mark.exhaustive
def test_the_public_corpus(visualize, corpus):
    traces = lines_of(corpus / "public" / "traces")
    reader = visualize("--local", corpus / "public")
    boards = {(t["definition"], t["evaluation"]["environment"]["hardware"]) for t in traces}
    rows = reader.rows("#definitions")
    assert {(row["Definition"], row["GPU"]) for row in rows} == boards
    assert {row["Evidence"] for row in rows} == {"imported"}

    reader.sort("#definitions", "Speedup")
    reader.sort("#definitions", "Speedup")
    passed = [t for t in traces if t["evaluation"]["status"] == "PASSED"]
    fastest = max(passed, key=lambda t: t["evaluation"]["performance"]["speedup_factor"])
    leaders = reader.column("#definitions", "Leader")
    assert (leaders[0], leaders[-1]) == (fastest["solution"], "none passed")

    reader.search("  A800 GEMM")
    assert reader.column("#definitions", "Definition") == ["gemm_n128_k2048", "gemm_n2048_k4096"]
    reader.follow("gpt-5_gemm_n128_k2048_cuda_optimized_r8_c0_high")
    assert len(reader.rows("#results")) == 25
    reader.page.fill("#filter", "incorrect")
    assert reader.column("#results", "Result") == ["INCORRECT_NUMERICAL"] * 3

    reader.search("292432")  # from another page
    reader.follow("gemini-2.5-pro_cuda_292432")
    reader.page.get_by_role("button", name="Show more").click()
    assert len(reader.rows("#results")) == 94
    reader.page.locator("#results summary").first.click()
    own = [t for t in traces if t["solution"].endswith("292432")]
    runs = [t["evaluation"] for t in own if t["workload"]["uuid"] == own[0]["workload"]["uuid"]]
    details = reader.page.locator("#results pre", has_text=own[0]["workload"]["uuid"]).first
    latest = max(runs, key=lambda run: run["timestamp"])
    assert latest["log"].strip()[:200] in details.text_content()
    assert "torch 2.9.1+cu128" in reader.page.locator("#results pre").first.inner_text()

    pages = reader.tour()
    assert sum(each["address"].startswith("#solution/") for each in pages) == 39
    assert len({each["address"].partition("?")[0] for each in pages}) == 156 + 39 + 2
    assert not [each["address"] for each in pages if re.search("undefined|NaN×", each["text"])]


def test_odd_and_unreadable_records_cost_only_themselves(visualize, corpus, dataset_path):
    for path in (corpus / "odd").iterdir():
        lines = "workloads" if path.name.startswith("wl_") else "traces"
        folder = "definitions" if path.suffix == ".json" else lines
        write(dataset_path / folder / path.name, path.read_bytes())
    reader = visualize()
    assert "Faulty records" in reader.page.inner_text("main")
    assert "rmsnorm_h4096" in reader.column("#unmeasured", "Definition")
    assert any(each["dots"] for each in reader.tour())


@pytest.mark.slow
def test_the_shipped_evidence_is_shown_when_there_is_no_dataset(visualize, dataset_path):
    traces = lines_of(settings.SHIPPED_DATASET / "evidence")
    reader = visualize("--gpu", traces[0]["evaluation"]["fib_apply"]["gpu"].upper())
    assert not dataset_path.exists()
    assert "another GPU" not in reader.page.inner_text("main")
    reader.search("rmsnorm_h4096")
    reader.follow("rmsnorm_h4096")
    dots = len(reader.dots("colour0"))
    assert dots > 3 and len(reader.dots("baseline")) == dots
    assert reader.column("#leaderboard", "Passed") == [f"{dots} of {dots}"]
    assert reader.page.locator("g.floor polyline").count() == 1

    reader.follow("fib_apply.rmsnorm")
    facts = reader.facts()
    assert "gfx942 never measured" in facts["Declared for"] and facts["Licence"] == "Apache-2.0"
    source = (settings.SHIPPED_DATASET.parent / "kernels/layers/rmsnorm.py").read_text()
    assert reader.page.locator(".source code").first.text_content() == source
    charted = {each["address"].partition("?")[0] for each in reader.tour() if each["dots"]}
    assert charted == {f"#definition/{t['definition']}" for t in traces}


def test_ranks_are_among_the_solutions_that_passed_there(visualize, shipped, dataset_path):
    first, second, third, broken = solutions = [marked(n) for n in range(1, 5)]
    traces = [
        *(timed(first, 2, 4), timed(second, 2, 6), timed(third, 2, 24)),
        *(timed(first, 16, 3), timed(second, 16, 2.5)),
        timed(second, 16, 1, sweep="2025-01-01"),  # which the later run replaces
        timed(second, 2, 1, hardware="other", gpu="other"),
        imported(timed(third, 2, 1)),
        measured(broken, 2, None),
    ]
    traces[-1].evaluation.environment.hardware = H100
    store(dataset_path, solutions, traces)
    output("ban", third.name)
    reader = visualize()
    assert reader.column("#definitions", "Leader") == ["adds_1", "adds_2", "adds_3 banned"]
    freshnesses = reader.column("#definitions", "Evidence")
    assert freshnesses == ["current", "stale another GPU", "imported"]
    reader.follow("scale_w4")
    assert [[*row.values()] for row in reader.rows("#leaderboard")] == [
        ["1 of 3", "adds_1", *["3.46× 3.00–4.00"] * 2, "1", "0", "2 of 2"],
        ["2 of 3", "adds_2", *["3.10× 2.00–4.80"] * 2, "1", "0", "2 of 2"],
        ["3 of 3", "adds_3 banned", *["0.500×"] * 2, "0", "1", "1 of 1"],
        ["failed", "adds_4", "", "", "0", "0", "0 of 1"],
    ]
    assert "bytes that these workloads move are unknown" in reader.page.inner_text("figcaption")
    reader.page.locator("[data-tab]", has_text="other").click()
    assert "bandwidth is unknown" in reader.page.inner_text("figcaption")

    reader.follow("adds_2")
    reader.sort("#results", "Latency")
    wanted = ("Workload", "Hardware", "Latency", "Rank", "Date", "Evidence")
    assert [[row[name] for name in wanted] for row in reader.rows("#results")] == [
        ["rows=2 @apply", "other", "1.00 µs", "1 of 1", "2026-01-01", "stale"],
        ["rows=16 @apply", H100, "1.00 µs", "1 of 2", "2026-01-01", "current"],
        ["rows=16 @apply", H100, "2.50 µs", "1 of 2", "2026-01-01", "current"],
        ["rows=2 @apply", H100, "6.00 µs", "2 of 3", "2026-01-01", "current"],
    ]
    assert reader.page.locator("#results .faint").count() == 1
    reader.page.go_back()
    reader.page.wait_for_selector("[aria-current=true]:has-text('other')")


def test_a_solution_at_the_memory_floor_is_drawn_on_it(
    visualize, shipped, dataset_path, flashinfer
):
    definition, adapted = norm(1024)
    own = solution("ideal", "run = None", definition)
    traces = []
    for rows in (100, 1000, 10000):
        ideal = (2 * rows + 1) * 1024 * 2 / 3.35e6
        traces.append(timed(own, {"batch_size": rows}, ideal, stock=10 * ideal, **adapted))
    store(dataset_path, [own], traces, definition)
    reader = visualize()
    reader.follow("rmsnorm_h1024")
    floor = reader.page.get_attribute("g.floor polyline", "points").split()
    ours, stock = reader.dots("colour0"), reader.dots("baseline")
    for text, dot in zip(floor, ours, strict=True):
        assert math.dist(map(float, text.split(",")), dot) < 0.2
    assert stock[0][1] == pytest.approx(ours[1][1], abs=1)  # ten times the rows, or the time
    reader.page.locator("g.baseline circle").last.hover()
    assert re.match(r"flashinfer: 122 µs.*batch_size=10000", reader.page.inner_text("figcaption"))
    reader.page.get_by_label("flashinfer").uncheck()
    assert not reader.dots("baseline")
    reader.page.locator("select").first.select_option("Host time")
    assert reader.dots("colour0") and not reader.page.locator("g.floor").count()


def test_what_an_approver_is_told_of_a_solution(visualize, shipped, tmp_path):
    old = solution("kernel", "run = 1")
    new = solution("kernel", "# SPDX-License-Identifier: MIT\nrun = 2\n", target_hardware=["B200"])
    licensed = solution("licensed", "run = 3", target_hardware=["NVIDIA_H100", "gfx942"])
    store(tmp_path / "a", [new], [timed(old, 2, 1)])
    store(tmp_path / "b", [licensed.model_copy(update={"license": "BSD"})], [timed(licensed, 2, 1)])
    reader = visualize("--local", tmp_path / "a", "--local", tmp_path / "b")
    assert str(tmp_path) not in reader.page.content()
    reader.follow("kernel")
    assert reader.facts() == {
        "Definitions": "scale_w4",
        "Author": "tests",
        "Licence": "MIT",
        "Language": "python, from main.py::run",
        "Digest": new.digest,
        "Measured with digest": f"{old.digest} other source",
        "Declared for": "B200 never measured",
        "Measured on": f"{H100} not declared",
        "Evidence": "1 stale the solution has changed",
    }
    reader.search("bsd")
    reader.follow("licensed")
    facts = reader.facts()
    assert facts["Declared for"] == "NVIDIA_H100 gfx942 never measured"
    assert (facts["Licence"], facts["Measured on"]) == ("BSD", H100)


@pytest.mark.parametrize(
    "text",
    [
        "</script></template></code><!--<script>alert(1)</script><img src=x.png onerror=alert(2)>",
        "\"' onfocus=alert(3) autofocus x='{{ 7 * 7 }} &lt; ${alert(4)} #?%zz \\ __proto__ 中",
    ],
)
def test_dataset_text_stays_text(visualize, shipped, dataset_path, tmp_path, text):
    tensor = {"shape": [text], "dtype": "float32"}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n# {text}\ndef run(x):\n    return x\n"
    definition = Definition(
        **dict.fromkeys(["name", "op_type", "description"], text),
        axes={text: {"type": "var"}},
        inputs={text: tensor},
        outputs={"y": tensor},
        reference=code,
    )
    own = Solution(
        **dict.fromkeys(["name", "definition", "author", "description", "licence"], text),
        spec={"language": "python", "target_hardware": [text], "entry_point": f"{text}::run"},
        sources=[{"path": text, "content": f"{code}# \u202e\x1b"}],
    )
    facts = {"hardware": text, "definition": definition, "config": {text: 1}}
    traces = [timed(own, {text: 2}, 1, **facts), timed(own, {text: 2}, 1, gpu=text, **facts)]
    traces.append(timed(own, {text: 4}, 1, form=[text, [text], text], libs={text: text}, **facts))
    for trace in traces:
        trace.evaluation.log = trace.evaluation.timestamp = text
    dataset = store(dataset_path, [own], traces, definition)
    dataset.add_workload_traces([Trace(definition=text, workload=traces[0].workload)])
    reader = visualize()
    assert reader.rows("#solutions")[0]["Author"] == text
    reader.page.locator("#solutions a").first.click()
    assert reader.page.text_content(".source code") == f"{code}# \\u202e\\u001b"
    assert reader.page.locator("#results pre").first.text_content().endswith(f"{text}=1\n{text}")
    pages = reader.tour()
    assert sum(text in each["text"] for each in pages) == 5  # the overview, 3 boards, the solution
    assert not {tag for each in pages for tag in each["tags"]} & {"script", "img"}
    assert not reader.page.locator("[onfocus], [onerror]").count()
    assert not (tmp_path / "ran").exists()
