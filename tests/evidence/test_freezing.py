"""`fib-apply freeze`: less of a dataset, and the same choices."""

import itertools
import os
import random
import shutil
import tempfile
from pathlib import Path

import pytest

import fib_apply
from fib_apply.adapters.base import Form
from fib_apply.candidates.candidate import Candidate
from fib_apply.cli import main
from fib_apply.data import Definition, TraceSet, limits
from fib_apply.evidence import failures, serving
from fib_apply.evidence.config import ApplyConfig
from fib_apply.evidence.ranking import Ranking
from fib_apply.evidence.reader import EvidenceReader
from fib_apply.ops.sampling import Draw
from fib_apply.ops.sizes import UNKNOWN_LENGTH, Size
from tests.evidence.measured import (
    DECODE,
    GPU,
    KERNEL,
    NEW,
    NORM,
    OLD,
    Dataset,
    chooser,
    eager,
    names_in,
)
from tests.records import SCALE, imported, marked, measured, store
from tests.reliability.processes import give_up_root, in_child
from tests.reliability.serving import serve, with_a_winner
from tests.tracing.calls import on_the_cpu_back_end

pytestmark = on_the_cpu_back_end


@pytest.fixture
def freeze(tmp_path):
    numbers = itertools.count()

    def run():
        output = tmp_path / "frozen" / str(next(numbers))
        assert main(["freeze", "--output", str(output)]) == 0
        return Dataset(output)

    return run


def solutions(frozen):
    return {x.name for group in TraceSet.from_path(frozen.root).solutions.values() for x in group}


def contents(root):
    return {x.relative_to(root): x.is_file() and x.read_bytes() for x in root.rglob("*")}


def test_only_what_serves_is_copied(freeze, dataset, capsys):
    dataset.measure("small", 1, 4, device=3, host=3)
    dataset.measure("small", 16, device=0.5)
    dataset.measure("large", 1, 4, 16)
    dataset.measure("second", 1, 4, 16, device=1.5, host=1.5)
    dataset.measure("slow", 64, device=0.5)
    dataset.measure("edited", 1, 64, device=9, host=9, digest="0")
    dataset.measure("on_amd", 2, gpu="gfx942-304cu-192gib", libs={"torch": "2.8.0"})
    dataset.append(imported(measured(marked(1), 2)).model_dump_json())
    for folder in ("workloads", "blob", "counts"):
        (dataset.root / folder).mkdir()
    before, frozen = contents(dataset.root), freeze()
    assert solutions(frozen) == {"small", "large", "on_amd"} and contents(dataset.root) == before
    assert {path.name for path in frozen.root.iterdir()} == {"evidence", "solutions"}
    assert eager(frozen, 2, 8, 64) == eager(dataset, 2, 8, 64) == ["small", "large", None]
    printed = capsys.readouterr().out
    assert "7 traces, 3 solutions" in printed and "for gfx942-304cu-192gib with" in printed
    assert "Left out 4 traces of solutions that are never chosen" in printed


def test_a_loss_here_still_overrides_a_shipped_win(freeze, dataset, shipped):
    shipped.measure(KERNEL, 1, 16)
    dataset.measure(KERNEL, 1, 4, device=0.5, sweep=NEW)
    dataset.measure("own", 1, 4, device=9, host=9)
    frozen = freeze()
    assert main(["ban", "own", "--local", str(frozen.root)]) == 0
    assert eager(frozen, 2, 8) == [None, KERNEL]


@pytest.mark.parametrize("seed", range(6))
def test_adapted_calls_get_the_same_choices(freeze, dataset, shipped, seed):
    draw, attention = random.Random(seed), seed % 2
    subject = DECODE | {"form": ["batch_decode", ["graph"], ""]} if attention else NORM
    lengths = (1, 16, 64) if attention else (1,)
    for name, sweep in itertools.product([*"abcdefghij", KERNEL, KERNEL], (OLD, NEW)):
        where = shipped if name == KERNEL and draw.random() < 0.5 else dataset
        level, rows = draw.uniform(0.8, 3), draw.sample([1, 2, 4, 8], draw.randint(1, 3))
        for size in itertools.product(rows, lengths):
            device, host = (level * draw.uniform(0.7, 1.1) for _ in range(2))
            device = None if draw.random() < 0.01 else device
            where.measure(name, size, device=device, host=host, sweep=sweep, **subject)
    more = ((UNKNOWN_LENGTH, 1, 4, 16, 32, 64), (16, 64, 512)) if attention else ((1,), (0,))
    sizes = [Size(*each) for each in itertools.product(range(1, 10), *more)]
    sizes = [x for x in sizes if not attention or x.rows * x.length <= x.capacity]

    def choices(source):
        choose = chooser(source, **subject)
        return [name for size in sizes for name in names_in(choose(*size))]

    frozen, chosen = freeze(), choices(dataset)
    assert choices(frozen) == chosen and any(chosen) and len(solutions(frozen)) < 10


