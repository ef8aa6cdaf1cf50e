"""The report in a real Chromium. Where there is none, these tests are skipped."""

import pytest

from fib_apply import settings
from tests.cli import commands
from tests.data.samples import write
from tests.report.reader import CHROMIUM, Reader, chromium


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """A few definitions' shipped evidence in the place of all, which is slow to read."""
    folder = tmp_path / "shipped"
    for name in ("rmsnorm_h4096", "gelu_and_mul_i24576"):
        for path in settings.SHIPPED_DATASET.rglob(f"{name}.json*"):
            write(folder / path.relative_to(settings.SHIPPED_DATASET), path.read_bytes())
    monkeypatch.setattr(settings, "SHIPPED_DATASET", folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not CHROMIUM:
        pytest.skip("Chromium is not on PATH")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visualize(browser, tmp_path):
    """Writes a report and opens it. It may ask for nothing more, and may raise or log nothing."""
    page, output, requests, complaints = browser.new_page(), tmp_path / "report.html", [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))

    def open_report(*options):
        commands.output("report", "visualize", "--output", output, *options)
        page.goto(output.as_uri())
        return Reader(page)

    yield open_report
    page.close()
    assert (set(requests), complaints) == ({output.as_uri()}, [])
