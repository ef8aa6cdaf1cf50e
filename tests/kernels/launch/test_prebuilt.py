"""A frozen dataset's binaries: Triton's real compiler and AMD driver, on a stand-in HIP."""

import json
import shutil
import zipfile

import pytest

from fib_apply.kernels.launch import prebuilt, precompile
from tests.kernels.launch import background_scenarios as scenarios

ENTRY, MARKER = "triton/KEY/kernel.json", "triton/fib_apply/0a"


@pytest.mark.exhaustive
def test_another_process_with_empty_caches_compiles_nothing(tmp_path):
    first, second, frozen = (tmp_path / name for name in ("first", "second", "frozen"))
    first.mkdir(), frozen.mkdir()
    with precompile.pool(1) as pool:
        pool.submit(scenarios.start, first).result()
        assert pool.submit(scenarios.freeze, frozen, 64).result() == 2
    shutil.rmtree(first / "triton")
    with precompile.pool(1) as pool:
        pool.submit(scenarios.start_frozen, second, frozen, first).result()
        seen = pool.submit(scenarios.from_frozen, 64, tmp_path / "moved").result()
    assert seen == ((0, False), (False, 1), None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """From archives that differ so from this machine. Returns the files that the cache gains."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "a" / "cache"))
    monkeypatch.setattr(prebuilt, "_archives", {})
    (folder := tmp_path / "frozen" / "binaries").mkdir(parents=True)

    def run(*differences, members=(ENTRY, MARKER), damage=lambda content: content):
        for number, changes in enumerate(differences):
            with zipfile.ZipFile(path := folder / f"{number}.zip", "w") as archive:
                archive.writestr("machine.json", json.dumps(prebuilt._machine() | changes))
                for name in members:
                    archive.writestr(name, '["kernel.json"]' if "__grp__" in name else "content")
            path.write_bytes(damage(path.read_bytes()))
        prebuilt.offer(folder.parent)
        prebuilt.install()
        found = (x for x in cache.parent.rglob("*") if x.is_file())
        return {str(x.relative_to(cache)): x.read_text() for x in found}

    return run


def test_the_archive_that_fits_is_unpacked_with_this_caches_paths(install, tmp_path, caplog):
    strays = ["triton/../escaped", "triton/KEY/../../escaped", "other/KEY/x"]
    members = [ENTRY, "triton/KEY/__grp__kernel.json", *strays]
    found = install({"the GPU": "gfx950"}, {}, members=members)
    paths = json.loads(found.pop("KEY/__grp__kernel.json"))["child_paths"]
    assert paths == {"kernel.json": str(tmp_path / "a/cache/KEY/kernel.json")}
    assert found == {"KEY/kernel.json": "content"} and not caplog.text


@pytest.mark.parametrize("name", ["the GPU", "Triton", "Python"])
def test_those_of_another_machine_are_ignored_with_the_nearest_ones_cause(install, caplog, name):
    assert install({"the GPU": "far", "Triton": "far"}, {name: "other"}) == {}
    assert f"are ignored, since {name} was other, is {prebuilt._machine()[name]}." in caplog.text


def test_a_damaged_archive_vouches_for_nothing(install, caplog):
    def damage(content):
        return b"spoiled".join(content.rsplit(b"content", 1))

    assert install({}, members=[MARKER, ENTRY], damage=damage) == {}
    assert "they cannot be unpacked: BadZipFile" in caplog.text
