"""When autotuning pauses, and for what. Evidence with chosen timings stands in for the worker."""

import os
import threading

import pytest
import torch

import fib_apply
from fib_apply import hardware
from fib_apply.autotune import measuring
from fib_apply.autotune.due import TracedCalls
from fib_apply.autotune.runtime import AutotuneRuntime
from fib_apply.autotune.sharing import Claims
from tests.attention import Problem
from tests.evidence.measured import KERNEL, Dataset
from tests.tracing.calls import norms, on_the_cpu_back_end

pytestmark = on_the_cpu_back_end
CPU = hardware.CPU_INDEX


class Graph:
    def replay(self):
        return "replayed"


@pytest.fixture
def start(flashinfer, monkeypatch):
    """Begins one start of an application, and ends the one before it."""
    monkeypatch.setenv("FIB_AUTOTUNE", "1")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (Graph,), {}))
    running = []

    def stop():
        while running:
            running.pop().stop()

    def start():
        stop()
        running.append(fib_apply.enable_apply())
        running.append(AutotuneRuntime(running[0]).__enter__())
        return running[-1]

    yield start
    stop()


@pytest.fixture
def pauses(dataset_path, monkeypatch):
    """For each, the rows that it was to measure, by definition. The norm then wins at those."""
    found = []

    def run(self, driver, survey, due, claims):
        found.append({n: (x.least_rows, x.workloads[0].call.size.rows) for n, x in due.items()})
        if rows := found[-1].get("rmsnorm_h128"):
            Dataset(dataset_path).measure(KERNEL, *rows, config={"num_warps": 1})

    monkeypatch.setattr(measuring.Measurer, "_run", run)
    return found


def norm(rows, width=128):
    """Whether the call is substituted."""
    before = fib_apply.stats()["hits"]
    norms(rows, width=width)
    return fib_apply.stats()["hits"] > before


def test_one_pause_serves_a_whole_layer_and_the_smaller_batches(start, pauses):
    start()
    for _ in range(3):
        assert not pauses
        norm(4, 64), norm(4, 64), norm(4), norm(4, 32)
    assert pauses == [dict.fromkeys(["rmsnorm_h128", "rmsnorm_h32", "rmsnorm_h64"], (1, 4))]
    assert next(iter(pauses[0])) == "rmsnorm_h64"  # which is called most
    assert norm(4) and norm(1)
    assert not any(norm(4, 32) for _ in range(4)) and len(pauses) == 1


def test_a_call_made_once_waits_for_the_next_eager_one(start, pauses, monkeypatch):
    start()
    norm(4)
    with monkeypatch.context() as capture:
        capture.setattr(hardware, "capturing", lambda _: True)
        assert not any(norm(4) for _ in range(4)) and not pauses
    norm(2)
    assert len(pauses) == 1 and norm(2)


def test_what_still_waits_is_measured_before_the_first_replay(start, pauses):
    start()
    assert not norm(4) and torch.cuda.CUDAGraph().replay() == "replayed"
    assert len(pauses) == 1 and norm(4)


@pytest.mark.parametrize("ending", ["replay", "time"])
def test_later_calls_are_measured_as_the_next_start_begins(
    start, pauses, ending, monkeypatch, dataset_path
):
    Dataset(dataset_path).measure(KERNEL, 1, 2, config={"num_warps": 1})
    monkeypatch.setenv("FIB_AUTOTUNE_SECONDS", "0" if ending == "time" else "")
    start()
    assert norm(1)
    if ending == "replay":
        assert torch.cuda.CUDAGraph().replay() == "replayed"
        assert torch.cuda.CUDAGraph.replay is Graph.replay
    assert not any(norm(4) for _ in range(5)) and not pauses

    monkeypatch.delenv("FIB_AUTOTUNE_SECONDS")
    start()
    norm(1)
    assert pauses == [{"rmsnorm_h128": (2, 4)}] and norm(4)
    start()
    assert all(norm(4) for _ in range(5)) and len(pauses) == 1
    assert len(next(dataset_path.glob("workloads/*/*")).read_text().splitlines()) == 1


def test_what_was_measured_in_vain_is_not_tried_again(start, pauses, dataset_path):
    runtime = start()
    norm(4)
    runtime.flush()
    survey = TracedCalls(dataset_path, CPU)
    assert survey.due() and survey.give_up("rmsnorm_h128")
    start()
    assert not any(norm(4) for _ in range(4)) and not pauses


@pytest.mark.parametrize("obstacle", ["cannot write to", "needs 2 GiB of free GPU memory"])
def test_it_says_why_it_cannot(start, pauses, obstacle, monkeypatch, tmp_path, caplog):
    if "write" in obstacle:
        (tmp_path / "file").touch()
        monkeypatch.setenv("FIB_DATASET_PATH", str(tmp_path / "file" / "dataset"))
    else:
        monkeypatch.setattr(measuring, "_free_bytes", lambda _: 1 << 30)
    start()
    assert not any(norm(4) for _ in range(5)) and not pauses
    assert [obstacle in each for each in caplog.messages if "unchanged" in each] == [True]


def test_a_rank_that_pauses_alone_stops_before_a_collective_times_out(start, monkeypatch, caplog):
    stopped = threading.Event()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(measuring, "USUAL_TIMEOUT", 0.4)
    monkeypatch.setattr(measuring.Measurer, "_measure", lambda *_: stopped.wait(60))
    monkeypatch.setattr(measuring.Measurer, "_stop_workers", lambda _: stopped.set())
    runtime = start()
    assert not any(norm(4) for _ in range(5))
    assert "lest a collective time out" in caplog.text
    assert not runtime._measurers[os.getpid()].is_open()


def test_a_definition_is_measured_by_one_rank_unless_that_one_fails(dataset_path):
    first, second = Claims(dataset_path, "gpu"), Claims(dataset_path, "gpu")

    def other_gets(name):
        def claim():
            with second.claim(name) as mine:
                got.append(mine)

        got, thread = [], threading.Thread(target=claim)
        thread.start(), thread.join()
        return got[0]

    with first.claim("a") as mine:
        assert mine and not other_gets("a") and other_gets("b")
    with pytest.raises(KeyError), first.claim("c"):
        raise KeyError
    assert not other_gets("a") and other_gets("c")


@pytest.mark.parametrize("tracing", ["", "1"])
def test_only_tracing_has_each_steps_plan_read(start, pauses, monkeypatch, tracing):
    monkeypatch.setenv("FIB_ENABLE_TRACING", tracing)
    start()
    problem = Problem()
    wrapper = problem.planned(problem.wrapper(graph=True))
    wrapper.run(problem.q, problem.cache)
    assert bool(problem.planned(wrapper)._fib_apply_plan.unread) == (not tracing)
