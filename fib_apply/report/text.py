"""Names and numbers, as reports show them."""

import re
from collections.abc import Mapping
from urllib.parse import quote

# Controls, and marks that hide or reorder text: a reviewer must read a source as a compiler does.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069"
    r"\ud800-\udfff]"
)


def visible(text: str) -> str:
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def route(kind: str, name: str) -> str:
    """The fragment of a definition's or solution's address."""
    return f"#{kind}/{quote(name, safe='', errors='surrogatepass')}"


def counts_in_words(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{count} {what}" for what, count in counts.items()) or "none"


def versions_in_words(libs: Mapping[str, str]) -> str:
    return ", ".join(map(" ".join, sorted(libs.items())))


def settings_in_words(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def ratio(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= size:
            return f"{ratio(microseconds / size)} {unit}"
    return f"{ratio(microseconds)} µs"
