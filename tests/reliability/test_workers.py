"""A process that ends without its exit handlers loses nothing that it traced."""

import contextlib
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import fib_apply
from fib_apply import settings
from fib_apply.cli import main
from fib_apply.data import TraceSet, files, trace_set
from tests.records import ones, store
from tests.reliability.processes import FORK, PATIENCE_SECONDS, child, in_child
from tests.tracing.calls import Decoder, norms, on_the_cpu_back_end
from tests.tracing.written import calls_by_size, counts, page_table, workloads

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("flashinfer")]
DECODE = "gqa_paged_decode_h4_kv2_d64_ps4"
PROGRAM = """
import multiprocessing, sys
import fib_apply

def work():
    import fib_apply.cpu_backend
    fib_apply.cpu_backend.install()
    from tests.tracing.calls import norms
    for rows in range(1, 41):
        norms(*[rows] * rows)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    if sys.argv[2] == "pool":
        with context.Pool(1) as pool:
            pool.apply(work)
    else:
        context.Process(target=work).start()
"""
FORTY = {rows: rows for rows in range(1, 41)}


def norm(rows):
    norms(*[rows] * rows)


def norm_and_vanish(sizes):
    for rows in sizes:
        norm(rows)
    os._exit(0)


def journals(root):
    return [each for each in settings.journals() if (each / "dataset").resolve() == root]


def exit_code_of(function):
    with child(function) as process:
        process.join(PATIENCE_SECONDS)
        return process.exitcode


def test_a_pool_that_terminates_its_workers(dataset_path):
    with fib_apply.enable_tracing(), FORK.Pool(2) as pool:
        pool.map(norm, FORTY)
    assert calls_by_size(dataset_path) == FORTY and not journals(dataset_path)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fork pool", "spawn pool", "forkserver pool", "spawn process"])
def test_a_program_that_only_imports_us_and_has_a_worker(python, dataset_path, tmp_path, way):
    (tmp_path / "app.py").write_text(PROGRAM)
    result = python("-B", tmp_path / "app.py", *way.split(), FIB_ENABLE_TRACING="1")
    assert "fib_apply:" not in result.stderr and "Traceback" not in result.stderr
    assert calls_by_size(dataset_path) == FORTY and not journals(dataset_path)


def test_an_executor_whose_worker_dies(dataset_path):
    with fib_apply.enable_tracing(), ProcessPoolExecutor(2, FORK) as pool:
        list(pool.map(norm, range(1, 31)))
        assert pool.submit(norm_and_vanish, range(31, 41)).exception()
    assert calls_by_size(dataset_path) == FORTY


@pytest.mark.parametrize("code", [3, -signal.SIGTERM, -signal.SIGKILL])
def test_a_process_that_never_got_to_write(dataset_path, code):
    def application():
        fib_apply.enable_tracing()
        for rows in FORTY:
            norm(rows)
        decoder = Decoder(graph_rows=2)
        decoder.step(1, 1)
        tables = [decoder.plan(30, 31) for _ in range(3)]
        theirs.send(tables[0])
        for _ in range(5):
            fib_apply.apply("scale_w4")(lambda x, factor: x)(ones(2), float("inf"))
        if code < 0:
            os.kill(os.getpid(), -code)
        os._exit(code)

    store(dataset_path)
    ours, theirs = FORK.Pipe()
    with files.locked(dataset_path):
        assert exit_code_of(application) == code
    assert not workloads(dataset_path)
    for _ in range(2):
        assert main(["validate"]) == 0
        assert calls_by_size(dataset_path) == FORTY
    assert calls_by_size(dataset_path, "scale_w4") == {2: 5}
    assert counts(dataset_path, DECODE) == [{"calls": 1}, {"replays": 3}]
    assert page_table(dataset_path, workloads(dataset_path)[DECODE][1]) == ours.recv()


