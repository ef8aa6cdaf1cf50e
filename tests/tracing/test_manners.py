"""What tracing costs the application, and what it must leave alone."""

import ast
import threading

import pytest
import torch

import fib_apply
from fib_apply.data import TraceSet, reader
from tests.data import samples
from tests.tracing.calls import Decoder, norms, on_the_cpu_back_end
from tests.tracing.written import page_table, workloads

pytestmark = on_the_cpu_back_end


@pytest.fixture
def listed(monkeypatch):
    """The files that have been listed, by any scan."""
    paths, walk = [], reader.walk

    def counting(*arguments):
        paths.extend(found := walk(*arguments))
        return found

    monkeypatch.setattr(reader, "walk", counting)
    monkeypatch.setattr(reader, "_BURST_SECONDS", 600)  # however busy the machine
    return paths


def test_the_work_of_tracing_definitions_is_linear(dataset_path, listed):
    with fib_apply.enable_tracing():
        for width in range(1, 201):
            norms(1, width=8 * width)
    assert len(workloads(dataset_path)) == 200
    assert len(listed) < 10 * 200  # a scan for each would list 19,900


def test_writers_that_take_turns_store_each_name_once(dataset_path, listed):
    writers = [TraceSet.from_path(dataset_path) for _ in range(2)]
    for number in range(100):
        definition = samples.definition(name=f"d{number}")
        assert [each.add_definition(definition) for each in writers] == [True, False]
        for each in writers:
            each.add_solution(samples.solution(name=f"s{number}", definition=definition.name))
    assert len([*dataset_path.rglob("*.json")]) == 200 and len(listed) < 10 * 400


def test_the_tracers_thread_builds_no_syntax_tree(dataset_path, monkeypatch):
    """On Python 3.11.7 that can raise SystemError in a thread where Triton is parsing a kernel."""
    threads, parse = set(), ast.parse

    def noting(*arguments, **options):
        threads.add(threading.current_thread())
        return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", noting)
    for rows in (1, 2):
        with fib_apply.enable_tracing():
            norms(rows)
            Decoder().step(5)
    assert len(workloads(dataset_path)) == 2 and threads <= {threading.current_thread()}


def test_tracing_uses_neither_random_numbers_nor_the_default_device(flashinfer, dataset_path):
    q, k = torch.randn(2, 6, 128, dtype=torch.bfloat16)
    positions, cache = torch.arange(6, dtype=torch.int32), torch.randn(6, 64)
    before = torch.get_rng_state()
    with fib_apply.enable_tracing(), torch.device("meta"):
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 64, cache)
    assert torch.get_rng_state().equal(before)
    ((workload,),) = workloads(dataset_path).values()
    stored = page_table(dataset_path, workload)["positions"]
    assert len(stored) == 6 and len({*stored}) > 1
