"""What a failure's log says: the error, where it arose, and how to meet it again."""

import shlex
import traceback
from collections.abc import Iterator

from fib_apply.bench.config import BenchmarkConfig
from fib_apply.bench.scheduling.jobs import Point
from fib_apply.bench.scheduling.messages import Label
from fib_apply.builders.sources import folder_of
from fib_apply.data import Solution
from fib_apply.log import summarise

LONGEST_LOG = 8000
_INPUT = "\nInput: "


def in_full(error: BaseException) -> str:
    """A compiler's output is many lines."""
    return f"{type(error).__name__}: {error}"[:LONGEST_LOG].encode(errors="replace").decode()


def advice(label: Label, point: Point, occasion: str, seed: int, config: BenchmarkConfig) -> str:
    """The last lines of a log. They name no folder, since a dataset is moved and shared."""
    sizes = ", ".join(f"{axis}={size}" for axis, size in point.workload.axes.items())
    settings = {**config.tolerances}
    if config.num_trials != BenchmarkConfig.num_trials:
        settings["num_trials"] = config.num_trials
    words = [
        *("fib-apply", "run", "--local", ".", "--no-save-results"),
        *(f"--definitions={label.definition}", f"--solutions={label.solution}"),
        *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()),
        f"--replay={seed}:{point.workload.uuid}",
    ]
    return (
        f"{_INPUT}{sizes or 'the workload'}{occasion and ', '}{occasion}"
        f"\nReplay it in the dataset's folder: {shlex.join(words)}"
    )


def shortened(log: str) -> str:
    """The error on one line, and the advice in full."""
    error, start, rest = log.partition(_INPUT)
    return " ".join(error.split())[:300] + start + rest


def authors_line(error: BaseException, solution: Solution) -> str:
    """A line for a log, if the error arose in the solution's files: the innermost place."""
    texts = {source.path: source.content.splitlines() for source in solution.sources}
    folder, places = f"{folder_of(solution)}/", []
    for each in _causes(error):
        for frame, line in traceback.walk_tb(each.__traceback__):
            places.append((frame.f_code.co_filename.removeprefix(folder), line))
        if isinstance(each, SyntaxError):
            places.append(((each.filename or "").removeprefix(folder), each.lineno or 0))
        places += _compiled_at(each, texts)
    *_, cause = _causes(error)
    own = [(path, n) for path, n in places if 0 < (n or 0) <= len(texts.get(path, ()))]
    if not own:
        return ""
    path, line = own[-1]
    # Triton's own message begins with a long excerpt, and may not name the cause at all.
    reason = getattr(cause, "error_message", "") or ("" if cause is error else summarise(cause))
    return f"\nAt {path}:{line}: {texts[path][line - 1].strip()}{reason and f' ({reason})'}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _compiled_at(error: BaseException, texts: dict[str, list[str]]) -> list[tuple[str, int]]:
    """Triton's compiler counts lines from the `def` of a function, whose text it holds."""
    source, line = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", 0)
    if not (isinstance(source, str) and line):
        return []
    body = [each.strip() for each in source.splitlines()]
    return [
        (path, start + line)
        for path, lines in texts.items()
        for start in range(len(lines))
        if [each.strip() for each in lines[start : start + len(body)]] == body
    ]
