"""Copies the part of a dataset that serves. Apply makes the same choices from the copy."""

import functools
import importlib.util
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fib_apply.data import files
from fib_apply.data.reader import Problem, find_files
from fib_apply.errors import UserError
from fib_apply.evidence import failures, index
from fib_apply.evidence.currency import Finding, digest_of, finding_in
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.evidence.records import UNREADABLE, is_shipped
from fib_apply.evidence.serving import chosen_solutions


class Line(NamedTuple):
    file: Path  # within the dataset. Their order breaks ties, so the copy has the same names
    text: bytes
    finding: Finding


class Frozen:
    """Reads and decides. Nothing in the dataset is executed, and no GPU is needed."""

    def __init__(self, root: Path) -> None:
        self._root, reader = root, EvidenceReader.of(root)
        self.problems: list[Problem] = []
        self.left_out: Counter[str] = Counter()  # traces, by reason
        lines = list(self._lines())
        kernels = any(is_shipped(each.finding.solution) for each in lines)
        if kernels and not importlib.util.find_spec("triton"):
            raise UserError("freeze must read the shipped kernels, and Triton is not installed.")
        digest = functools.cache(lambda name: digest_of(name, reader.solution))
        valid = [x for x in lines if x.finding.evidence.digest == digest(x.finding.solution)]
        self.solutions = chosen_solutions(root, (each.finding for each in valid))
        # All of a shipped kernel's, since a loss here must still override a win that is shipped.
        self.lines = [
            x for x in valid if is_shipped(name := x.finding.solution) or name in self.solutions
        ]
        self.left_out["of code that has changed or is gone"] = len(lines) - len(valid)
        self.left_out["of solutions that are never chosen"] = len(valid) - len(self.lines)
        self.bans, self.failures = reader.bans.by_file, list(failures.Failures(root))

    def write(self, output: Path) -> None:
        """Into a folder that is absent or empty, and that is left so if this fails."""
        staging, new = output / ".unfinished", not output.exists()
        staging.mkdir(parents=True)  # which also keeps out a second freeze
        try:
            for name, content in self._files():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_bytes(content)
        except BaseException:
            shutil.rmtree(output if new else staging, ignore_errors=True)
            raise
        (staging / "evidence").mkdir(exist_ok=True)
        # The evidence last: nothing may serve before the bans are there.
        for folder in sorted(staging.iterdir(), key=lambda x: x.name in files.TRACE_FOLDERS):
            folder.rename(output / folder.name)
        staging.rmdir()

    def _files(self) -> Iterator[tuple[Path, bytes]]:
        # Every definition, since `apply` may name one that only the shipped evidence serves.
        definitions = index.names(self._root / "definitions")
        solutions = index.names(self._root / "solutions")
        named = [paths for name, paths in definitions.items() if name]
        for paths in (*named, *(solutions[name] for name in self.solutions)):
            for path in map(Path, paths):
                yield path.relative_to(self._root), files.read_document(path)
        for path, ban in self.bans.items():
            yield path.relative_to(self._root), files.dump(ban, indent=2)
        for failure in self.failures:
            yield Path(failures.FOLDER, failure.file_name), files.dump(failure, indent=2)
        by_file = defaultdict(list)
        for each in self.lines:
            by_file[each.file].append(each.text + b"\n")
        yield from ((name, b"".join(texts)) for name, texts in by_file.items())

    def _lines(self) -> Iterator[Line]:
        """A file that cannot be read raises, since it may hold the failure that voids a pass."""
        for folder in ("evidence", "traces"):
            for path in map(Path, find_files(self._root / folder, ".jsonl", self.problems)):
                for number, text in files.read_lines(path):
                    try:
                        finding = _finding(text)
                    except UNREADABLE:
                        self.problems.append(Problem(path, number, "not readable evidence"))
                        continue
                    if finding:
                        yield Line(path.relative_to(self._root), text, finding)
                    else:
                        self.left_out["that were imported"] += 1


def _finding(text: bytes) -> Finding | None:
    """With only the fields of its trace that are needed, as a dataset may be large."""
    if b'"fib_apply"' not in text or not (finding := finding_in(text)):
        return None
    definition, libs = finding.trace["definition"], finding.libs
    if not all(isinstance(each, str) for each in (definition, *libs.values())):
        raise TypeError("a name or a version is not text")
    needed = {"definition": definition, "evaluation": {"environment": {"libs": libs}}}
    return finding._replace(trace=needed)
