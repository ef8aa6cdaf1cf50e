"""What can be checked in the documentation without running it."""

import re
import shlex

import pytest

from fib_apply import cli
from tests.conftest import CHECKOUT
from tests.docs.pages import PAGES, blocks, headings, text_of

# Not a synopsis, which has brackets.
COMMAND = re.compile(r"(?:fib-apply|-m fib_apply) ([a-z][^#>&|\[\n]*)(?:[#>&|]|$)", re.MULTILINE)
LINK = re.compile(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)")


@pytest.mark.parametrize("page", PAGES)
def test_commands_are_accepted_and_links_lead_somewhere(page):
    for block in blocks(page):
        for line in COMMAND.findall(block.text) if block.language in ("sh", "bash") else ():
            assert cli._parse(shlex.split(line.replace("\\", ""))).main
    for path, anchor in LINK.findall(re.sub(r"`+[^`]*`+", "", text_of(page))):
        target = ((CHECKOUT / page).parent / path if path else CHECKOUT / page).resolve()
        assert target.exists(), path
        if anchor:
            anchors = [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings(target)
            ]
            assert anchor in anchors, f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_tables_fit_100_columns(page):
    assert not [row for row in text_of(page).splitlines() if row[:1] == "|" and len(row) > 100]
