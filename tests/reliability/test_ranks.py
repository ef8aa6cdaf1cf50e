"""Many processes and threads share one dataset."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import fib_apply
from fib_apply.data import TraceSet
from tests.reliability.processes import FORK, PATIENCE_SECONDS, child
from tests.tracing.calls import Decoder, norms, on_the_cpu_back_end
from tests.tracing.written import calls_by_size, counts, page_table, workloads

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("flashinfer")]


def test_eight_ranks_write_each_workload_once_under_a_reader(dataset_path):
    def rank(number):
        fib_apply.enable_tracing()  # and never disabled: the exit must finish the writing
        together.wait(PATIENCE_SECONDS)
        for step in range(12):
            rows = 1 + (step + number) % 12
            norms(rows)
            Decoder().step(*[5] * rows)

    together = FORK.Barrier(8)
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(child(rank, number)) for number in range(8)]
        while running := [each for each in ranks if each.is_alive()]:
            for traces in TraceSet.from_path(dataset_path).workloads.values():  # as `run` does
                for workload in (each.workload.model_dump() for each in traces):
                    table = page_table(dataset_path, workload)
                    assert not table or len(table["kv_indptr"]) == workload["axes"]["len_indptr"]
            running[0].join(0.1)
    assert [each.exitcode for each in ranks] == [0] * 8
    assert not TraceSet.from_path(dataset_path).problems
    written = [counts(dataset_path, name) for name in workloads(dataset_path)]
    assert written == [[{"calls": 8}] * 12] * 2


@pytest.mark.slow
def test_ranks_that_are_forked_after_tracing_has_begun(python, tmp_path):
    """By FIB_ENABLE_TRACING alone, with the dataset at the default path."""
    program = """
        import multiprocessing, os
        import fib_apply.cpu_backend
        fib_apply.cpu_backend.install()
        from tests.tracing.calls import Decoder, norms

        def rank():
            together.wait()
            norms(*range(1, 21))
            Decoder().step(7, 8)

        norms(1)
        os.chdir("/")
        context = multiprocessing.get_context("fork")
        together = context.Barrier(3)
        for _ in range(3):
            context.Process(target=rank).start()
        """
    result = python(program, HOME=tmp_path, FIB_DATASET_PATH="", FIB_ENABLE_TRACING="1")
    root = tmp_path / ".cache/flashinfer_bench/dataset"
    assert "fib_apply:" not in result.stderr and "Traceback" not in result.stderr
    assert not TraceSet.from_path(root).problems
    assert calls_by_size(root) == {1: 4} | dict.fromkeys(range(2, 21), 3)
    assert counts(root, "gqa_paged_decode_h4_kv2_d64_ps4") == [{"calls": 3}]
    assert [len(list(root.rglob(each))) for each in ("definitions/*/*", "*.safetensors")] == [2, 1]


def test_threads_that_trace_together_write_each_workload_once(dataset_path, caplog):
    with fib_apply.enable_tracing(), ThreadPoolExecutor(4) as pool:
        list(pool.map(norms, sorted([*range(1, 11)] * 4)))
    assert calls_by_size(dataset_path) == dict.fromkeys(range(1, 11), 4) and not caplog.messages


def test_signal_handlers_are_left_alone(dataset_path):
    def handlers():
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    before = handlers()
    with fib_apply.enable_apply(), fib_apply.enable_tracing() as tracing:
        norms(2)
        tracing.flush()
        assert handlers() == before and workloads(dataset_path)
    assert handlers() == before