@pytest.mark.parametrize("renamed", [False, True])
def test_a_kill_while_counts_are_stored_counts_each_call_once(dataset_path, renamed):
    def application():
        def die(temporary, path, replace=os.replace):
            if renamed:
                replace(temporary, path)
            os._exit(9)

        tracing = fib_apply.enable_tracing()
        norm(3)
        tracing.flush()
        with files.locked(dataset_path):
            norm(3)
            os.replace = die
        tracing.flush()

    assert exit_code_of(application) == 9
    TraceSet.from_path(dataset_path)
    assert calls_by_size(dataset_path) == {3: 6} and not [*dataset_path.rglob("*.tmp")]


def test_the_applications_own_handler_decides_how_it_ends(dataset_path):
    def application():
        signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
        fib_apply.enable_tracing()
        norm(3)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(PATIENCE_SECONDS)

    assert exit_code_of(application) == 42
    TraceSet.from_path(dataset_path)
    assert calls_by_size(dataset_path) == {3: 3}


def test_threads_lose_no_count(dataset_path):
    def application():
        sys.setswitchinterval(1e-6)
        before = fib_apply.stats()["misses"]
        with fib_apply.enable_apply(), fib_apply.enable_tracing(), ThreadPoolExecutor(4) as pool:
            list(pool.map(norm, [20] * 40))
        return fib_apply.stats()["misses"] - before

    assert in_child(application) == 800 and calls_by_size(dataset_path) == {20: 800}


def test_without_room_for_a_journal_tracing_still_works(
    dataset_path, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(settings, "journal_places", lambda: [str(tmp_path / "absent")])
    with fib_apply.enable_tracing():
        norm(3)
    assert calls_by_size(dataset_path) == {3: 3} and not caplog.messages


def test_a_journal_that_nobody_claims_is_removed_after_a_week(dataset_path, tmp_path):
    def application():
        fib_apply.enable_tracing()
        norm_and_vanish([1])

    exit_code_of(application)
    (journal,) = journals(dataset_path)
    for days, kept in ((6, True), (8, False)):
        os.utime(journal, (0, time.time() - days * 24 * 3600))
        trace_set.recover(tmp_path / "another")
        assert journal.exists() is kept


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("obstacle", ["lock", "disk"])
def test_no_fork_or_call_waits_for_the_dataset(dataset_path, monkeypatch, obstacle):
    """The obstacle stays until the application has finished, so any wait would be for ever."""

    def application():
        def stall(*arguments, real=os.open):
            if ".fib_apply.lock" in str(arguments[0]):
                reached.set()
                while obstacle == "disk":
                    time.sleep(1)
            return real(*arguments)

        os.open = lambda *arguments, **_: stall(*arguments)
        fib_apply.enable_tracing()
        norm(1)
        reached.wait(PATIENCE_SECONDS)
        norm(2)
        if not os.fork():
            os._exit(0)
        os._exit(os.wait()[1])

    monkeypatch.setattr("fib_apply.tracing.tracer.PATIENCE_SECONDS", 2 * PATIENCE_SECONDS)
    reached = FORK.Event()
    with files.locked(dataset_path) if obstacle == "lock" else contextlib.nullcontext():
        assert exit_code_of(application) == 0
    TraceSet.from_path(dataset_path)
    assert calls_by_size(dataset_path) == {1: 1, 2: 2}


def test_an_exit_leaves_its_calls_for_later_if_the_dataset_is_locked(dataset_path, monkeypatch):
    def application():
        fib_apply.enable_tracing()
        norm(3)

    monkeypatch.setattr(settings, "EXIT_SECONDS", 0.05)
    monkeypatch.setattr("fib_apply.tracing.tracer.STALL_SECONDS", 2 * PATIENCE_SECONDS)
    with files.locked(dataset_path):
        assert exit_code_of(application) == 0
    with fib_apply.enable_tracing():
        norm(3)
    assert calls_by_size(dataset_path) == {3: 6}
