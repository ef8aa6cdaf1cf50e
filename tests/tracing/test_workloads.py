"""What tracing writes, read back as plain files and by flashinfer-bench."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import fib_apply
from fib_apply.data import TraceSet
from tests.data.samples import write
from tests.tracing.calls import Decoder, norm_inputs, norms, on_the_cpu_back_end, trace_norms
from tests.tracing.written import batch_sizes, calls_by_size, counts, page_table, workloads

pytestmark = on_the_cpu_back_end
DECODE = "gqa_paged_decode_h4_kv2_d64_ps4"


def test_each_definition_and_workload_is_written_once(tmp_path, caplog):
    root = tmp_path / "not" / "there yet"
    trace_norms(2, 2, 7, 2, root=root)
    trace_norms(7, 3, root=root)
    assert {str(path.relative_to(root)) for path in root.glob("*/*/*")} == {
        "definitions/rmsnorm/rmsnorm_h128.json",
        "workloads/rmsnorm/rmsnorm_h128.jsonl",
        "counts/rmsnorm/rmsnorm_h128.json",
    }
    assert calls_by_size(root) == {2: 3, 7: 2, 3: 1}
    assert not caplog.messages


def test_nothing_is_written_without_a_call_or_after_the_end(dataset_path):
    fib_apply.enable_tracing()
    fib_apply.disable_tracing()
    fib_apply.disable_tracing()
    norms(2)
    assert not dataset_path.exists()


def test_the_innermost_dataset_gets_the_calls(tmp_path):
    with fib_apply.enable_tracing(tmp_path / "outer"):
        norms(1)
        trace_norms(2, root=tmp_path / "inner")
        norms(1)
    assert batch_sizes(tmp_path / "inner") == [2]
    assert counts(tmp_path / "outer", "rmsnorm_h128") == [{"calls": 2}]


def test_other_maths_gets_another_name(flashinfer, dataset_path):
    with fib_apply.enable_tracing():
        for eps in (1e-5, 1e-6):
            x, weight = norm_inputs(width=4096)
            flashinfer.fused_add_rmsnorm(x, x.clone(), weight, eps)
        flashinfer.rmsnorm(*norm_inputs(width=24, dtype=torch.float16), eps=1e-5)
        Decoder(layout="HND").step(5, window_left=3, logits_soft_cap=30)
    assert set(workloads(dataset_path)) == {
        "fused_add_rmsnorm_h4096",
        "fused_add_rmsnorm_h4096_eps1e-06",
        "rmsnorm_h24_eps1e-05_fp16",
        f"{DECODE}_hnd_window3_cap30.0",
    }


def test_each_form_of_a_call_is_a_workload_with_its_layout(flashinfer, dataset_path):
    x, weight = norm_inputs()
    fused = torch.zeros(2, 384, dtype=torch.bfloat16)
    with fib_apply.enable_tracing():
        flashinfer.rmsnorm(fused[:, 128:256], weight)
        flashinfer.rmsnorm(x, weight, out=torch.empty_like(x))
        flashinfer.rmsnorm(x, weight, out=x)
    origins = [workload["fib_apply"] for workload in workloads(dataset_path)["rmsnorm_h128"]]
    assert origins[0] == {
        "version": 1,
        "op": {"kind": "rmsnorm", "dtype": "bfloat16", "hidden_size": 128, "eps": 1e-6},
        "form": ["rmsnorm", [], "cuda"],
        "layout": {"hidden_states": {"strides": [384, 1]}},
    }
    assert [origin["form"][1] for origin in origins[1:]] == [["out"], ["in_place"]]


def test_one_real_page_table_for_each_batch_size_and_length_bucket(dataset_path):
    decoder = Decoder()
    with fib_apply.enable_tracing():
        steps = [(15, 16), (16, 17), (3, 30), (61, 64), (16, 0, 31), (0, 1)]
        tables = [decoder.step(*lengths, sm_scale=0.25) for lengths in steps]
    written = workloads(dataset_path)[DECODE]
    assert [page_table(dataset_path, each) for each in written] == [tables[0], *tables[3:]]
    assert counts(dataset_path, DECODE) == [{"calls": 3}] + [{"calls": 1}] * 3
    sizes = {"batch_size": 2, "num_pages": 64, "len_indptr": 3, "num_kv_indices": 8}
    assert written[0]["axes"] == sizes
    assert written[0]["inputs"]["sm_scale"] == {"type": "scalar", "value": 0.25}


def test_a_graph_is_traced_at_plan_with_its_real_lengths(dataset_path):
    decoder = Decoder(graph_rows=2)
    with fib_apply.enable_tracing():
        warm_up = decoder.step(1, 1)
        decoder.run()  # the capture
        # From here on a server only plans and replays, and the buffers are overwritten each time.
        tables = [decoder.plan(length, 31) for length in (30, 31, 32, 110, 111)]
    written = workloads(dataset_path)[DECODE]
    assert [page_table(dataset_path, each) for each in written] == [warm_up, tables[0], tables[3]]
    assert counts(dataset_path, DECODE) == [{"calls": 2}, {"replays": 3}, {"replays": 2}]
    for workload in written:
        assert workload["fib_apply"]["form"][1] == ["graph"]
        assert workload["fib_apply"]["capacity"] == 64 * 4


def test_a_plan_alone_is_no_call_outside_graph_mode(dataset_path):
    decoder = Decoder()
    with fib_apply.enable_tracing():
        decoder.step(1, 1)
        decoder.plan(30, 31)
    assert counts(dataset_path, DECODE) == [{"calls": 1}]


def test_only_index_tensors_are_saved(flashinfer, dataset_path):
    with fib_apply.enable_tracing(), torch.inference_mode():
        flashinfer.rmsnorm(*norm_inputs(64, 4096))
        Decoder().step(100)
    (blob,) = dataset_path.rglob("*.safetensors")
    saved = {name: tensor.dtype for name, tensor in safetensors.torch.load_file(blob).items()}
    assert saved == dict.fromkeys(["kv_indptr", "kv_indices", "kv_last_page_len"], torch.int32)
    assert max(path.stat().st_size for path in dataset_path.rglob("*.*")) < 8000


def test_a_call_that_flashinfer_rejects_leaves_no_workload(flashinfer, dataset_path):
    x, weight = norm_inputs()
    with fib_apply.enable_tracing():
        with pytest.raises((RuntimeError, ValueError)):
            flashinfer.rmsnorm(x, weight[:64])
        flashinfer.rmsnorm(x[:1], weight)
    assert batch_sizes(dataset_path) == [1]


def test_flashinfer_bench_loads_it_and_reproduces_the_calls(flashinfer, dataset_path):
    peer = pytest.importorskip("flashinfer_bench.data")
    decoders = [Decoder(), Decoder(page_size=1), Decoder(layout="HND")]
    x, weight = norm_inputs(dtype=torch.float16)
    with fib_apply.enable_tracing():
        flashinfer.fused_add_rmsnorm(x, x.clone(), weight, 1e-5)
        for decoder in decoders:
            decoder.step(9, 0, 22, window_left=11 if decoder is decoders[2] else -1)
    theirs = peer.TraceSet.from_path(dataset_path)
    assert not TraceSet.from_path(dataset_path).problems
    assert len(theirs.definitions) == 4 and set(theirs.workloads) == set(theirs.definitions)

    names = [DECODE, DECODE.replace("ps4", "ps1"), f"{DECODE}_hnd_window11"]
    for decoder, name in zip(decoders, names, strict=True):
        definition, (trace,) = theirs.definitions[name], theirs.workloads[name]
        specs, scope = trace.workload.inputs, {}
        stored = safetensors.torch.load_file(dataset_path / specs["kv_indptr"].path)
        given = dict(zip(["q", "k_cache", "v_cache"], [decoder.q, *decoder.cache], strict=True))
        given |= stored | {"sm_scale": specs["sm_scale"].value}
        inputs = [given[each] for each in definition.inputs]
        assert definition.get_axes_values_from_inputs(inputs) == trace.workload.axes
        exec(definition.reference, scope)
        torch.testing.assert_close(scope["run"](*inputs), decoder.run(return_lse=True))


@pytest.mark.parametrize(
    ("file", "shared"),
    [("public/definitions/rmsnorm/rmsnorm_h4096.json", True), ("odd/fi_rmsnorm_h4096.json", False)],
)
def test_a_definition_of_somebody_elses_stays(flashinfer, dataset_path, corpus, file, shared):
    """One that takes the same tensors gets the workloads. Beside any other, ours is renamed."""
    theirs = (corpus / file).read_bytes()
    path = write(dataset_path / "definitions/rmsnorm/rmsnorm_h4096.json", theirs)
    for _ in range(2):
        with fib_apply.enable_tracing():
            flashinfer.rmsnorm(*norm_inputs(width=4096), eps=1e-5)
    assert path.read_bytes() == theirs
    ((name, (workload,)),) = workloads(dataset_path).items()
    assert (name == "rmsnorm_h4096") == shared
    assert set(TraceSet.from_path(dataset_path).definitions) == {"rmsnorm_h4096", name}
    assert workload["fib_apply"]["op"]["eps"] == 1e-5


def test_a_definition_with_other_tensors_is_not_given_our_workloads(dataset_path):
    trace_norms(2)
    path = dataset_path / "definitions/rmsnorm/rmsnorm_h128.json"
    path.write_text(theirs := path.read_text().replace('"bfloat16"', '"float32"'))
    trace_norms(5)
    (renamed,) = set(workloads(dataset_path)) - {"rmsnorm_h128"}
    assert path.read_text() == theirs
    assert renamed.startswith("rmsnorm_h128_") and batch_sizes(dataset_path, renamed) == [5]


def test_a_file_that_an_editor_has_touched_is_not_repeated(dataset_path):
    trace_norms(1)
    for path in dataset_path.rglob("*.json*"):
        text = json.dumps(json.loads(path.read_text()), separators=(" , ", " : "))
        path.write_bytes(f"\ufeff\r\n{text}".encode())
    trace_norms(1, 2)
    loaded = TraceSet.from_path(dataset_path)
    assert not loaded.problems and len(loaded.definitions) == 1
    assert [each.workload.axes["batch_size"] for each in loaded.workloads["rmsnorm_h128"]] == [1, 2]


def test_damaged_counts_start_again_with_one_warning(dataset_path, caplog):
    path = write(dataset_path / "counts/rmsnorm/rmsnorm_h128.json", '{"torn')
    trace_norms(2)
    (message,) = caplog.messages
    assert str(path) in message
    assert counts(dataset_path, "rmsnorm_h128") == [{"calls": 1}]


def test_a_dataset_that_is_deleted_under_a_server_is_begun_again(dataset_path):
    with fib_apply.enable_tracing() as tracing:
        norms(1)
        tracing.flush()
        shutil.rmtree(dataset_path)
        norms(2)
    assert list(TraceSet.from_path(dataset_path).definitions) == ["rmsnorm_h128"]
    assert batch_sizes(dataset_path) == [2]


@pytest.mark.parametrize("blocked", ["", "definitions", "workloads"])
def test_an_unwritable_folder_costs_one_warning(flashinfer, dataset_path, caplog, blocked):
    """A file stands in the way, since permissions would not stop root."""
    write(dataset_path / blocked, "mine")
    inputs = [norm_inputs(rows) for rows in (1, 2, 3)]
    with fib_apply.enable_tracing():
        results = [flashinfer.rmsnorm(*each) for each in inputs]
        Decoder().step(3)
    for result, each in zip(results, inputs, strict=True):
        assert result.equal(flashinfer.rmsnorm(*each))
    (message,) = caplog.messages
    assert "FIB_DATASET_PATH" in message and str(dataset_path) in message
    assert (dataset_path / blocked).read_text() == "mine"
