"""Finding one's way on the page: Back and reload, links, the keyboard, filters, a narrow window."""

import shutil

import pytest

from fib_apply.evidence.records import toolchain_versions
from tests.records import SCALE, marked, solution, store
from tests.report.made_up import H100, foreign, timed
from tests.tracing.written import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shipped")]
FIRST, SECOND = marked(1), marked(2)
_VIEW = """() => ({
    text: document.body.innerText,
    scroll: scrollY,
    sorted: [...document.querySelectorAll("[aria-sort]")].map(th => th.ariaSort + th.innerText),
    controls: [...document.querySelectorAll("input, select")].map(x => [x.value, x.checked]),
    chart: [...document.querySelectorAll("circle")].map(dot => dot.outerHTML),
})"""
_SIDEWAYS = """() => [document.documentElement, ...document.querySelectorAll(".frame, figure, dl")]
    .filter(each => each.scrollWidth > each.clientWidth).length"""


@pytest.fixture
def ladder(dataset_path):
    """The first solution takes a microsecond for each row, and the baseline 57 in all."""
    sizes = [{"rows": n, "other": 100 - n} for n in range(1, 61)]
    traces = [timed(FIRST, size, size["rows"], stock=57) for size in sizes]
    traces += [timed(SECOND, size, 38, stock=57) for size in sizes[:2]]
    older = timed(FIRST, sizes[0], 99, stock=57, sweep="2025")
    elsewhere = timed(FIRST, sizes[0], 98, stock=57, hardware="A100", gpu="theirs")
    store(dataset_path, [FIRST, SECOND], [older, elsewhere, *traces])


def assert_the_view_is_kept(page, link):
    """It is left by a link, which is not scrolled to."""
    page.evaluate("scrollTo(0, 130)")
    view = page.evaluate(_VIEW)
    assert view["scroll"] == 130
    page.reload()
    assert page.evaluate(_VIEW) == view
    page.get_by_role("link", name=link, exact=True).first.dispatch_event("click")
    assert page.evaluate(_VIEW) != view
    page.go_back()
    assert page.evaluate(_VIEW) == view


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText")


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if text in focused(page):
            return
    pytest.fail(f"the Tab key does not reach {text!r}")


@pytest.mark.usefixtures("ladder")
def test_back_and_reload_give_the_same_view(visualize):
    reader = visualize()
    page = reader.page
    page.set_viewport_size({"width": 1000, "height": 300})
    reader.search("adds")
    reader.sort("#solutions", "Solution")
    reader.sort("#solutions", "Solution")
    assert reader.column("#solutions", "Solution") == ["adds_2", "adds_1"]
    assert_the_view_is_kept(page, "adds_1")

    reader.follow("scale_w4")
    page.get_by_label("Measure").select_option("Host time")
    page.get_by_label("Size axis").select_option("other")
    page.get_by_label("adds_2").uncheck()
    reader.sort("#leaderboard", "Solution")
    assert_the_view_is_kept(page, "adds_1")

    reader.follow("adds_1")
    page.fill("#filter", "current")
    reader.sort("#results", "Ratio")
    page.get_by_role("button", name="Show more").click()
    page.locator("#results summary").nth(55).click()
    assert_the_view_is_kept(page, "scale_w4")
    assert len(reader.rows("#results")) == 61


def test_a_link_names_one_leaderboard_or_says_that_it_is_gone(visualize, dataset_path, tmp_path):
    store(dataset_path, [FIRST], [timed(FIRST, 2, 4, gpu="theirs")])
    reader = visualize("--gpu", "theirs")
    reader.follow("scale_w4")
    link = reader.page.url

    def open_link(*options):
        page = visualize(*options).page
        page.goto(link)
        return page

    added = [timed(FIRST, 2, 1, hardware="A100")]
    store(dataset_path, [], added)
    page = open_link()  # on a machine where its evidence is stale
    assert reader.column("#leaderboard", "GPU speedup") == ["3.00×"]
    assert [tab.split() for tab in page.locator("[data-tab]").all_inner_texts()] == [
        ["A100", "@apply", "current"],
        [*H100.split(), "@apply", "stale", "another", "GPU"],
    ]
    assert not page.locator("#no-board").count()

    store(tmp_path / "other", [FIRST], added)
    page = open_link("--local", tmp_path / "other")
    assert "not in this report" in page.inner_text("#no-board")
    assert not page.locator("#leaderboard").count()


def test_tabs_that_differ_in_anything_say_so(visualize, dataset_path):
    libs = [toolchain_versions() | {"torch": version} for version in ("1.1.0", "1.2.0")]
    traces = [timed(FIRST, 2, 1, gpu="theirs", libs=each) for each in libs]
    store(dataset_path, [FIRST], [*traces, timed(FIRST, 2, 1), timed(FIRST, 2, 1, digest="old")])
    reader = visualize()
    reader.follow("scale_w4")
    tabs = reader.page.locator("[data-tab]")
    assert [" ".join(tab.removeprefix(H100).split()) for tab in tabs.all_inner_texts()] == [
        "@apply current",
        "@apply, torch 1.1 stale another GPU",
        "@apply, torch 1.2 stale another GPU",
        "@apply stale the solution has changed",
    ]
    assert len({tab.get_attribute("href") for tab in tabs.all()}) == 4