@pytest.mark.parametrize("seed", range(3))
def test_calls_by_name_get_the_same_choices_on_several_axes(freeze, dataset_path, seed):
    fields = SCALE.model_dump()
    fields["axes"]["width"] = {"type": "var"}
    draw, definition = random.Random(seed), Definition.model_validate(fields)
    offered, traces = [marked(n) for n in range(12)], []
    for each in offered:
        level = draw.uniform(0.5, 3)
        for rows, width in draw.sample([*itertools.product((1, 3, 6), repeat=2)], 5):
            ratio = level * draw.uniform(0.7, 1.1)
            traces.append(measured(each, {"rows": rows, "width": width}, ratio, definition))
    store(dataset_path, offered, traces, definition)

    def choices(root):
        ranking = Ranking(definition, EvidenceReader.of(root), GPU, ApplyConfig())
        calls = itertools.product(range(1, 8), range(1, 8), (False, True), (0, 1.02))
        entries = (ranking.choose({"rows": n, "width": m}, *rule) for n, m, *rule in calls)
        return [entry and entry.candidate.name for entry in entries]

    frozen, chosen = freeze(), choices(dataset_path)
    assert choices(frozen.root) == chosen and solutions(frozen) == set(chosen) - {None}
    assert main(["validate", "--local", str(frozen.root)]) == 0


def test_past_the_bound_on_sizes_every_valid_solution_stays(freeze, dataset_path, monkeypatch):
    traces = [measured(marked(n), rows, n) for n in (2, 3) for rows in (1, 4)]
    store(dataset_path, [marked(2), marked(3)], traces)
    assert solutions(freeze()) == {"adds_3"}
    monkeypatch.setattr(serving, "MOST_POINTS", 1)
    assert solutions(freeze()) == {"adds_2", "adds_3"}


def test_a_sampler_is_kept_for_a_server_that_allows_it(freeze, dataset):
    op = Draw.samples()[0][0]
    dataset.measure("sampler", 2, op=op.constants, form=["sampling_from_probs", [], ""])
    assert solutions(freeze()) == {"sampler"} and "FIB_APPLY_SAMPLING" not in os.environ


def test_bans_and_this_machines_failed_checks_go_with_it(freeze, dataset, shipped, tmp_path):
    shipped.measure(KERNEL, 2, device=9, host=9)
    for name, ratio in (("banned", 4), ("wrong", 3), ("third", 2)):
        dataset.measure(name, 2, device=ratio, host=ratio)
    assert main(["ban", "banned"]) == 0
    cache = failures.Failures(None)
    for name in ("wrong", KERNEL):
        baseline = cache.baseline(Form("rmsnorm", (), "cuda"))
        cache.add(Candidate(name, dataset.digests[name], {}), baseline, "any", "it differs", None)
    failures.failed_here.clear()
    frozen = freeze()
    shutil.rmtree(tmp_path / "cache")
    assert solutions(frozen) == {"third"} and eager(frozen, 2) == ["third"]
    assert failures.Bans(frozen.root).on("banned")


def test_files_as_people_save_them_give_the_same_copy(freeze, dataset, capsys):
    dataset.measure("a", 1, 4)
    clean = contents(freeze().root)
    text = dataset.file.read_text().strip().replace("\n", "\r\n\r\n")
    dataset.file.write_bytes(f'\ufeff{text}\r\n{{"fib_apply"'.encode())
    assert contents(freeze().root) == clean
    assert f"left out {dataset.file}:4: not readable evidence" in capsys.readouterr().err


@pytest.mark.parametrize("mounted", [False, True])
def test_a_failure_leaves_no_part_of_a_copy(dataset, tmp_path, monkeypatch, mounted):
    dataset.measure("a", 2)
    output = tmp_path / "output"
    if mounted:
        output.mkdir()
    with monkeypatch.context() as changes:
        changes.setattr(Path, "write_bytes", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        assert main(["freeze", "--output", str(output)]) == 1
    assert output.exists() == mounted and not contents(output)
    assert main(["freeze", "--output", str(output)]) == 0
    assert eager(Dataset(output), 2) == ["a"]


def test_evidence_that_cannot_be_read_stops_it(dataset, tmp_path):
    dataset.measure("a", 2)
    with open(dataset.file.with_name("huge.jsonl"), "wb") as file:  # it may hold a failure
        file.truncate(limits.FILE_BYTES + 1)
    assert main(["freeze", "--output", str(tmp_path / "output")]) == 1
    assert not (tmp_path / "output").exists()


def test_it_serves_read_only_from_another_place_with_an_empty_cache(freeze, dataset, caplog):
    def application():
        with fib_apply.enable_apply():
            serve(2)  # imports, while the checkout can be reached
        shutil.rmtree(dataset.root)
        give_up_root()
        os.environ["FIB_CACHE_PATH"] = str(Path(folder, "cache"))
        with fib_apply.enable_apply(mounted):
            return serve(2), caplog.messages

    with_a_winner(dataset.root)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        mounted = Path(shutil.move(freeze().root, Path(folder, "mounted")))
        for path in (mounted, *mounted.rglob("*")):
            path.chmod(0o555)
        assert in_child(application) == ({"hits": 1}, [])
