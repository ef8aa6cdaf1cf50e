"""Tests run on the GPU if there is one, and otherwise on the CPU back end."""

import logging
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
CORPUS = CHECKOUT.parent / "shared" / "corpus"
STAND_INS = CHECKOUT / "tests" / "servers" / "stand_ins"
sys.path.append(str(STAND_INS))  # last, so that an installed vLLM or aiter takes their place

for name in [name for name in os.environ if name.startswith("FIB_")]:
    del os.environ[name]
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tensors are small, and the workers many


def pytest_configure():
    import torch

    from fib_apply import cpu_backend

    if not torch.cuda.is_available():
        cpu_backend.install()


@pytest.fixture(autouse=True)
def dataset_path(tmp_path, monkeypatch):
    """Where FIB_DATASET_PATH points, so that no test sees the user's own. It does not exist yet."""
    monkeypatch.setenv("FIB_DATASET_PATH", str(tmp_path / "dataset"))
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path / "cache"))
    return tmp_path / "dataset"


@pytest.fixture(autouse=True)
def _forget_failures():
    """In a process, a warning is logged once, and a failed solution stays off."""
    from fib_apply import log
    from fib_apply.evidence import failures

    log._reported.clear()
    log.logger.setLevel(logging.NOTSET)  # `fib-apply run` sets it
    failures.switched_off.clear()
    failures.failed_here.clear()
    failures.kept_off.clear()


@pytest.fixture(autouse=True)
def _switch_off_afterwards():
    """Commands leave apply switched on, since their process is about to end."""
    from fib_apply.dispatch import active

    before = len(active.choosers)
    yield
    if active.choosers[before:]:
        del active.choosers[before:]
        active.refresh()


@pytest.fixture
def unchecked(monkeypatch):
    """For tests that tell by a result which solution has served: those are wrong on purpose."""
    import torch

    from fib_apply.apply.runtime import ApplyRuntime
    from fib_apply.dispatch import probation, safeguards

    monkeypatch.setattr(safeguards, "Checks", lambda: probation.Checks(passed=True, blanks_left=0))
    if (
        torch.cuda.is_available()
    ):  # nor may a first call warm up the original, or a build be awaited
        monkeypatch.setattr(ApplyRuntime, "safeguards", None)


@pytest.fixture
def flashinfer():
    import flashinfer
    import torch

    torch.manual_seed(0)
    return flashinfer


@pytest.fixture
def trusted_plans(monkeypatch):
    """Lets MLA and fa3 calls into graphs."""
    monkeypatch.setenv("FIB_TRUST_PLAN", "1")


@pytest.fixture
def stock(flashinfer):
    """flashinfer without the adapters. The test may change it through the value, a MonkeyPatch."""
    import fib_apply

    fib_apply.uninstall()
    with pytest.MonkeyPatch.context() as changes:
        yield changes
        fib_apply.uninstall()
    fib_apply.install()


@pytest.fixture(scope="session")
def corpus():
    if not CORPUS.is_dir():
        pytest.skip("the public corpus is not beside this checkout")
    return CORPUS


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """`python(source_or_flag, *arguments, **environment)` runs a real process and captures it."""
    folder = tmp_path_factory.mktemp("cwd")
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.getenv("PYTHONPATH")]))

    def run(first, *arguments, check=True, **variables):
        head = [first] if first.startswith("-") else ["-c", textwrap.dedent(first)]
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        result = subprocess.run(
            [sys.executable, *head, *map(str, arguments)],
            cwd=folder,
            env={name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert not check or result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def installed(python, tmp_path_factory):
    """A folder that holds a built wheel, unpacked, and so its entry points."""
    pytest.importorskip("setuptools", minversion="77")
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("fib_apply", "adapters", "kernels"):
        shutil.copytree(CHECKOUT / name, source / name, symlinks=True)
    (source / "dataset").mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    build = "import os, sys, setuptools.build_meta as b; os.chdir(sys.argv[1]); b.build_wheel('.')"
    python(build, source)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site