@pytest.mark.usefixtures("ladder")
def test_the_keyboard_keeps_its_place_and_reads_the_chart(visualize):
    page = visualize().page
    press = page.keyboard.press
    tab_to(page, "scale_w4")
    press("Enter")
    assert focused(page).split() == ["DEFINITION", "scale_w4"]
    for gpu in ("A100", H100):
        page.focus("h1")
        tab_to(page, gpu)
        press("Enter")
        assert gpu in focused(page) and gpu in page.inner_text("[aria-current=true]")
    tab_to(page, "Rank")
    press("Enter")
    assert focused(page) == "Rank"
    tab_to(page, "Chart")
    for key, reading in (
        ("ArrowRight", "adds_1: 2.00 µs · rows=2 other=98"),
        ("End", "adds_1: 60.0 µs · rows=60 other=40"),
        ("ArrowDown", "adds_2: 38.0 µs · rows=2 other=98"),
        ("ArrowDown", "the reference: 57.0 µs · rows=2 other=98"),
    ):
        press(key)
        assert " ".join(page.inner_text("figcaption").split()) == reading

    page.focus("h1")
    tab_to(page, "adds_1")
    press("Enter")
    page.locator("#results summary").last.focus()
    tab_to(page, "Show more")
    press("Enter")
    assert focused(page).startswith("rows=51 ")
    page.go_back()
    assert focused(page) == "adds_1"
    press("/")
    page.keyboard.type("adds_2")
    assert (focused(page), page.locator("#solutions tbody tr").count()) == ("Search", 1)


@pytest.mark.usefixtures("ladder")
def test_finding_where_a_kernel_loses(visualize):
    reader = visualize()
    page = reader.page

    def sizes(query=None):
        if query is not None:
            page.fill("#filter", query)
        return [text.split()[0] for text in reader.column("#results", "Workload")]

    reader.follow("scale_w4")
    page.get_by_label("Measure").select_option("GPU speedup")
    line = float(page.get_attribute("line.parity", "y1"))
    assert [n for n, (_, y) in enumerate(reader.dots("colour0"), 1) if y > line] == [58, 59, 60]
    page.get_by_label("adds_1").uncheck()  # the other wins by far, and the line stays in view
    assert reader.dots("colour1")[0][1] < float(page.get_attribute("line.parity", "y1")) < 290
    page.get_by_role("link", name="3", exact=True).click()
    assert sizes() == ["rows=58", "rows=59", "rows=60"]
    assert sizes("rows=1") == ["rows=1"] * 3
    assert reader.column("#results", "Latency") == ["1.00 µs", "98.0 µs", "99.0 µs"]
    assert sizes("rows=1 superseded") == sizes("stale") == ["rows=1"]
    assert sizes("ows=1") == sizes('"A10"') == sizes("(") == []
    assert sizes("h100 41") == ["rows=41", "rows=59"]  # not the ratio 1.41


def test_what_other_programs_measured(visualize, dataset_path):
    own = solution("kernel", "run = 1", target_hardware=["sm_100", "sm_90"])
    own = own.model_copy(update={"description": "Uses warp specialisation"})
    runs = [(9, "2026-01-01", "2.8.0"), (None, "2026-01-02", "2.9.1")]
    traces = [foreign(own, *run, "NVIDIA B200", {"torch": version}) for *run, version in runs]
    described = SCALE.model_copy(update={"description": "From a llama"})
    store(dataset_path, [own, FIRST], traces, described)
    reader = visualize()
    reader.search("specialisation")
    assert [(row["Solution"], row["Passed"]) for row in reader.rows("#solutions")] == [
        ("kernel", "0 of 1")
    ]
    reader.search("llama")
    assert reader.column("#definitions", "Leader") == ["none passed"]
    reader.follow("scale_w4")
    assert reader.column("#leaderboard", "Rank") == ["failed"]
    assert "(torch 2.8.0) (torch 2.9.1)" in reader.page.inner_text("[data-board] h2")
    reader.follow("kernel")
    assert reader.column("#results", "Result") == ["RUNTIME_ERROR", "PASSED"]
    facts = reader.facts()
    assert facts["Declared for"] == "sm_100 sm_90 never measured"
    assert facts["Measured on"] == "NVIDIA B200"


def test_shipped_evidence_beside_a_dataset_that_holds_some_of_it(visualize, dataset_path, shipped):
    store(dataset_path, [FIRST], [timed(FIRST, 2, 1)])
    (copied,) = (shipped / "evidence").rglob("rmsnorm_h4096.jsonl")
    shutil.copytree(copied.parent, dataset_path / "evidence")
    assert visualize().column("#definitions", "Definition") == ["scale_w4", "rmsnorm_h4096"]
    reader = visualize("--shipped")
    rows = reader.rows("#definitions")
    origins = {row["Definition"]: "shipped" in row["Evidence"] for row in rows}
    assert origins == {"scale_w4": False, "rmsnorm_h4096": True, "gelu_and_mul_i24576": True}
    reader.follow("fib_apply.rmsnorm")
    assert len(reader.rows("#results")) == len(lines_of(copied.parent))


def test_a_phones_window_needs_no_scrolling_sideways(visualize, dataset_path):
    targets = [f"NVIDIA GPU number {n}" for n in range(5)]
    own = solution("long" * 30, "run = 1", target_hardware=targets)
    traces = [timed(own, 2, 1), timed(own, 2, 1, hardware="wide" * 30, gpu="theirs")]
    traces[0].evaluation.log = "x" * 500
    store(dataset_path, [own], traces)
    reader = visualize("--shipped")
    page = reader.page
    reader.follow("rmsnorm_h4096")
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_selector("figure > svg[viewBox^='0 0 3']")  # drawn again, for this width
    page.go_back()
    for name in ("rmsnorm_h4096", "scale_w4", own.name):
        assert not page.evaluate(_SIDEWAYS)
        reader.follow(name)
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        assert not page.evaluate(_SIDEWAYS)
        if name != own.name:
            page.go_back()
    lines = page.locator(".item", has_text="never measured")
    assert [len(each.evaluate("e => [...e.getClientRects()]")) for each in lines.all()] == [1] * 5
    assert max(each.bounding_box()["height"] for each in lines.all()) < 30
