"""Many processes, however they were started, share one dataset."""

import contextlib
import signal

import pytest

import fib_apply
from fib_apply.data import TraceSet
from tests.reliability.processes import FORK, PATIENCE_SECONDS, child
from tests.tracing.calls import Decoder, norm_inputs, on_the_cpu_back_end
from tests.tracing.written import counts, page_table, workloads

pytestmark = on_the_cpu_back_end
SPAWNING = """
import multiprocessing
import fib_apply

def work():
    import fib_apply.cpu_backend
    fib_apply.cpu_backend.install()
    import flashinfer
    from tests.tracing.calls import norm_inputs
    flashinfer.rmsnorm(*norm_inputs(3))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=work).start()
"""


def test_eight_ranks_write_each_workload_once_under_a_reader(flashinfer, dataset_path):
    def rank(number):
        fib_apply.enable_tracing()  # and never disabled: the exit must finish the writing
        together.wait(PATIENCE_SECONDS)
        for step in range(12):
            rows = 1 + (step + number) % 12
            flashinfer.rmsnorm(*norm_inputs(rows))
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
def test_a_spawned_child_traces(python, dataset_path, tmp_path):
    (tmp_path / "app.py").write_text(SPAWNING)
    result = python("-B", tmp_path / "app.py", FIB_ENABLE_TRACING="1")
    assert "fib_apply:" not in result.stderr
    assert counts(dataset_path, "rmsnorm_h128") == [{"calls": 1}]


def test_signal_handlers_are_left_alone(flashinfer, dataset_path):
    def handlers():
        return {number: signal.getsignal(number) for number in signal.valid_signals()}

    before = handlers()
    with fib_apply.enable_apply(), fib_apply.enable_tracing() as tracing:
        flashinfer.rmsnorm(*norm_inputs())
        tracing.flush()
        assert handlers() == before and workloads(dataset_path)
    assert handlers() == before
