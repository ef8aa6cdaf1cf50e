import errno
import fcntl
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fib_apply.data.files import append_lines, locked, read_lines, record_path, write_atomic
from tests.reliability.processes import FORK, in_child


def test_lines_keep_their_numbers(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"\xef\xbb\xbfone\r\n\r\n  \nfour")
    assert list(read_lines(path)) == [(1, b"one"), (4, b"four")]


def test_appending_ends_the_last_line_first(tmp_path):
    path = tmp_path / "new" / "a.jsonl"
    append_lines(path, [])
    assert not path.exists()
    append_lines(path, [b"one", b"two\n"])
    path.write_bytes(path.read_bytes() + b"torn")
    append_lines(path, [b"four"])
    assert path.read_bytes() == b"one\ntwo\ntorn\nfour\n"


def test_a_short_write_leaves_no_torn_line(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"one\n")

    def append_past_a_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
        with pytest.raises(OSError):
            append_lines(path, [b"x" * 100])

    in_child(append_past_a_limit)
    assert path.read_bytes() == b"one\n"


def test_an_atomic_write_leaves_one_ordinary_file(tmp_path):
    path = tmp_path / "new" / "a.json"
    write_atomic(path, b"old")
    write_atomic(path, b"new")
    (tmp_path / "plain").touch()
    assert (os.listdir(path.parent), path.read_bytes()) == (["a.json"], b"new")
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_atomic_write_leaves_nothing(tmp_path):
    (tmp_path / "a.json").mkdir()
    with pytest.raises(OSError):
        write_atomic(tmp_path / "a.json", b"content")
    assert os.listdir(tmp_path) == ["a.json"]


def test_plain_names_are_kept(tmp_path):
    path = record_path(tmp_path, "traces", "gemm", "gemm_n1-v0.5", ".jsonl")
    assert path == tmp_path / "traces" / "gemm" / "gemm_n1-v0.5.jsonl"


def test_other_names_stay_inside_and_distinct(tmp_path):
    names = ["..", ".", "", "../x", "/x", "a/b", "a_b", "a\\b", "a\0b", "é", "x" * 300, "x" * 301]
    paths = {record_path(tmp_path, "traces", name, name, ".jsonl") for name in names}
    assert len(paths) == len(names)
    for path in paths:
        write_atomic(path, b"")
        assert path.resolve().parents[1] == tmp_path.resolve() / "traces"


def test_a_link_out_of_the_dataset_is_not_written_through(tmp_path):
    (tmp_path / "root" / "traces").mkdir(parents=True)
    (tmp_path / "root" / "traces" / "gemm").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="outside"):
        record_path(tmp_path / "root", "traces", "gemm", "a", ".jsonl")


@pytest.mark.parametrize("has_flock", [True, False])
def test_the_lock_is_reentrant_and_excludes_threads_and_processes(tmp_path, monkeypatch, has_flock):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    counter = tmp_path / "counter"
    counter.write_text("0")

    def increment(_):
        with locked(tmp_path):
            with locked(tmp_path / "."):
                count = int(counter.read_text())
            counter.write_text(str(count + 1))

    def increment_from_threads():
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(increment, range(30)))

    children = [FORK.Process(target=increment_from_threads) for _ in range(3)]
    for child in children:
        child.start()
    increment_from_threads()
    for child in children:
        child.join()
    assert counter.read_text() == "120"


@pytest.mark.parametrize("holder", ["the forking thread", "another thread"])
def test_a_forked_child_waits_for_its_parents_lock(tmp_path, holder):
    entered = FORK.Event()

    def enter():
        with locked(tmp_path):
            entered.set()

    child = FORK.Process(target=enter, daemon=True)
    with locked(tmp_path):
        if holder == "the forking thread":
            child.start()
        else:
            forker = threading.Thread(target=child.start)
            forker.start()
            forker.join()
        assert not entered.wait(0.3)
    assert entered.wait(10)
    child.join()
