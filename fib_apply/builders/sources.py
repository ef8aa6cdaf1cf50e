"""A solution's sources as files in the cache."""

from pathlib import Path

from fib_apply import settings
from fib_apply.data import Solution, files


def folder_of(solution: Solution) -> Path:
    return settings.cache_path() / "fib_apply" / f"fib_solution_{solution.digest[:24]}"


def write_sources(solution: Solution, folder: Path) -> list[Path]:
    paths = []
    for source in solution.sources:
        path, content = files.path_inside(folder, source.path), source.content.encode()
        if not path.is_file() or path.read_bytes() != content:
            files.write_atomic(path, content)
        paths.append(path)
    return paths
