"""Workers that share a GPU. Processes that append to one file show who ran when."""

import multiprocessing
import os
import signal

import pytest

import fib_apply
from fib_apply import settings
from fib_apply.bench.harness import turns
from fib_apply.bench.scheduling.workers import LocalWorker
from fib_apply.report.terminal import run_and_report
from tests.tracing.calls import norms, on_the_cpu_back_end

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def work(folder, name, everyone, timings):
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    with turns.sharing(str(folder)):
        everyone.wait()
        for _ in range(timings):
            for _ in range(2000):
                os.write(log, name)
            with turns.alone(), turns.alone():
                os.write(log, b"[")
                for _ in range(2000):
                    os.write(log, name.upper())
                os.write(log, b"]")
        while not timings and not (folder / "done").exists():  # and never asks for a turn
            os.write(log, name)


def test_nobody_else_runs_during_a_timing(tmp_path):
    everyone = FORK.Barrier(3)
    workers = [
        FORK.Process(target=work, args=(tmp_path, name, everyone, timings), daemon=True)
        for name, timings in [(b"a", 10), (b"b", 10), (b"c", 0)]
    ]
    for each in workers:
        each.start()
    for each in workers[:2]:
        each.join(60)
    (tmp_path / "done").touch()
    workers[2].join(60)
    assert [each.exitcode for each in workers] == [0, 0, 0]
    log = (tmp_path / "log").read_text()
    timings = [each.partition("]")[0] for each in log.split("[")[1:]]
    assert sorted(timings) == ["A" * 2000] * 10 + ["B" * 2000] * 10 and "c" in log


def die_while_timing(folder):
    with turns.sharing(str(folder)), turns.alone():
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_frees_the_gpu(tmp_path):
    jobs = [(die_while_timing, [tmp_path]), (work, [tmp_path, b"a", FORK.Barrier(1), 1])]
    for (target, arguments), status in zip(jobs, (-signal.SIGKILL, 0), strict=True):
        process = FORK.Process(target=target, args=arguments, daemon=True)
        process.start(), process.join(60)
        assert process.exitcode == status


@pytest.mark.exhaustive
@on_the_cpu_back_end
def test_workers_that_take_turns_measure_everything(flashinfer, dataset_path, tmp_path):
    with fib_apply.enable_tracing():
        for width in (32, 64, 96):
            norms(2, width=width)
    workers = [LocalWorker(**{settings.TURNS: str(tmp_path)}) for _ in range(2)]
    results = run_and_report(dataset_path, workers=workers)
    assert [(each.sizes, each.remark) for _, each in results] == [(3, "")] * 3
    assert (tmp_path / "room").exists()
