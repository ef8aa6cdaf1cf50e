"""flashinfer's ROCm port: an imitation always, and the real releases if `ports` is given them."""

import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.rocm import ports

PORTS = [
    pytest.param((None, False), id="imitation"),
    pytest.param((None, True), id="imitation-custom-ops", marks=pytest.mark.exhaustive),
    *(pytest.param((tree, False), id=tree.name) for tree in ports.SOURCES),
    *(pytest.param((tree, True), id=f"{tree.name}-custom-ops") for tree in ports.SOURCES),
]
# Read, since only the port's process may import that file.
SOURCE = Path(__file__).with_name("port_checks.py").read_text()
CHECKS = re.findall(r"^def check_(\w+)", SOURCE, re.MULTILINE)


@pytest.fixture(scope="module", params=PORTS)
def process(request, tmp_path_factory):
    (tree, custom_ops), folder = request.param, tmp_path_factory.mktemp("port")
    if tree:
        ports.assemble(folder, tree)
    else:
        ports.imitate(folder)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, ports.enter, (folder, custom_ops)) as pool:
        yield pool


def run_check(name):
    """Imported by name, since that imports flashinfer: only the port's process may."""
    return getattr(importlib.import_module("tests.rocm.port_checks"), f"check_{name}")()


@pytest.mark.parametrize("check", CHECKS)
def test_port(process, check):
    if why_not := process.submit(run_check, check).result():
        pytest.skip(why_not)
