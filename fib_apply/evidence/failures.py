"""The solutions that are off: they raised here, once failed a live check, or are banned."""

import contextlib
import datetime
import functools
import hashlib
import inspect
import os
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from fib_apply import settings
from fib_apply.adapters.base import Form
from fib_apply.candidates.candidate import Candidate
from fib_apply.data import files
from fib_apply.evidence import ranges
from fib_apply.evidence.records import baseline_of, installed_versions
from fib_apply.log import printable, summarise, warn_once

FOLDER, BANS = "failed_checks", "bans"


class Failure(pydantic.BaseModel):
    """One file. It bars this code of the solution from replacing this version of the baseline."""

    solution: str
    digest: str
    baseline: str
    definition: str
    fault: str
    date: datetime.date

    @property
    def file_name(self) -> str:
        return hashlib.sha256(f"{self.digest} {self.baseline}".encode()).hexdigest()[:24] + ".json"


class Ban(pydantic.BaseModel):
    """One file. It bars the solution of this name from every call, whatever its code becomes."""

    solution: str
    reason: str = ""
    date: datetime.date | None = None

    def __str__(self) -> str:
        since = f" since {self.date}" if self.date else ""
        return printable(f"{self.solution} is banned{since}: {self.reason or 'no reason given'}")


switched_off: set[str] = set()  # digests of the solutions that have raised in this process
failed_here: dict[tuple[str, str], Failure] = {}  # which no folder may have taken
# These two are for the metrics.
solution_names: dict[str, str] = {}  # by digest
kept_off: set[tuple[str, str]] = set()  # the name and the cause, once a call has gone without it


def switch_off(
    candidate: Candidate, error: Exception, advice: str = "`fib-apply run` checks it again."
) -> None:
    """For the rest of this process. Whoever has chosen it must then choose again."""
    switched_off.add(candidate.digest)
    warn_once(
        f"solution {candidate.name} failed ({summarise(error)}), so it is switched off. {advice}",
        cause=candidate.digest,
    )


class Failures:
    """Kept in the cache and in the dataset, since either may be read-only or short-lived."""

    def __init__(self, dataset: Path | None, versions: Mapping[str, str] | None = None) -> None:
        """`versions` are those of another machine's libraries."""
        self._versions = versions
        self.folders = [settings.cache_path() / "fib_apply" / FOLDER]
        if dataset and dataset != settings.SHIPPED_DATASET:
            self.folders.append(dataset / FOLDER)

    def __iter__(self) -> Iterator[Failure]:
        return iter((self._stored | failed_here).values())

    def find(self, digest: str, baseline: str) -> Failure | None:
        return failed_here.get((digest, baseline)) or self._stored.get((digest, baseline))

    def baseline(self, form: Form) -> str:
        """What an adapter's calls are held to."""
        library, versions = baseline_of(form), self._versions or installed_versions()
        return f"{form.adapter} of {library} {versions.get(library)}"

    def remind(self, candidate: Candidate, baseline: str) -> None:
        if failure := self.find(candidate.digest, baseline):
            kept_off.add((candidate.name, "failed_check"))
            warn_once(
                f"solution {candidate.name} stays off against {baseline}: it failed a live check "
                f"on {failure.date}. `fib-apply explain` says more.",
                cause=failure.file_name,
            )

    def add(
        self, candidate: Candidate, baseline: str, definition: str, fault: str, saved_in: object
    ) -> None:
        """`saved_in` is the dataset that has the call's workload, if one took it."""
        failure = failed_here[candidate.digest, baseline] = Failure(
            solution=candidate.name,
            digest=candidate.digest,
            baseline=baseline,
            definition=definition,
            fault=fault,
            date=datetime.date.today(),
        )
        warn_once(
            f"solution {candidate.name} is switched off against {baseline}: on a call of "
            f"{definition}, {fault}. The caller got the original's result."
            + (f" Its workload is saved in {saved_in}." if saved_in else ""),
            cause=failure.file_name,
        )
        errors = []
        for folder in self.folders:
            try:
                files.write_atomic(folder / failure.file_name, files.dump(failure, indent=2))
            except OSError as error:
                errors.append(error)
        if len(errors) == len(self.folders):
            warn_once(
                f"a failed check could not be recorded ({summarise(errors[0])}), so each process "
                "must find it anew. Set FIB_CACHE_PATH to a folder that can be written."
            )

    @functools.cached_property
    def _stored(self) -> dict[tuple[str, str], Failure]:
        found = {}
        for folder in self.folders:
            with contextlib.suppress(OSError):
                for path in sorted(folder.glob("*.json")):
                    try:
                        failure = Failure.model_validate_json(files.read_document(path))
                    except (OSError, ValueError):
                        warn_once(f"{path} is not a record of a failed check, so it is ignored.")
                    else:
                        found[failure.digest, failure.baseline] = failure
        return found


class Bans:
    """A dataset's, read only once: ranks must not learn of a new one at different calls."""

    def __init__(self, dataset: Path | None) -> None:
        self.by_file: dict[Path, Ban] = {}
        if not dataset or not os.path.lexists(dataset / BANS):
            return
        try:
            for path in sorted((dataset / BANS).iterdir()):
                if path.suffix.lower() == ".json" and not path.name.startswith("."):
                    self.by_file[path] = _read_ban(path)
        except OSError as error:
            warn_once(f"the bans in {dataset} are not in force: {summarise(error)}")

    def on(self, solution: str) -> dict[Path, Ban]:
        names = (solution, files.safe_name(solution))
        return {path: ban for path, ban in self.by_file.items() if ban.solution in names}

    def objection(self, solution: str) -> str:
        return ranges.BANNED.objection if self.by_file and self.on(solution) else ""

    def remind(self, solution: str) -> None:
        for ban in self.on(solution).values():
            kept_off.add((solution, "banned"))
            warn_once(f"solution {ban}", cause=f"ban {solution}")


def write_ban(dataset: Path, ban: Ban) -> Path:
    return files.write_new(dataset, Path(BANS, f"{files.safe_name(ban.solution)}.json"), ban)


def _read_ban(path: Path) -> Ban:
    """Damage must not lift a ban, so then the file's name says whose it is."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():  # opening a pipe would never return
            return Ban.model_validate_json(files.read_document(path))
    return Ban(solution=path.stem, reason=f"{path} cannot be read")


def fallback_baseline(definition: str, function: Callable[..., Any]) -> str:
    """What `apply` holds a solution to. A function's version is its code and constants."""
    facts = repr([*_facts(function, depth=3)])
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{name} (code {hashlib.sha256(facts.encode()).hexdigest()[:8]}) as {definition}"


def _facts(value: Any, depth: int) -> Iterator[object]:
    parts: list[Any] = []
    if isinstance(value, int | float | str | bytes | None):
        yield value
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_names
        parts = [*value.co_consts]
    elif isinstance(value, tuple):
        parts = [*value]
    elif depth and callable(value):
        depth -= 1
        if isinstance(value, functools.partial):
            parts = [value.func, value.args, *value.keywords.values()]
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            used = inspect.getclosurevars(function)
            # Of the globals only functions: a variable may have any value at the first call.
            helpers = sorted((name, x) for name, x in used.globals.items() if inspect.isfunction(x))
            parts = [function.__code__, function.__defaults__, *used.nonlocals.values(), *helpers]
        elif not inspect.isbuiltin(value):
            parts = [getattr(type(value), "forward", type(value).__call__)]
    for part in parts:
        yield from _facts(part, depth)
