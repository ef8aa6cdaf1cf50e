"""The selftest's one archive, with nothing in it that says whose machine this is."""

import contextlib
import getpass
import io
import os
import pwd
import re
import socket
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import orjson

from fib_apply import settings
from fib_apply.data import files
from fib_apply.selftest.results import Result

_PACKAGE = Path(settings.__file__).parent
_PART = r"[^\s\"'`:;,()<>\[\]{}]"
# What follows one of these is a library's own name for a file, which a traceback needs.
_LIBRARY = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+)/")
_PATH = re.compile(
    r"(?<=[\"'])(?:<path>|/)[^\"'\n]*(?=[\"'])"  # between quotes, it may hold spaces
    rf"|(?:<path>|(?:(?<![\w>/.])|(?<=-[IL]))(?:~\w*|\.\.?)?/(?=[\w./])){_PART}*"
)
_ADDRESSES = re.compile(
    r"\b[a-z]+://\S+|\b[\w.+-]+@[\w-]+(?:\.[\w-]+)*"  # of the web, and of people
    r"|(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w])|\b(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}\b"
    r"|\bGPU-[0-9a-f-]{8,}"
)


class Scrubber:
    """For free text alone: a user's name may be a word that records need, such as `gpu`."""

    def __init__(self, folder: Path) -> None:
        # By name as well as by pattern, since a folder's name may hold a space.
        given = (x for value in os.environ.values() for x in value.split(os.pathsep))
        usual = str(folder), os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir()
        paths = {each for each in (*usual, sys.prefix, *sys.path, *given) if os.path.isabs(each)}
        paths = {y.rstrip("/") for x in paths for y in (x, os.path.realpath(x))} - {""}
        self._known = dict.fromkeys(paths, "<path>")
        self._known |= {x: "<path>/site-packages" for x in paths if _LIBRARY.fullmatch(f"{x}/")}
        self._known[str(_PACKAGE)] = "<path>/site-packages/fib_apply"
        self._folders = _any_of(self._known, r"(?<![\w.>])(?:{})(?![\w.-])")
        self._names = _any_of(set(filter(None, _names())), r"(?i)(?<![^\W_])(?:{})(?![^\W_])")

    def __call__(self, text: str) -> str:
        text = _ADDRESSES.sub("<address>", text)
        text = self._folders.sub(lambda found: self._known[found[0]], text)
        return self._names.sub("<name>", _PATH.sub(_without_folders, text))


def write(
    path: Path,
    screen: str,
    facts: Mapping[str, str],
    results: Sequence[Result],
    dataset: Path | None,
) -> None:
    """`screen` and `results` have been scrubbed."""
    lines = (each.model_dump_json(exclude_defaults=True) + "\n" for each in results)
    members = {
        "verdict.txt": screen.encode(),
        "machine.json": orjson.dumps(facts, option=orjson.OPT_INDENT_2),
        "results.jsonl": "".join(lines).encode(),
        **dict(_records(dataset, Scrubber(path.parent)) if dataset else ()),
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # which, unlike tar, names no owner
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    files.write_atomic(path, content.getvalue())


def _records(root: Path, scrub: Scrubber) -> Iterator[tuple[str, bytes]]:
    """Of the definitions that have evidence."""
    for evidence in sorted((root / "evidence").rglob("*.jsonl")):
        place, lines = evidence.relative_to(root / "evidence"), []
        for _, line in files.read_lines(evidence):
            with contextlib.suppress(orjson.JSONDecodeError):  # torn by a kill
                trace = orjson.loads(line)
                trace["evaluation"]["log"] = scrub(trace["evaluation"]["log"])
                lines.append(orjson.dumps(trace) + b"\n")
        yield f"dataset/evidence/{place}", b"".join(lines)
        for name in (f"definitions/{place.with_suffix('.json')}", f"workloads/{place}"):
            yield f"dataset/{name}", (root / name).read_bytes()


def _without_folders(found: re.Match[str]) -> str:
    library = _LIBRARY.match(found[0])
    return found[0][library.end() :] if library else "<path>"


def _names() -> Iterator[str]:
    yield from (host := socket.gethostname(), host.partition(".")[0])
    yield from (os.environ.get(x, "") for x in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME"))
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no entry
        yield getpass.getuser()
        entry = pwd.getpwuid(os.getuid())
        yield from (entry.pw_name, entry.pw_gecos.partition(",")[0])


def _any_of(texts: Mapping[str, str] | set[str], around: str) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(around.format("|".join(map(re.escape, longest_first))))
