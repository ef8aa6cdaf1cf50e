"""flashinfer's ROCm port: an imitation always, and the real releases if `ports` is given them."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.rocm import ports

PORTS = [
    pytest.param((None, False), id="imitation"),
    pytest.param((None, True), id="imitation-custom-ops", marks=pytest.mark.exhaustive),
    *(pytest.param((tree, False), id=tree.name) for tree in ports.SOURCES),
    *(pytest.param((tree, True), id=f"{tree.name}-custom-ops") for tree in ports.SOURCES),
]
CHECKS = [
    "the_three_commands",
    "every_way_into_decode_is_substituted",
    "the_rest_of_a_layer_is_substituted",
    "sampling_is_substituted",
    "uninstall_restores_the_aliased_module",
    "aiters_decode_is_a_form_of_its_own",
    "aiters_prefill_is_a_form_of_its_own",
    "mla_is_served_where_it_calls_aiter",
    "an_e4m3fn_cache_is_declined",
    "custom_ops_compile_as_they_did",
    "what_the_port_rejects_is_still_rejected",
]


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
