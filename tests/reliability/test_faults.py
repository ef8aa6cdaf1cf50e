"""Whatever is broken, the application gets right results and at most one warning."""

import contextlib
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import fib_apply
from fib_apply import builders
from fib_apply.data import TraceSet, files
from fib_apply.errors import DrawFailed
from fib_apply.evidence.records import toolchain_versions
from fib_apply.kernels.launch.catalog import kernels
from fib_apply.kernels.sampling import row_summary
from fib_apply.tracing import tracer
from tests.attention import Problem, assert_output
from tests.builders.solutions import returning
from tests.evidence.measured import Dataset
from tests.reliability.processes import give_up_root, in_child
from tests.reliability.serving import serve, with_a_winner
from tests.substitution import substituting
from tests.tracing.calls import Decoder, on_the_cpu_back_end, trace_norms
from tests.tracing.written import batch_sizes, calls_by_size, counts, workloads

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("flashinfer")]


@contextlib.contextmanager
def files_limited_to(size):
    """Writes are cut short or refused, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_read_only_dataset_is_applied_but_not_traced(caplog):
    def application():
        with fib_apply.enable_apply(root), fib_apply.enable_tracing():
            serve(2)  # imports and builds, while the checkout and the cache can be reached
        for path in (root, *root.rglob("*")):
            path.chmod(0o555)
        give_up_root()
        with fib_apply.enable_apply(root), fib_apply.enable_tracing(root):
            calls = serve(2, 3, 4)
        return calls, caplog.messages  # only now has the writer thread finished

    with tempfile.TemporaryDirectory() as folder:
        root = with_a_winner(Path(folder)).root
        calls, (message,) = in_child(application)
        assert calls == {"hits": 3} and "PermissionError" in message and not workloads(root)


@pytest.mark.parametrize("room", [0, 300, 3000])
def test_a_full_disk_leaves_only_whole_records(dataset_path, caplog, room):
    def application():
        with files_limited_to(room), fib_apply.enable_tracing():
            serve(*range(1, 30))
            Decoder().step(5)
        return caplog.messages

    (message,) = in_child(application)
    assert "FIB_DATASET_PATH" in message
    assert not TraceSet.from_path(dataset_path).problems and not [*dataset_path.rglob("*.tmp")]
    assert bool(workloads(dataset_path)) == (room == 3000)


def test_counts_that_a_full_disk_refused_are_written_once_there_is_room(dataset_path):
    def application():
        with fib_apply.enable_tracing() as tracing:
            serve(2)
            tracing.flush()
            with files_limited_to(0):
                serve(2, 2)
                tracing.flush()

    in_child(application)
    assert counts(dataset_path, "rmsnorm_h128") == [{"calls": 3}]


@pytest.mark.parametrize("room_in_time", [True, False])
def test_workloads_that_a_full_disk_refused_are_written_once_there_is_room(
    dataset_path, room_in_time
):
    def application():
        with fib_apply.enable_tracing() as tracing:
            with files.locked(dataset_path):
                serve(2, 3, 3)
                stack.enter_context(files_limited_to(0))
            tracing.flush()
            assert not workloads(dataset_path)
            if room_in_time:
                stack.close()

    stack = contextlib.ExitStack()
    in_child(application)
    if not room_in_time:
        TraceSet.from_path(dataset_path)
    assert calls_by_size(dataset_path) == {2: 1, 3: 2}


def test_a_plain_file_for_a_dataset(dataset_path, caplog):
    dataset_path.write_text("mine")
    with fib_apply.enable_apply(), fib_apply.enable_tracing():
        assert serve(2, 3, 4) == {"misses": 3}
    assert sorted("no evidence" in each for each in caplog.messages) == [False, True]
    assert dataset_path.read_text() == "mine"


def test_a_dataset_that_is_deleted_goes_on_serving(dataset_path, caplog):
    with_a_winner(dataset_path)
    with fib_apply.enable_apply():
        serve(2)
        shutil.rmtree(dataset_path)
        assert serve(2, 3) == {"hits": 2} and not caplog.messages
        for length in (5, 50):  # an op whose evidence has not been read yet
            Decoder().step(length)
    assert len(caplog.messages) == 1


def test_a_dataset_that_another_rank_has_begun_again_is_read_again(dataset_path):
    with fib_apply.enable_tracing() as tracing:
        serve(1, 2, 3)
        tracing.flush()
        shutil.rmtree(dataset_path)
        in_child(lambda: trace_norms(4, 5))
        serve(4, 6)
    assert batch_sizes(dataset_path) == [4, 5, 6]


def test_a_lock_that_is_never_released_does_not_stop_the_exit(dataset_path, caplog, monkeypatch):
    def application():
        with fib_apply.enable_tracing():
            serve(2, 3)
        return caplog.messages

    monkeypatch.setattr(tracer, "STALL_SECONDS", 0.1)
    dataset_path.mkdir()
    with files.locked(dataset_path):
        (message,) = in_child(application)
    assert "locked" in message


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"[1]",
        lambda content: content.replace(b"spans", b"spams").replace(b"rsqrt", b"isnan"),
    ],
    ids=["cut", "other_json", "altered"],
)
@pytest.mark.parametrize("spared", ["", ".py"], ids=["all", "all_but_sources"])
def test_a_corrupt_cache_is_made_again(dataset_path, tmp_path, caplog, monkeypatch, damage, spared):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    with_a_winner(dataset_path)
    with fib_apply.enable_apply():
        serve(2)
    for path in (tmp_path / "cache").rglob("*.*"):
        if path.suffix != spared:
            path.write_bytes(damage(path.read_bytes()))
    builders.forget()
    with fib_apply.enable_apply():
        assert serve(2, 3) == {"hits": 2} and not caplog.messages


def test_a_cache_that_cannot_be_written(dataset_path, tmp_path, caplog):
    with_a_winner(dataset_path)
    (tmp_path / "cache").write_text("mine")
    with fib_apply.enable_apply():
        assert "hits" not in serve(2, 3, 4)
    (message,) = caplog.messages
    assert str(tmp_path / "cache") in message


@pytest.mark.parametrize(
    "expression",
    ["torch.empty(1 << 60, dtype=torch.uint8)", "None"],
    ids=["out_of_memory", "returns_nothing"],
)
def test_a_solution_that_cannot_finish(dataset_path, caplog, expression):
    dataset = Dataset(dataset_path)
    dataset.add(returning("bad", expression))
    dataset.measure("bad", 2, 8)
    with fib_apply.enable_apply():
        assert "hits" not in serve(2, 2, 3)
    (message,) = caplog.messages
    assert "solution bad" in message


def test_a_workspace_without_room_for_our_scratch_costs_only_its_wrapper(flashinfer, caplog):
    problem = Problem((33, 1, 16))
    cramped = flashinfer.BatchDecodeWithPagedKVCacheWrapper(torch.zeros(64, dtype=torch.uint8))
    with substituting() as tally:
        for wrapper in (cramped, problem.wrapper(), cramped):
            assert_output(
                problem.planned(wrapper).run(problem.q, problem.cache), problem.exact()[0]
            )
    assert tally.hits == 1 and sum(tally.declined.values()) == 2 and not caplog.messages
    assert all("workspace" in reason for reason in tally.declined)


def test_no_memory_for_a_shipped_kernels_scratch(flashinfer, caplog, monkeypatch):
    """A filter goes to flashinfer. A draw must not, or this rank would draw other tokens."""
    monkeypatch.setattr(row_summary, "scratch_words", lambda op, rows: 1 << 58)
    logits = torch.randn(2, 3000)
    with substituting() as tally:
        for _ in range(2):
            probs = flashinfer.softmax(logits)
            torch.testing.assert_close(probs, logits.softmax(-1))
        with pytest.raises(DrawFailed, match=r"fib_apply\.token_draw failed.*allocate"):
            flashinfer.sampling_from_probs(probs)
    (message,) = caplog.messages
    assert tally.hits == 0 and "fib_apply.row_filter failed" in message and "allocate" in message


def test_a_torn_solution_is_not_applied(dataset_path, caplog):
    with_a_winner(dataset_path)
    os.truncate(dataset_path / "solutions/winner.json", 100)
    with fib_apply.enable_apply():
        assert serve(2, 3) == {"misses": 2}
    assert len(caplog.messages) == 1


def test_without_triton_a_shipped_winner_is_left_out(dataset_path, caplog):
    def application():
        for name in [*sys.modules]:
            if name.startswith(("triton.", "fib_apply.kernels")):
                del sys.modules[name]
        sys.modules["triton"] = None  # so that importing it fails
        toolchain_versions.cache_clear()
        with fib_apply.enable_apply(), fib_apply.enable_tracing():
            calls = serve(2, 3, 4)
        return calls, caplog.messages

    (config,) = kernels()["fib_apply.rmsnorm"].space("cpu")
    Dataset(dataset_path).measure("fib_apply.rmsnorm", 1, 4, config=config)
    calls, (message,) = in_child(application)
    assert calls == {"misses": 3} and "no evidence" in message
    assert len(workloads(dataset_path)["rmsnorm_h128"]) == 3
