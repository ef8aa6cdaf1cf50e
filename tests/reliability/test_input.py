"""However a dataset was saved, named or damaged, every reader of it agrees."""

import codecs
import json
import math
import random
import shutil

import pytest

import fib_apply
from fib_apply import builders
from fib_apply.data import TraceSet
from fib_apply.evidence.reader import EvidenceReader
from tests.builders.solutions import NORM, TRITON_NORM
from tests.cli.commands import merge
from tests.data import samples
from tests.evidence import measured
from tests.reliability.serving import serve, with_a_winner
from tests.tracing.calls import on_the_cpu_back_end
from tests.tracing.written import calls_by_size

pytestmark = [on_the_cpu_back_end, pytest.mark.usefixtures("flashinfer")]


def traced_and_served(root=None):
    builders.forget()
    with fib_apply.enable_apply(root), fib_apply.enable_tracing(root):
        return serve(2, 3, 30)


def saved_otherwise(path, draw):
    """As another editor or program might have."""

    def text(fields, **options):
        fields = dict(draw.sample([*fields.items()], len(fields)))
        if "spec" in fields:
            fields["spec"]["language"] = draw.choice(["Python", "PYTHON"])
            fields["remark"] = draw.choice([math.nan, "é"])
        return json.dumps(fields, ensure_ascii=draw.random() < 0.5, **options)

    if path.suffix == ".json":
        lines = text(json.loads(path.read_text()), indent=draw.choice([None, 1, "\t"])).split("\n")
    else:
        lines = [text(json.loads(line)) for line in path.read_text().splitlines()]
    end = draw.choice(["\n", "\r\n"])
    content = "".join(draw.choice(["", "", " ", end]) + line + end for line in lines)
    content = content.rstrip() + draw.choice(["", end, end * 3])
    path.write_bytes(draw.choice([b"", codecs.BOM_UTF8]) + content.encode())
    if path.parent.name in ("solutions", "any") and draw.random() < 0.5:
        path.rename(path.with_suffix(path.suffix.upper()))


@pytest.mark.parametrize("seed", range(8))
def test_how_the_files_were_saved_changes_nothing(dataset_path, caplog, seed):
    with_a_winner(dataset_path)
    assert traced_and_served() == {"hits": 2, "misses": 1}
    before, draw = TraceSet.from_path(dataset_path), random.Random(seed)
    for path in sorted(dataset_path.rglob("*.json*")):
        saved_otherwise(path, draw)
    assert traced_and_served() == {"hits": 2, "misses": 1}
    assert TraceSet.from_path(dataset_path) == before and not caplog.messages
    (path,) = dataset_path.glob("counts/*/*")
    assert [*json.loads(path.read_bytes()).values()] == [{"calls": 2}] * 3


def damaged(line, draw):
    at, other = sorted(draw.randrange(1, len(line) - 1) for _ in range(2))
    noise = draw.randbytes(draw.randint(1, 9)).replace(b"\n", b"\r")
    return draw.choice([line[:at], line[at:], line[:at] + noise + line[other:], b"\0" * at])


def test_damaged_bytes_cost_only_their_lines(dataset_path):
    dataset, draw = with_a_winner(dataset_path), random.Random(0)
    whole = dict(enumerate(dataset.file.read_bytes().splitlines(), 2))
    for _ in range(150):
        hit = set(draw.sample([*whole], 3))
        lines = [damaged(line, draw) if rows in hit else line for rows, line in whole.items()]
        dataset.file.unlink()
        dataset.file.write_bytes(b"\n".join(lines))
        loaded = TraceSet.from_path(dataset_path)
        assert {problem.line + 1 for problem in loaded.problems} <= hit
        assert sum(map(len, loaded.traces.values())) + len(loaded.problems) == len(whole)
        found = EvidenceReader.of(dataset_path).findings(measured.GPU, measured.NORM["op"])
        assert whole.keys() - hit <= {each.evidence.rows for each in found}


@pytest.mark.parametrize("language", ["python", "triton"])
def test_folders_with_a_tilde_spaces_and_accents(tmp_path, monkeypatch, caplog, language):
    home = tmp_path / "José's home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("FIB_DATASET_PATH", "~/données [1]")
    monkeypatch.setenv("FIB_CACHE_PATH", "~/缓存 *")
    source = NORM if language == "python" else TRITON_NORM
    with_a_winner(home / "données [1]", source, language=language)
    assert traced_and_served() == {"hits": 2, "misses": 1} and not caplog.messages
    assert merge("~/b ü", "~/données [1]").status == 0
    assert traced_and_served("~/b ü") == {"hits": 2, "misses": 1}
    assert calls_by_size(home / "b ü") == {2: 2, 3: 2, 30: 2}
    assert {path.name for path in home.iterdir()} == {"données [1]", "缓存 *", "b ü"}


@pytest.mark.parametrize("way", ["../../../../outside/x", "{outside}/x", "link/x"])
def test_names_and_paths_never_lead_outside(tmp_path, way, monkeypatch):
    deep = tmp_path / "a/b/c"
    source, merged, outside = deep / "source", deep / "merged", tmp_path / "outside"
    way, private = way.format(outside=outside), samples.write(outside / "x", "not the dataset's")
    monkeypatch.setenv("FIB_CACHE_PATH", str(deep / "cache"))
    dataset = TraceSet.from_path(source)
    (source / "link").symlink_to(outside)
    dataset.add_definition(samples.definition(name=way, op_type=way))
    sources = [{"path": "main.py", "content": "def run(): return 7"}]
    dataset.add_solution(samples.solution(name=way, definition=way, author=way, sources=sources))
    blob = {"indices": {"type": "safetensors", "path": way, "tensor_key": "indices"}}
    trace = samples.workload_trace(uuid=way, inputs=blob).model_copy(update={"definition": way})
    dataset.add_workload_traces([trace])
    dataset.add_workload_blob_tensor(way, way, {})

    merge(merged, source)
    builders.forget()
    assert builders.load(TraceSet.from_path(merged).get_solution(way))() == 7
    assert "outside" in dataset.why_not_runnable(way, trace.workload)
    with pytest.raises(ValueError, match="outside"):
        dataset.get_workload_blob_tensor(way)
    assert not [path for path in merged.rglob("*") if "blob" in path.relative_to(merged).parts]
    for folder in (source, merged, deep / "cache"):
        shutil.rmtree(folder)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [private]
    assert private.read_text() == "not the dataset's"
