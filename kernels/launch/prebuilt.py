"""The binaries that `freeze` puts into a dataset: one archive for each kind of machine.

They are unpacked into this machine's caches, since Triton finds a kernel's files by absolute paths
and writes beside them. Triton is imported only if the dataset has binaries.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import sysconfig
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path

import orjson
import torch

from fib_apply import hardware, settings
from fib_apply.data import files
from fib_apply.log import summarise, warn_once

FOLDER, _MACHINE, _GROUP = "binaries", "machine.json", "__grp__"
# An entry of Triton's cache or a marker, and a compiled solution's library.
_MEMBER = re.compile(r"(triton|solutions/fib_solution_\w+)/\w+/\w[\w.+-]*")
_archives: dict[Path, list[Path]] = {}  # by dataset
_lock = threading.Lock()


def offer(root: Path | None) -> None:
    """Have `install` use this dataset's."""
    with contextlib.suppress(OSError):  # which reading its evidence reports
        if root and (found := sorted((root / FOLDER).glob("*.zip"))):
            _archives[root] = found


def install() -> None:
    """Once for each place of Triton's cache, which a server may move as it starts."""
    with _lock:
        for root in [*_archives]:
            try:
                _install(root, os.path.abspath(importlib.import_module("triton").knobs.cache.dir))
            except Exception as error:
                _ignore(root, f"they cannot be unpacked: {summarise(error)}")


def pack(output: Path) -> tuple[Path, int]:
    """All that this process's caches hold. Returns the archive, and its number of binaries."""
    here, (entries, libraries) = _machine(), _caches().values()
    digest = hashlib.sha256(orjson.dumps(here)).hexdigest()[:8]
    path = output / FOLDER / f"{here['the GPU']}-{digest}.zip"
    path.parent.mkdir(exist_ok=True)
    members = {f"triton/{x.relative_to(entries)}": x for x in entries.glob("*/*")}
    members |= {f"solutions/{x.relative_to(libraries)}": x for x in libraries.glob("*/*/*.so")}
    members = {name: x for name, x in members.items() if _is_needed(name) and x.is_file()}
    with zipfile.ZipFile(partial := path.with_suffix(".tmp"), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MACHINE, orjson.dumps(here))
        for name, file in sorted(members.items()):
            if _GROUP in name:
                paths = orjson.loads(file.read_bytes())["child_paths"]
                archive.writestr(name, orjson.dumps([*filter(_is_needed, paths)]))
            else:
                archive.write(file, name)
    return partial.rename(path), sum(_GROUP in x or x.startswith("solutions/") for x in members)


@functools.cache
def _install(root: Path, cache: str) -> None:
    here, differences = _machine(), []
    for path in _archives[root]:
        with zipfile.ZipFile(path) as archive:
            then = orjson.loads(archive.read(_MACHINE))
            if then == here:
                return _unpack(archive, _caches() | {"triton": Path(cache)})
        differences.append(
            [f"{n} was {then.get(n)}, is {x}" for n, x in here.items() if then.get(n) != x]
        )
    _ignore(root, min(differences, key=len)[0])


def _unpack(archive: zipfile.ZipFile, caches: Mapping[str, Path]) -> None:
    """A marker vouches for an entry, and a group file for its files, so those come last."""
    names = filter(_MEMBER.fullmatch, archive.namelist())
    for name in sorted(names, key=lambda x: (x.startswith("triton/fib_apply/"), _GROUP in x)):
        cache, _, rest = name.partition("/")
        if not (target := caches[cache] / rest).exists():
            content = archive.read(name)
            if _GROUP in name:
                paths = {each: str(target.with_name(each)) for each in orjson.loads(content)}
                content = orjson.dumps({"child_paths": paths})
            files.write_atomic(target, content)


def _ignore(root: Path, cause: str) -> None:
    del _archives[root]
    warn_once(
        f"the binaries in {root} are ignored, since {cause}. Kernels are built here instead, while "
        "the originals serve. Run `fib-apply freeze` in this image and on this GPU model."
    )


def _is_needed(name: str) -> bool:
    return not name.endswith((".source", ".lock"))


def _caches() -> dict[str, Path]:
    entries = Path(importlib.import_module("triton").knobs.cache.dir)
    return {"triton": entries, "solutions": settings.cache_path() / "fib_apply"}


def _machine() -> dict[str, str]:
    """All that the names of Triton's entries depend on, with the plainest causes first."""
    import triton

    from fib_apply.kernels.launch import precompile

    build = [precompile.triton_key(), triton._C.libtriton.get_cache_invalidating_env_vars()]
    build += [triton.__file__] * bool(torch.version.hip)  # AMD's options hold libraries' paths
    return {
        "the GPU": hardware.identify(hardware.default_index()).model,
        "Triton": triton.__version__,
        "Python": sysconfig.get_config_var("SOABI"),
        "the digest of fib_apply's kernels": precompile.code_digest()[:12],
        "the digest of Triton's build and settings": hashlib.sha256(
            repr(build).encode()
        ).hexdigest()[:12],
    }


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
